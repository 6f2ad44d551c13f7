"""Capture and replay on the simulated device, of torch ops and of other kernels."""

import pytest
import torch
from simulated_cuda.launch import run_on_device
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.gpu


def captured(function):
    """A graph of the function, and what the function returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()
    return graph, output


def scale(source, out, factor):
    """A kernel. numpy takes nothing but plain CPU tensors."""
    out.numpy()[:] = source.numpy() * factor


def test_replay_runs_no_python():
    x = torch.ones(2, device="cuda")
    calls = []

    def step():
        calls.append("step")
        return x * len(calls) + 1

    graph, output = captured(step)
    x.fill_(5)
    graph.replay()
    assert calls == ["step"]
    assert output.tolist() == [6, 6]


def test_replay_reads_the_memory_that_capture_saw():
    x = torch.ones(2, device="cuda")
    graph, output = captured(lambda: x + 1)
    x.fill_(2)
    x.data = torch.zeros(2, device="cuda")
    graph.replay()
    assert output.tolist() == [3, 3]


def test_a_host_scalar_keeps_the_value_that_it_had_at_capture():
    x = torch.ones(2, device="cuda")
    factor = torch.tensor(2.0)
    graph, output = captured(lambda: x * factor)
    factor.fill_(3)
    graph.replay()
    assert output.tolist() == [2, 2]


def test_only_replay_writes():
    counts = torch.zeros(2, device="cuda")
    graph, _ = captured(lambda: counts[1:].add_(1).add_(1))
    assert counts.tolist() == [0, 0]
    graph.replay()
    graph.replay()
    assert counts.tolist() == [0, 4]


def test_a_tensor_may_be_reshaped_in_place_during_capture():
    x = torch.ones(2, device="cuda")
    graph, output = captured(lambda: (x + 1).unsqueeze_(1).sum(1))
    x.copy_(torch.tensor([3, 4]))
    graph.replay()
    assert output.tolist() == [4, 5]


def test_a_failed_capture_leaves_no_graph():
    x = torch.ones(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(graph):
        x.item()
    assert x.item() == 1
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_a_kernel_writes_to_its_arguments():
    out = torch.zeros(3, device="cuda")
    run_on_device(scale, source=torch.ones(2, device="cuda"), out=out[1:], factor=3)
    assert out.tolist() == [0, 3, 3]


@pytest.mark.parametrize("shape", [(2,), ()])
def test_a_kernel_takes_no_host_tensor(shape):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        run_on_device(scale, source=torch.ones(shape), out=torch.ones(2, device="cuda"), factor=3)


def test_no_dispatch_mode_sees_inside_a_kernel():
    matrix = torch.ones(2, 2, device="cuda")
    with FlopCounterMode(display=False) as counter:
        run_on_device(lambda x: x.copy_(x @ x), x=matrix)
    assert counter.get_total_flops() == 0
    assert matrix.tolist() == [[2, 2], [2, 2]]


def test_a_kernel_is_replayed_in_its_place_among_the_ops():
    x = torch.ones(2, device="cuda")
    scaled = torch.zeros(2, device="cuda")

    def step():
        run_on_device(scale, source=x + 1, out=scaled, factor=10)
        return scaled + 1

    graph, output = captured(step)
    assert scaled.tolist() == [0, 0]
    x.fill_(2)
    graph.replay()
    assert output.tolist() == [31, 31]
