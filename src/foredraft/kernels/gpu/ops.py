"""The kernel interface on a GPU: matmuls are cuBLAS's, and the rest is fused in Triton."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.kernels.gpu import attention, kv_cache, losses, noise, recurrent, rowwise, trees
from foredraft.kernels.gpu import sampling as fused_sampling
from foredraft.kernels.gpu.launcher import KernelFailure
from foredraft.kernels.gpu.plan import Plan, plan_on_device, plan_on_host
from foredraft.kernels.operands import Attend, Heads, Norm, Pages
from foredraft.kernels.state_operands import Conv, GateParameters, Recur, Scan, StatePass
from foredraft.kernels.step_operands import (
    BatchSampling,
    Candidates,
    FixedLayout,
    Frontier,
    Level,
)
from foredraft.kernels.torch_losses import Distillation, TokenLosses
from foredraft.kernels.torch_ops import FusionLost, Kernels
from foredraft.kernels.torch_recurrent import TorchRecur

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class GpuKernels(Kernels):
    """The Triton kernels. An op whose kernel does not compile says so, and uses PyTorch's."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, "Triton")
        self.fused = True
        self._failed_ops: set[str] = set()
        # The input of the last norm in `linear`, and a copy of it that nothing else refers to.
        self._residual: tuple[Tensor, Tensor] | None = None

    def on(self, device: torch.device) -> Kernels:
        return GpuKernels(device, self.dtype) if device.type == "cuda" else super().on(device)

    def linear(self, x: Tensor, matrix: Any, norm: Norm | None, residual: Tensor | None) -> Tensor:
        if not _suits_kernels(x):
            return super().linear(x, matrix, norm, residual)
        return self.run("linear", self._linear, super().linear, x, matrix, norm, residual)

    def norm(self, parts: Sequence[tuple[Tensor, Norm]]) -> Tensor:
        if not all(_suits_kernels(x) for x, _ in parts):
            return super().norm(parts)
        return self.run("norm", _norm_and_join, super().norm, parts)

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None) -> Tensor:
        return self.run("gate", recurrent.gate, super().gate, x, gates, norm)

    def recur(self, state_pass: StatePass) -> Recur:
        return _FusedRecur(self, state_pass)

    def attend(self, pages: Pages, layout: Layout) -> Attend:
        new_reference = partial(super().attend, pages, layout)
        return _FusedAttend(self, pages, partial(plan_on_host, pages, layout), new_reference)

    def token_losses(
        self, logits: Tensor, teacher: Tensor, labels: Tensor, how: Distillation
    ) -> TokenLosses:
        arguments = (logits, teacher, labels, how)
        return self.run("the loss", losses.token_losses, super().token_losses, *arguments)

    def attend_fixed(self, pages: Pages, layout: FixedLayout) -> Attend:
        if not self.fused:
            return super().attend_fixed(pages, layout)

        def give_up() -> Attend:
            # These tables may span the model's whole context, and PyTorch's ops would copy it all.
            raise FusionLost

        return _FusedAttend(self, pages, partial(plan_on_device, layout), give_up)

    def commit(self, pages: Pages, tables: Tensor, lengths: Tensor, paths: Tensor) -> None:
        self.run("commit", kv_cache.commit, super().commit, pages, tables, lengths, paths)

    def noise(self, first: int, second: int, ids: Tensor) -> Tensor:
        return self.run("noise", noise.noise, super().noise, first, second, ids)

    def sample(self, logits: Tensor, depths: Tensor, sampling: BatchSampling) -> Tensor:
        return self.run("sample", fused_sampling.sample, super().sample, logits, depths, sampling)

    def perturb(self, logits: Tensor, depth: int, ids: Tensor, sampling: BatchSampling) -> Tensor:
        arguments = (logits, depth, ids, sampling)
        return self.run("perturb", fused_sampling.perturb, super().perturb, *arguments)

    def grow(self, candidates: Candidates, frontier: Frontier, level: Level) -> Frontier:
        return self.run("grow", trees.grow, super().grow, candidates, frontier, level)

    def run(
        self, op: str, fused: Callable[..., _T], reference: Callable[..., _T], *arguments: Any
    ) -> _T:
        """Call `fused`, or `reference` once a kernel of this op has failed."""
        if op not in self._failed_ops:
            try:
                return fused(*arguments)
            except KernelFailure as error:
                self._failed_ops.add(op)
                self.fused = "attention" not in self._failed_ops
                log.warning(
                    "A Triton kernel failed (%.200s), so %s uses PyTorch's ops, which are slower.",
                    error,
                    op,
                )
        return reference(*arguments)

    def _linear(self, x: Tensor, matrix: Any, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """A block's norm copies the block's input, and its last matmul adds to that copy.

        So the residual costs no launch of its own, and the caller's tensor is left as it was.
        """
        weight, bias, gated = matrix
        if norm is not None:
            normed = x.new_empty(x.shape)
            copy = x.new_empty(x.shape)
            rowwise.rms_norm(x, norm, normed, copy)
            self._residual = x, copy
            x = normed
        if residual is not None and bias is None and not gated:
            total = self._take_copy_of(residual)
            if total is not None:
                return total.addmm_(x, weight.T)
        x = F.linear(x, weight, bias)
        if gated:
            x = rowwise.swiglu(x)
        return x if residual is None else residual + x

    def _take_copy_of(self, residual: Tensor) -> Tensor | None:
        if self._residual is None or self._residual[0] is not residual:
            return None
        _, copy = self._residual
        self._residual = None
        return copy


class _FusedAttend:
    """Paged attention for one pass."""

    def __init__(
        self,
        kernels: GpuKernels,
        pages: Pages,
        new_plan: Callable[[int], Plan],
        new_reference: Callable[[], Attend],
    ) -> None:
        """`new_plan` takes the most tokens in a tile, which only the layers' heads tell."""
        self._kernels = kernels
        self._pages = pages
        self._plan = cache(new_plan)
        self._new_reference = new_reference

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        return self._kernels.run("attention", self._fused, self._unfused, heads, qkv)

    def _fused(self, heads: Heads, qkv: Tensor) -> Tensor:
        plan = self._plan(attention.max_tile_tokens(heads, qkv.dtype))
        queries = kv_cache.rotate_and_write(heads, qkv, self._pages, plan)
        return attention.attend(heads, queries, self._pages, plan)

    def _unfused(self, heads: Heads, qkv: Tensor) -> Tensor:
        return self._reference(heads, qkv)

    @cached_property
    def _reference(self) -> Attend:
        return self._new_reference()


class _FusedRecur:
    """The convolutions and recurrences of one pass."""

    def __init__(self, kernels: GpuKernels, state_pass: StatePass) -> None:
        self._kernels = kernels
        self._plan = recurrent.send(state_pass)
        self._reference = cache(partial(TorchRecur, state_pass))

    def conv(self, conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        fused = partial(recurrent.conv, self._plan)
        return self._kernels.run("convolution", fused, self._unfused_conv, conv, x, weight, bias)

    def scan(
        self, scan: Scan, qkv: Tensor, gates: Tensor, parameters: GateParameters | None
    ) -> Tensor:
        fused = partial(recurrent.scan, self._plan)
        arguments = (scan, qkv, gates, parameters)
        return self._kernels.run("recurrence", fused, self._unfused_scan, *arguments)

    def _unfused_conv(self, *arguments: Any) -> Tensor:
        return self._reference().conv(*arguments)

    def _unfused_scan(self, *arguments: Any) -> Tensor:
        return self._reference().scan(*arguments)


def _suits_kernels(x: Tensor) -> bool:
    """Whether `x` is rows of adjacent numbers, outside training's gradients and autocast."""
    if x.requires_grad or torch.is_autocast_enabled("cuda"):
        return False
    return x.dim() == 2 and len(x) > 0 and x.stride(1) == 1


def _norm_and_join(parts: Sequence[tuple[Tensor, Norm]]) -> Tensor:
    widths = [x.shape[1] for x, _ in parts]
    first, _ = parts[0]
    out = first.new_empty(len(first), sum(widths))
    for (x, norm), columns in zip(parts, out.split(widths, dim=1), strict=True):
        rowwise.rms_norm(x, norm, columns)
    return out
