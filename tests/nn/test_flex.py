"""Training through FlexAttention against training with dense masks.

On a CPU, the same traced graph runs PyTorch's reference implementation of both passes. That reads
the masks' ranges and not their lists of blocks, which `test_block_mask.py` covers.
"""

from functools import partial

import pytest
import tiny
import torch
from random_batches import LoneRank, random_batch
from torch._dynamo.testing import CompileCounterWithBackend

from foredraft.distributed.group import SINGLE_RANK
from foredraft.kernels.operands import Heads
from foredraft.nn.attention import flex, flex_kernel
from foredraft.nn.attention.unrolled import UnrolledAttend

VARIANTS = {
    "eagle3": {"layers": 2},
    "eagle3-window": {"sliding_window": 2, "ttt_steps": 4},
    "eagle3-mixing": {"mix_hidden_states": True},
    "eagle3-mla": {"decoder_type": "mla"},
    "dflash": {"layers": 2, "taps": (1, 3)},
    "dflash-window": {"sliding_window": 9, "block_size": 5},
    "mtp": {},
    "mtp-vanilla": {"modules": 2},
}
CASES = [(name, SINGLE_RANK) for name in VARIANTS]
CASES += [(name, LoneRank(1, 3)) for name in ("eagle3", "dflash-window", "mtp-vanilla")]
LENGTHS = [70, 2, 31, 40]
HEADS = Heads(layer=0, queries=4, kv=2, dim=16)  # the target's


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_target(tmp_path_factory.mktemp("flex"), head_dim=HEADS.dim)


@pytest.fixture(scope="module")
def reference_backend():
    """Shared by the tests, so that each graph is traced once."""
    torch._dynamo.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch._dynamo.reset()


@pytest.fixture(autouse=True)
def nothing_remembered():
    caches = (flex._can_run, flex_kernel._compiled)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def cpu_flex(monkeypatch, reference_backend):
    """Calling it sends training on the CPU to FlexAttention."""

    def enable(backend=reference_backend):
        monkeypatch.setattr(flex, "_DEVICE_TYPE", "cpu")
        monkeypatch.setattr(flex, "_triton_installed", lambda: True)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", any_device)

    return enable


def any_device(query, key, value):
    """PyTorch refuses gradients on a CPU, although its reference implementation has them."""


def forbid_dense_masks(monkeypatch):
    monkeypatch.setattr(
        "foredraft.nn.attention.unrolled.attention", lambda *_, **__: pytest.fail("dense masks ran")
    )


def training_results(trainable, batch):
    """The head's inputs, the loss and each weight's gradient."""
    trained = [each for each in trainable.model.parameters() if each.requires_grad]
    loss = trainable.loss(batch, 1.0)
    gradients = torch.autograd.grad(loss, trained)
    return [trainable.unroll(trainable.model, batch, 2), loss, *gradients]


def unrolled_attention(lengths, steps=1, heads=HEADS, dtype=torch.float32):
    """The last step's output, for seeded inputs that need gradients."""
    generator = torch.Generator().manual_seed(0)
    attend = UnrolledAttend(tiny.unfeatured(lengths), rope=None)
    width = (heads.queries + 2 * heads.kv) * heads.dim
    for _ in range(steps):
        qkv = torch.randn(sum(lengths), width, generator=generator, dtype=dtype)
        out = attend(heads, qkv.requires_grad_())
    return out


@pytest.mark.parametrize(("name", "group"), CASES)
def test_outputs_and_gradients_are_the_dense_masks(name, group, folder, cpu_flex, monkeypatch):
    target = tiny.load_target(folder)
    trainable = tiny.make_trainable(target, method=name.split("-")[0], **VARIANTS[name])
    batch = random_batch(target.spec, trainable.aux_layers, LENGTHS, group=group)
    expected = training_results(trainable, batch)
    cpu_flex()
    forbid_dense_masks(monkeypatch)
    torch.testing.assert_close(training_results(trainable, batch), expected, atol=1e-4, rtol=1e-3)


def test_no_later_batch_or_step_compiles_again(cpu_flex, reference_backend, monkeypatch):
    cpu_flex()
    forbid_dense_masks(monkeypatch)
    unrolled_attention([40])
    compiled = reference_backend.frame_count
    for lengths in ([1], [128], [256], [100, 200], [380, 13]):
        unrolled_attention(lengths, steps=3)
    unrolled_attention([300], steps=2, heads=HEADS._replace(window=7))
    assert reference_backend.frame_count == compiled > 0


def test_autocast_decides_the_dtype(cpu_flex, monkeypatch):
    with torch.autocast("cpu", torch.bfloat16):
        expected = unrolled_attention(LENGTHS, steps=2)
        cpu_flex()
        forbid_dense_masks(monkeypatch)
        found = unrolled_attention(LENGTHS, steps=2)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.02)


def broken_backend(graph, inputs):
    raise RuntimeError("no compiler here")


class BrokenBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, *_):
        return q.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("cause", "inputs"),
    [
        ("the head size 12", {"heads": HEADS._replace(dim=12)}),
        ("torch.float64", {"dtype": torch.float64}),
        ("Triton is not installed", {}),
        ("no compiler here", {}),
        ("out of shared memory", {}),
    ],
)
def test_one_line_says_why_dense_masks_are_used(cause, inputs, cpu_flex, monkeypatch, caplog):
    expected = unrolled_attention(LENGTHS, steps=2, **inputs)
    assert not caplog.records  # a CPU's usual path is no fallback
    cpu_flex(broken_backend)
    if "Triton" in cause:
        monkeypatch.setattr(flex, "_triton_installed", lambda: False)
    if "memory" in cause:
        monkeypatch.setattr(flex_kernel, "sparse_attention", BrokenBackward.apply)
    for _ in range(2):
        assert torch.equal(unrolled_attention(LENGTHS, steps=2, **inputs), expected)
    (line,) = [record.message for record in caplog.records if record.name == flex.log.name]
    assert cause in line and "dense masks" in line and "\n" not in line


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_the_kernels_on_a_gpu(name, dtype, gpu, folder, cpu_flex, monkeypatch):
    target = tiny.load_target(folder, device=gpu, dtype="float32")
    trainable = tiny.make_trainable(target, method=name.split("-")[0], **VARIANTS[name])
    batch = random_batch(target.spec, trainable.aux_layers, [420, 2, 61], gpu)  # with full blocks
    autocast = torch.autocast(gpu, torch.bfloat16, enabled=dtype == torch.bfloat16)
    with monkeypatch.context() as patch, autocast:
        patch.setattr(flex, "_DEVICE_TYPE", None)
        expected = training_results(trainable, batch)
    if gpu == "cpu":
        cpu_flex()
    forbid_dense_masks(monkeypatch)
    with autocast:
        found = training_results(trainable, batch)
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    for ours, dense in zip(found, expected, strict=True):
        assert (ours - dense).norm() <= tolerance * dense.norm()
