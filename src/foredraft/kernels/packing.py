"""Packs weights into the layout that the C matmul streams. `Matrix` in csrc/ops.h describes it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.memory import Arena

# These three must equal their namesakes in csrc/ops.h.
PANEL = 16  # outputs stored together. Two panels are a strip, which is computed together
PHASES = 4  # input k of a panel is stored in plane k % PHASES
GROUP = 64  # 8-bit weights that share a scale

# Dtype in csrc/ops.h. An int32 holds four 8-bit weights.
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}
_QUANTIZED_AT_ONCE = 1 << 20  # weights, which bounds the fp32 temporaries
_PAGE_BYTES = 4096
# Planes start an eighth of a page apart, or their streams would fight over the CPU's cache sets.
_PLANE_OFFSET_BYTES = _PAGE_BYTES // (2 * PHASES)


@dataclass(frozen=True)
class Packed:
    """A packed matrix and its bias. It keeps alive the memory that `fields` points to."""

    planes: Tensor  # [2, PHASES, stride], in the checkpoint's own precision unless it has scales
    scales: Tensor | None  # for 8-bit weights: [strips, groups, 2, PANEL] bf16
    bias: Tensor | None  # [strips, 2, PANEL] fp32
    inputs: int
    outputs: int
    gated: bool
    fields: tuple[int, ...]  # of the C struct `Matrix`


def pack(weight: Tensor, bias: Tensor | None, gated: bool, int8: bool, arena: Arena) -> Packed:
    """Pack `weight` [outputs, inputs], or [gate; up] if `gated`. `int8` quantises it first."""
    outputs = len(weight) // 2 if gated else len(weight)
    inputs = weight.shape[1]
    scales = None
    if int8:
        weight, scales = _quantize(weight, gated)
    elif inputs % PHASES:
        weight = F.pad(weight, (0, -inputs % PHASES))
    strips = _in_strips(weight, gated)
    planes = _in_planes(strips, arena)
    if bias is not None:
        bias = _in_strips(bias.float()[:, None], gated).flatten().clone()

    plane_bytes = planes.shape[2] * planes.itemsize
    fields = (
        planes.data_ptr(),
        _DTYPE_CODES[planes.dtype],
        inputs,
        len(strips),
        plane_bytes,
        0 if scales is None else scales.data_ptr(),
    )
    return Packed(planes, scales, bias, inputs, outputs, gated, fields)


def round_groups(weight: Tensor, size: int = GROUP) -> tuple[Tensor, Tensor]:
    """Quantise each group of `size` weights in a row symmetrically to 8 bits.

    Returns values from -127 to 127, with rows padded to whole groups, and bf16 scales [rows,
    groups].
    """
    groups = F.pad(weight.float(), (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    scales = (groups.abs().amax(2, keepdim=True) / 127).clamp_(min=1e-30).bfloat16()
    values = (groups / scales).round_().clamp_(-127, 127).to(torch.int8)
    return values.flatten(1).contiguous(), scales.flatten(1)


def _quantize(weight: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    """The 8-bit values as int32 [outputs, padded inputs / 4], and their scales as in `Packed`."""
    rows_at_once = max(1, _QUANTIZED_AT_ONCE // weight.shape[1])
    parts = [round_groups(rows) for rows in weight.split(rows_at_once)]
    values = torch.cat([part_values for part_values, _ in parts])
    scales = torch.cat([part_scales for _, part_scales in parts])
    scales = _paired(_in_strips(scales, gated).permute(0, 3, 1, 2))
    return values.view(torch.int32), scales.contiguous()


def _in_planes(strips: Tensor, arena: Arena) -> Tensor:
    """Copy [strips, 2, PANEL, inputs] into the arena, as `Packed.planes`."""
    # [2, PHASES, strips, inputs / PHASES, PANEL]
    source = strips.unflatten(3, (-1, PHASES)).permute(1, 4, 0, 3, 2)
    if source.dtype == torch.bfloat16:
        source = _paired(source)
    plane_size = source[0, 0].numel()
    padding_bytes = (_PLANE_OFFSET_BYTES - plane_size * source.itemsize) % _PAGE_BYTES
    stride = plane_size + padding_bytes // source.itemsize
    planes = arena.take(2 * PHASES * stride, source.dtype).view(2, PHASES, stride)
    planes[..., :plane_size].view(source.shape).copy_(source)
    return planes


def _paired(panels: Tensor) -> Tensor:
    """Put bf16 columns j and j + 8 in one word, so that a shift and a mask widen all sixteen."""
    return panels.unflatten(-1, (2, 8)).transpose(-2, -1)


def _in_strips(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] -> [strips, 2, PANEL, inputs], padded with zero outputs.

    A strip of a gated matrix is a panel of gate and the matching panel of up.
    """
    if gated:
        gate_and_up = _pad_rows(weight.unflatten(0, (2, -1)), PANEL)
        return gate_and_up.unflatten(1, (-1, PANEL)).transpose(0, 1)
    return _pad_rows(weight, 2 * PANEL).unflatten(0, (-1, 2, PANEL))


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[-2] % multiple
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix  # even a pad of 0 would copy
