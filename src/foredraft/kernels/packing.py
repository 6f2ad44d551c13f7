"""Packs weights into the layout that the C matmul streams. `Matrix` in csrc/ops.h describes it."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.memory import Arena
from foredraft.kernels.quantized import NATIVE_TYPES, Blocks, Stacked, Weight
from foredraft.kernels.rounding import can_round_to_blocks, round_to_blocks

# These three must equal their namesakes in csrc/ops.h.
PANEL = 16  # outputs stored together. Two panels are a strip, which is computed together
PHASES = 4  # input k of a panel is stored in plane k % PHASES
GROUP = 64  # 8-bit weights that share a scale

# Dtype in csrc/ops.h. An int32 holds four 8-bit weights.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}
_QUANTIZED_AT_ONCE = 1 << 20  # weights, which bounds the fp32 temporaries
_PAGE_BYTES = 4096
# Planes start an eighth of a page apart, or their streams would fight over the CPU's cache sets.
_PLANE_OFFSET_BYTES = _PAGE_BYTES // (2 * PHASES)


class _BlockFormat(NamedTuple):
    """Where the fields of a GGUF type's block lie in the file. csrc/blocks.h decodes them."""

    code: int  # Dtype in csrc/ops.h
    inputs: int
    size: int  # in bytes
    halves: slice  # the bytes of its fp16 fields
    words: slice  # the rest


_BLOCK_FORMATS = {
    "Q4_0": _BlockFormat(4, 32, 18, slice(0, 2), slice(2, 18)),
    "Q5_0": _BlockFormat(5, 32, 22, slice(0, 2), slice(2, 22)),
    "Q8_0": _BlockFormat(6, 32, 34, slice(0, 2), slice(2, 34)),
    "Q4_K": _BlockFormat(7, 256, 144, slice(0, 4), slice(4, 144)),
    "Q5_K": _BlockFormat(8, 256, 176, slice(0, 4), slice(4, 176)),
    "Q6_K": _BlockFormat(9, 256, 210, slice(208, 210), slice(0, 208)),
}
_STRIPS_AT_ONCE = 16  # of blocks, so that the temporaries of transposing stay in the CPU's cache


class Gate(IntEnum):
    """Where SwiGLU finds its gate: `Gate` in csrc/ops.h."""

    NONE = 0
    IN_PANEL = 1
    IN_OUT = 2


@dataclass(frozen=True)
class PackedPart:
    """Packed rows of one type, which one op multiplies."""

    fields: tuple[int, ...]  # of the C struct `Matrix`
    storage: tuple[Tensor, ...]  # the memory that `fields` points to
    bias: Tensor | None  # [strips, 2, PANEL] fp32
    outputs: int
    gate: Gate
    column: int = 0  # its first in the whole matrix's output
    is_final: bool = True  # false for a gate, whose output the next part reads and overwrites


@dataclass(frozen=True)
class Packed:
    """A packed matrix and its bias. It has several parts only if its rows differ in type."""

    parts: tuple[PackedPart, ...]
    inputs: int
    outputs: int


def pack(
    weight: Weight, bias: Tensor | None, gated: bool, bits: int | None, arena: Arena
) -> Packed:
    """Pack `weight` [outputs, inputs], or [gate; up] if `gated`.

    Given `bits`, floating-point weights are quantised first. Blocks are never rounded again.
    """
    outputs = len(weight) // 2 if gated else len(weight)
    inputs = weight.shape[1]
    if not isinstance(weight, Stacked):
        return Packed((_pack_part(weight, bias, gated, bits, arena),), inputs, outputs)

    parts = []
    start = 0
    for matrix in weight.parts:
        own_bias = None if bias is None else bias[start : start + len(matrix)]
        part = _pack_part(matrix, own_bias, False, bits, arena)
        parts.append(replace(part, column=start))
        start += len(matrix)
    if gated:
        gate, up = parts
        assert gate.outputs == up.outputs
        parts = [replace(gate, is_final=False), replace(up, column=0, gate=Gate.IN_OUT)]
    return Packed(tuple(parts), inputs, outputs)


