"""The kernel interface, in plain PyTorch: training's path, and the other kernels' reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout
from foredraft.core.sampling import SamplingOps
from foredraft.kernels import torch_fixed_attention, torch_losses, torch_sampling, torch_trees
from foredraft.kernels.operands import BLOCK, Attend, Norm, Pages
from foredraft.kernels.quantized import Weight, widen
from foredraft.kernels.state_operands import Recur, StatePass
from foredraft.kernels.step_operands import (
    BatchSampling,
    Candidates,
    FixedLayout,
    Frontier,
    Level,
)
from foredraft.kernels.torch_attention import PagedAttend, rms_norm
from foredraft.kernels.torch_losses import Distillation, TokenLosses
from foredraft.kernels.torch_recurrent import TorchRecur

# A stack of layers: (attend, *inputs) -> outputs, where every tensor has one row for each token.
# A hybrid model's also takes its `Recur`, as the keyword `recur`.
Stack = Callable[..., tuple[Tensor, ...]]


class FusionLost(Exception):
    """`Kernels.fused` turned false during a graph's step, which must start again on that basis."""


class Kernels(SamplingOps):
    """The kernel interface, and its implementation in torch ops.

    `CpuKernels` overrides it in C, and `GpuKernels` in Triton. `dtype` is that of the activations.
    """

    exact = False  # batch invariance: whether a token's result is bit-identical in any batch
    # Whether a graph's ops are fused already, and read each request's keys only to its length.
    fused = False
    reads_blocks = False  # whether `pack` keeps GGUF's `NATIVE_TYPES` as they are
    bits: int | None = None  # what `pack` quantises floating-point weights to, if it does

    def __init__(self, device: torch.device, dtype: torch.dtype, name: str = "PyTorch") -> None:
        self.device = device
        self.dtype = dtype
        self.name = name
        self.cache_dtype = dtype  # of the KV cache

    def on(self, device: torch.device) -> "Kernels":
        """The same ops on another device, for a model whose layers are spread over several."""
        return Kernels(device, self.dtype)

    def pack(self, weight: Weight, bias: Tensor | None, gated: bool) -> Any:
        """A matrix [outputs, inputs] and its bias, in the form that `linear` and `gather` read."""
        return self.place(widen(weight)), None if bias is None else self.place(bias), gated

    def quantizing(self, bits: int) -> "Kernels":
        """The same ops, but `pack` rounds floating-point weights to 4, 5 or 8 bits."""
        raise ForedraftError(
            "--quantize needs the native CPU kernels; drop it, or give a quantised checkpoint"
        )

    def caching_in(self, dtype: torch.dtype) -> "Kernels":
        """The same ops, but keys and values are stored in fp32 or fp16."""
        if dtype != self.dtype:
            raise ForedraftError(
                "only the native CPU kernels keep the KV cache in another precision than the "
                "activations'; drop --kv-cache-dtype"
            )
        return self

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, in the activations' dtype."""
        return tensor.to(self.device, self.dtype)

    def linear(self, x: Tensor, matrix: Any, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """residual + gate(norm(x) @ matrix + bias). A gated matrix is [gate; up], for SwiGLU."""
        weight, bias, gated = matrix
        x = F.linear(x if norm is None else rms_norm(x, norm), weight, bias)
        if gated:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        return x if residual is None else residual + x

    def gather(self, matrix: Any, ids: Tensor) -> Tensor:
        """The rows of a packed matrix at `ids`: an embedding lookup."""
        weight, _, _ = matrix
        return F.embedding(ids.to(weight.device), weight)

    def norm(self, parts: Sequence[tuple[Tensor, Norm]]) -> Tensor:
        """RMS-norm each (x, norm), and concatenate the results along the last dimension."""
        normed = [rms_norm(x, norm) for x, norm in parts]
        return normed[0] if len(normed) == 1 else torch.cat(normed, dim=-1)

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None) -> Tensor:
        """x * sigmoid(gates), both [T, width]. Given one head's `norm`, norm(x) * silu(gates)."""
        if norm is None:
            return x * gates.sigmoid()
        heads = x.float().unflatten(1, (-1, len(norm.weight)))
        return (rms_norm(heads, norm).flatten(1) * F.silu(gates.float())).to(x.dtype)

    def top_k(self, logits: Tensor, k: int) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's k best indices, best first, and their softmax probabilities."""
        probs, indices = logits.float().softmax(-1).topk(k)
        return indices.tolist(), probs.tolist()

    def new_blocks(self, layers: int, heads: int, blocks: int, dim: int) -> tuple[Tensor, Tensor]:
        """Keys and values for `Pages`. Zeroed, since a masked NaN would spoil the output."""
        keys = torch.zeros(layers, heads, blocks, BLOCK, dim, dtype=self.dtype, device=self.device)
        return keys, torch.zeros_like(keys)

    def attend(self, pages: Pages, layout: Layout) -> Attend:
        """Attention for one pass: it writes each token's key and value, then reads the cache."""
        return PagedAttend(pages, layout)

    def recur(self, state_pass: StatePass) -> Recur:
        """The convolutions and recurrences of one pass."""
        return TorchRecur(state_pass)

    def compile(self, stack: Stack) -> Stack:
        """A faster equivalent of `stack`, whose outputs last only until its next call."""
        return stack

    def synchronize(self) -> None:
        """Wait for queued work, so that a clock can be read."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def token_losses(
        self, logits: Tensor, teacher: Tensor, labels: Tensor, how: Distillation
    ) -> TokenLosses:
        """Training's losses, from a drafter's `logits` [K, T, V] and the target's [K or 1, T, V].

        `labels` [K or 1, T] are the true tokens' columns. A token outside the draft vocabulary is
        -1, and has no "hard" loss.
        """
        return torch_losses.token_losses(logits, teacher, labels, how)

    # The ops of a CUDA graph's step. Their shapes are fixed, and they read nothing on the host.

    def attend_fixed(self, pages: Pages, layout: FixedLayout) -> Attend:
        """`attend`, for a layout that is on the device."""
        return torch_fixed_attention.FixedAttend(pages, layout)

    def commit(self, pages: Pages, tables: Tensor, lengths: Tensor, paths: Tensor) -> None:
        """Make `paths` [B, D + 1] contiguous: entry `length + path[i]` moves to `length + i`.

        A path ascends, and is then padded with 0. The entries under its padding are scratch.
        """
        torch_fixed_attention.commit(pages, tables, lengths, paths)

    def sample(self, logits: Tensor, depths: Tensor, sampling: BatchSampling) -> Tensor:
        """What `Sampler.sample` gives after nodes of `depths` [B, N], from logits [B, N, V]."""
        return torch_sampling.sample(logits, depths, sampling)

    def perturb(self, logits: Tensor, depth: int, ids: Tensor, sampling: BatchSampling) -> Tensor:
        """`Sampler.perturb` in fp32, for logits [B, F, ids] after nodes of one depth."""
        return torch_sampling.perturb(logits, depth, ids, sampling)

    def grow(self, candidates: Candidates, frontier: Frontier, level: Level) -> Frontier:
        """Write the frontier's children to `candidates`, and return the likeliest of them."""
        return torch_trees.grow(candidates, frontier, level)
