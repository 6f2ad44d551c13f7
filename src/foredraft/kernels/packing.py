"""Weights in the layout that the C matmul streams (Matrix in csrc/ops.h)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.memory import Arena

PANEL, PHASES, GROUP = 16, 4, 64
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}  # four of 8 bits
_ROUNDED_AT_ONCE = 1 << 20  # weights


@dataclass(frozen=True)
class Packed:
    planes: Tensor  # in the checkpoint's own precision, unless it has scales
    scales: Tensor | None
    bias: Tensor | None  # [strips, 2, PANEL] fp32
    inputs: int
    outputs: int
    gated: bool
    fields: tuple[int, ...]  # the C struct


def pack(weight: Tensor, bias: Tensor | None, gated: bool, int8: bool, arena: Arena) -> Packed:
    outputs, inputs, scales = len(weight) // (2 if gated else 1), weight.shape[1], None
    if int8:
        parts = map(round_groups, weight.split(max(1, _ROUNDED_AT_ONCE // inputs)))
        values, steps = map(torch.cat, zip(*parts, strict=True))
        weight = values.view(torch.int32)
        scales = _paired(_in_strips(steps, gated).permute(0, 3, 1, 2)).contiguous()
    elif inputs % PHASES:
        weight = F.pad(weight, (0, -inputs % PHASES))
    # [2, PHASES, strips, inputs / PHASES, PANEL]
    source = _in_strips(weight, gated).unflatten(3, (-1, PHASES)).permute(1, 4, 0, 3, 2)
    source = _paired(source) if weight.dtype == torch.bfloat16 else source

    # Planes start an eighth of a page apart, or their streams would fight over cache sets.
    size = source[0, 0].numel()
    stride = size + (512 - size * weight.itemsize) % 4096 // weight.itemsize
    planes = arena.take(2 * PHASES * stride, weight.dtype).view(2, PHASES, stride)
    planes[..., :size].view(source.shape).copy_(source)
    if bias is not None:
        bias = _in_strips(bias.float()[:, None], gated).flatten().clone()
    strips, plane_bytes = source.shape[2], stride * weight.itemsize
    fields = (planes.data_ptr(), _DTYPES[weight.dtype], inputs, strips, plane_bytes)
    address = 0 if scales is None else scales.data_ptr()
    return Packed(planes, scales, bias, inputs, outputs, gated, (*fields, address))


def round_groups(weight: Tensor, size: int = GROUP) -> tuple[Tensor, Tensor]:
    """Values from -127 to 127, with rows padded to whole groups, and each group's bf16 scale."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    scales = (groups.abs().amax(2, keepdim=True) / 127).clamp_(min=1e-30).bfloat16()
    values = (groups / scales).round_().clamp_(-127, 127).to(torch.int8)
    return values.flatten(1).contiguous(), scales.flatten(1)


def _paired(panels: Tensor) -> Tensor:
    """bf16 columns j and j + 8 share a word, so one shift and one mask widen all sixteen."""
    return panels.unflatten(-1, (2, 8)).transpose(-2, -1)


def _in_strips(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] -> [strips, 2, PANEL, inputs]"""
    halves = weight.unflatten(0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (PANEL if gated else 2 * PANEL):
        halves = F.pad(halves, (0, 0, 0, missing))
    if gated:
        return halves.unflatten(1, (-1, PANEL)).transpose(0, 1)
    return halves[0].unflatten(0, (-1, 2, PANEL))