def _pack_part(
    weight: Tensor | Blocks, bias: Tensor | None, gated: bool, bits: int | None, arena: Arena
) -> PackedPart:
    if isinstance(weight, Tensor) and bits and can_round_to_blocks(weight, bits):
        weight = round_to_blocks(weight, bits)
    if isinstance(weight, Tensor):
        fields, storage = _pack_tensor(weight, gated, bits is not None, arena)
    elif weight.type_name in NATIVE_TYPES:
        fields, storage = _pack_blocks(weight, gated, arena)
    else:
        fields, storage = _pack_tensor(_in_fp16(weight), gated, False, arena)
    if bias is not None:
        bias = _in_strips(bias.float()[:, None], gated).flatten().clone()
    if gated:
        return PackedPart(fields, storage, bias, len(weight) // 2, Gate.IN_PANEL)
    return PackedPart(fields, storage, bias, len(weight), Gate.NONE)


def _pack_tensor(
    weight: Tensor, gated: bool, int8: bool, arena: Arena
) -> tuple[tuple[int, ...], tuple[Tensor, ...]]:
    """A `PackedPart`'s fields and storage: the planes, and for 8-bit weights their scales."""
    inputs = weight.shape[1]
    scales = None
    if int8:
        weight, scales = _quantize(weight, gated)
    elif inputs % PHASES:
        weight = F.pad(weight, (0, -inputs % PHASES))
    strips = _in_strips(weight, gated)
    planes = _in_planes(strips, arena)
    plane_bytes = planes.shape[2] * planes.itemsize
    fields = (planes.data_ptr(), DTYPE_CODES[planes.dtype], inputs, len(strips), plane_bytes)
    if scales is None:
        return (*fields, 0), (planes,)
    return (*fields, scales.data_ptr()), (planes, scales)


def _pack_blocks(
    weight: Blocks, gated: bool, arena: Arena
) -> tuple[tuple[int, ...], tuple[Tensor, ...]]:
    """A `PackedPart`'s fields and storage: each strip's blocks, transposed field by field."""
    form = _BLOCK_FORMATS[weight.type_name]
    num_blocks, spare_inputs = divmod(weight.inputs, form.inputs)
    assert not spare_inputs and weight.data.shape[1] == num_blocks * form.size
    strips = _in_strips(weight.data, gated)  # padding is blocks of zeros, whose scale is 0
    columns = 2 * PANEL
    packed = arena.take(strips.numel(), torch.uint8).view(len(strips), num_blocks, -1)
    halves_bytes = (form.halves.stop - form.halves.start) * columns
    for source, out in zip(
        strips.split(_STRIPS_AT_ONCE), packed.split(_STRIPS_AT_ONCE), strict=True
    ):
        blocks = source.reshape(-1, columns, num_blocks, form.size)
        halves = blocks[..., form.halves].contiguous().view(torch.int16)
        words = blocks[..., form.words].contiguous()
        if weight.type_name == "Q5_0":
            words[..., :4] = _fifth_bits_by_quad(words[..., :4])
        _transpose_into(out[..., :halves_bytes], halves)
        _transpose_into(out[..., halves_bytes:], words.view(torch.int32))
    return (packed.data_ptr(), form.code, weight.inputs, len(strips), 0, 0), (packed,)


def _transpose_into(out: Tensor, fields: Tensor) -> None:
    """Write [strips, columns, blocks, n] to the bytes `out`, as [strips, blocks, n, columns]."""
    source = fields.permute(0, 2, 3, 1)
    out.view(fields.dtype).view(source.shape).copy_(source)


def _fifth_bits_by_quad(bits: Tensor) -> Tensor:
    """Move bit 4k + i of each four bytes to bit k of byte i, beside that input's other bits."""
    flags = np.unpackbits(bits.numpy(), axis=-1, bitorder="little")
    by_byte = flags.reshape(*bits.shape[:-1], 8, 4).swapaxes(-1, -2).reshape(flags.shape)
    return torch.from_numpy(np.packbits(by_byte, axis=-1, bitorder="little"))


def _in_fp16(weight: Blocks) -> Tensor:
    """Blocks of a type that has no kernel, widened a few rows at a time."""
    wide = torch.empty(weight.shape, dtype=torch.float16)
    rows_at_once = max(1, _QUANTIZED_AT_ONCE // weight.inputs)
    for start in range(0, len(weight), rows_at_once):
        rows = slice(start, start + rows_at_once)
        wide[rows] = weight[rows].widen()
    return wide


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
    """The 8-bit values as int32 [outputs, padded inputs / 4], and bf16 scales as in `Matrix`."""
    rows_at_once = max(1, _QUANTIZED_AT_ONCE // weight.shape[1])
    parts = [round_groups(rows) for rows in weight.split(rows_at_once)]
    values = torch.cat([part_values for part_values, _ in parts])
    scales = torch.cat([part_scales for _, part_scales in parts])
    scales = _paired(_in_strips(scales, gated).permute(0, 3, 1, 2))
    return values.view(torch.int32), scales.contiguous()


def _in_planes(strips: Tensor, arena: Arena) -> Tensor:
    """Copy [strips, 2, PANEL, inputs] into the arena, as planes [2, PHASES, stride]."""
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
