"""Triton's row-wise kernels and tree growth against the torch ops, and what stands in for them."""

import sys
from types import SimpleNamespace

import pytest
import torch

from foredraft.kernels.choose import choose_kernels
from foredraft.kernels.step_operands import NO_DRAFTER_PROB, Candidates, Frontier, Level
from foredraft.kernels.torch_ops import Kernels

TORCH_OPS = Kernels(torch.device("cpu"), torch.float32)


def new_norm(ops, gains):
    return SimpleNamespace(weight=ops.place(gains), eps=0.1)


@pytest.mark.parametrize(("width", "inner"), [(7, 5), (64, 1100)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_mlp_block_leaves_its_input_alone(triton_on, each_device, width, inner, has_bias):
    x, gains = torch.randn(3, width), 1 + 0.3 * torch.randn(width)
    gate_up = torch.randn(2 * inner, width) / width**0.5
    down = torch.randn(width, inner) / inner**0.5
    bias = torch.randn(width) if has_bias else None
    outputs = []
    for ops in (triton_on(each_device), TORCH_OPS):
        given = ops.place(x.clone())
        hidden = ops.linear(given, ops.pack(gate_up, None, True), new_norm(ops, gains), None)
        matrix = ops.pack(down, bias, False)
        residuals = (2 * given, given, given)  # another tensor, the block's input, and that again
        outputs.append([ops.linear(hidden, matrix, None, each).cpu() for each in residuals])
        assert torch.equal(given.cpu(), x)
    torch.testing.assert_close(*outputs)


def test_norm_joins_strided_parts(triton_on, each_device):
    x, gains = torch.randn(5, 50), 1 + 0.3 * torch.randn(50)
    outputs = []
    for ops in (triton_on(each_device), TORCH_OPS):
        parts = [
            (ops.place(x)[:, at], new_norm(ops, gains[at])) for at in (slice(20, 50), slice(11))
        ]
        outputs.append(ops.norm(parts).cpu())
    torch.testing.assert_close(*outputs)


def test_a_gradient_passes_through_a_targets_norm(triton_on):
    kernels = triton_on("cpu")
    x = torch.randn(2, 8, requires_grad=True)
    assert kernels.norm([(x, new_norm(kernels, torch.ones(8)))]).requires_grad


def grow_trees(ops, width, depth=4, batch_size=6):
    """The frontiers and the candidates after each level. Tokens are few, so that many merge."""
    torch.manual_seed(width)
    size = 1 + depth + width + (depth - 1) * width**2
    chain_probs = (0.5 + 0.45 * torch.rand(batch_size, depth)).cumprod(1)
    chain_probs *= torch.arange(depth) < torch.tensor([4, 4, 4, 2, 1, 0])[:, None]
    path_probs = torch.zeros(batch_size, size)
    path_probs[:, 0] = 1
    path_probs[:, 1 : depth + 1] = chain_probs
    candidates = Candidates(
        tokens=torch.randint(width + 1, (batch_size, size)),
        parents=torch.arange(-1, size - 1).clamp(min=0).repeat(batch_size, 1),
        path_probs=path_probs,
        drafter_probs=torch.full_like(path_probs, NO_DRAFTER_PROB),
    )
    calibration = (
        torch.tensor([9, 9, 9, 9, 3, 9]),
        0.5 * torch.rand(batch_size, depth),
        0.5 + 1.5 * torch.rand(batch_size, depth, 3, 4),
        torch.tensor([0.1, 0.3, 0.6]),
    )

    def place(tensors):
        return [tensor.to(ops.device) for tensor in tensors]

    candidates = Candidates(*place(candidates))
    roots = torch.zeros(batch_size, 1, dtype=torch.long)
    frontier = Frontier(*place([roots, roots, roots, torch.zeros(batch_size, 1, 0).bool()]))
    first = 1 + depth
    history = []
    for level in range(depth):
        num_parents = frontier.nodes.shape[1]
        logits = 2 * torch.randn(batch_size, num_parents, width + 1)
        probs, tokens = logits.softmax(2).topk(width)
        children = Level(level, first, *place([tokens, probs, *calibration]))
        frontier = ops.grow(candidates, frontier, children)
        first += num_parents * width
        # Unused nodes tie, so either kernel may take any of them.
        is_used = (candidates.path_probs.gather(1, frontier.nodes) > 0).cpu()
        history.append([field.cpu()[is_used] for field in frontier])
        is_used = candidates.path_probs.cpu() > 0
        history.append([is_used, *(field.cpu()[is_used] for field in candidates)])
    return history


@pytest.mark.parametrize("width", [1, 3, 6])
def test_trees_grow_as_in_torch(triton_on, each_device, width):
    torch.testing.assert_close(
        grow_trees(triton_on(each_device), width), grow_trees(TORCH_OPS, width)
    )


def test_a_kernel_that_does_not_compile_is_named_once_and_replaced(monkeypatch, caplog):
    from foredraft.kernels.gpu import rowwise
    from foredraft.kernels.gpu.ops import GpuKernels

    class Broken:
        __name__ = "rms_norm_kernel"

        def __getitem__(self, grid):
            raise RuntimeError("Failed to find C compiler.\nMore advice.")

    monkeypatch.setattr(rowwise, "rms_norm_kernel", Broken())
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    kernels = GpuKernels(torch.device("cpu"), torch.float32)
    parts = [(torch.randn(2, 8), new_norm(kernels, torch.rand(8)))]
    for _ in range(2):
        assert torch.equal(kernels.norm(parts), TORCH_OPS.norm(parts))
    (message,) = caplog.messages
    assert "rms_norm_kernel: Failed to find C compiler)" in message and "PyTorch's ops" in message


def test_a_gpu_gets_triton_or_a_line_that_says_why_not(monkeypatch, caplog):
    device = torch.device("cuda", 0)
    assert choose_kernels(device, torch.bfloat16).name == "Triton"
    assert choose_kernels(device, torch.bfloat16, "torch").name == "PyTorch"
    assert not caplog.messages

    monkeypatch.setitem(sys.modules, "foredraft.kernels.gpu.ops", None)
    assert choose_kernels(device, torch.bfloat16).name == "PyTorch"
    (message,) = caplog.messages
    assert "Triton cannot be imported" in message
