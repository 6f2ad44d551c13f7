"""The simulated device computes, refuses and waits as CUDA does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from simulated_cuda.syncs import TO_DEVICE, TO_HOST, WAIT, watch_syncs

pytestmark = pytest.mark.gpu

# Each takes a tensor on the device and one on the host, both [0, 1, 2].
MIXED = {
    "add": lambda device, host: device + host,
    "add in place": lambda device, host: host.add_(device),
    "add to a host scalar": lambda device, host: host[0].add_(device[0]),
    "cat": lambda device, host: torch.cat([device, host]),
    "matmul": lambda device, host: device.float() @ host.float(),
    "gather": lambda device, host: device.gather(0, host),
    "embedding": lambda device, host: torch.nn.functional.embedding(host, device[:, None]),
    "out": lambda device, host: torch.add(device, device, out=host),
    "index the host": lambda device, host: host[device],
    "write host values": lambda device, host: device.index_put_((device.clone(),), host),
}
# The same, with the syncs that each makes.
SYNCING = {
    "item": (lambda device, host: device[0].item(), [TO_HOST]),
    "bool": (lambda device, host: bool(device.any()), [TO_HOST]),
    "tolist": (lambda device, host: device.tolist(), [TO_HOST]),
    "cpu": (lambda device, host: device.cpu(), [TO_HOST]),
    "copy out": (lambda device, host: host.copy_(device), [TO_HOST]),
    "equal": (lambda device, host: device.equal(device), [TO_HOST]),
    "nonzero": (lambda device, host: device.nonzero(), [TO_HOST]),
    "mask": (lambda device, host: device[device > 0], [TO_HOST]),
    "repeat": (lambda device, host: device.repeat_interleave(device), [TO_HOST]),
    "to": (lambda device, host: host.to("cuda"), [TO_DEVICE]),
    "copy in": (lambda device, host: device.copy_(host), [TO_DEVICE]),
    "tensor": (lambda device, host: torch.tensor([1], device="cuda"), [TO_DEVICE]),
    "host index": (lambda device, host: device[host], [TO_DEVICE]),
    "list index": (lambda device, host: device[[0, 2]], [TO_DEVICE]),
    "write a number": (lambda device, host: device.__setitem__(device.clone(), 7), [TO_DEVICE]),
    "synchronize": (lambda device, host: torch.accelerator.synchronize(), [WAIT]),
}
NOT_SYNCING = {
    "host scalar": lambda device, host: device * host[2],
    "device index": lambda device, host: device[device],
    "fill a mask": lambda device, host: device.__setitem__(device > 0, 7),
    "sized repeat": lambda device, host: device.repeat_interleave(device, output_size=3),
    "cast": lambda device, host: device.to("cuda", torch.float32),
    "factory": lambda device, host: torch.eye(2, device="cuda"),
}


@pytest.fixture(params=[False, True], ids=["normal", "inference"])
def operands(request):
    """In each mode, since torch dispatches other ops in inference mode."""
    with torch.inference_mode(request.param):
        yield torch.arange(3, device="cuda"), torch.arange(3)


@pytest.mark.parametrize("name", MIXED)
def test_mixed_devices_are_refused(name, operands):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        MIXED[name](*operands)


def test_a_host_generator_is_refused():
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("name", SYNCING)
def test_a_sync_is_counted(name, operands):
    call, expected = SYNCING[name]
    with watch_syncs() as syncs:
        call(*operands)
    assert [sync.kind for sync in syncs] == expected


@pytest.mark.parametrize("name", SYNCING)
def test_a_sync_is_refused_during_capture(name, operands):
    call, _ = SYNCING[name]
    refusal = pytest.raises(RuntimeError, match="not permitted when stream is capturing")
    with refusal, torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(*operands)


@pytest.mark.parametrize("name", NOT_SYNCING)
def test_work_that_stays_on_the_device_is_no_sync(name, operands):
    with watch_syncs() as syncs:
        NOT_SYNCING[name](*operands)
    assert syncs == []


def test_views_share_memory_and_copies_do_not(operands):
    device, _ = operands
    on_host = device.cpu()
    device[1:].unsqueeze_(0).mul_(10)
    assert device.tolist() == [0, 10, 20]
    assert on_host.tolist() == [0, 1, 2]


def test_an_op_can_reshape_its_operand(operands):
    device, _ = operands
    out = device.new_empty(0)
    assert torch.add(device, device, out=out).shape == (3,)
    assert out.unsqueeze_(0).shape == (1, 3)


def test_a_module_has_the_gradients_that_it_has_on_the_cpu():
    on_host = torch.nn.Linear(4, 2)
    on_device = copy.deepcopy(copy.deepcopy(on_host).cuda())
    inputs = torch.randn(3, 4)
    on_host(inputs).square().sum().backward()
    on_device(inputs.cuda()).square().sum().backward()
    assert on_device.weight.grad.is_cuda
    torch.testing.assert_close(on_device.weight.grad.cpu(), on_host.weight.grad)


def test_other_threads_have_the_device():
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(torch.tensor, [1, 2], device="cuda").result()
    assert made.is_cuda
    assert made.tolist() == [1, 2]
