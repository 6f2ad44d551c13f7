"""Rounding floating-point weights to 4 or 5 bits, in GGUF's Q4_0 and Q5_0 blocks.

A block is an fp16 scale and 32 levels, from -8 to 7 or from -16 to 15. `gguf.quantize` takes the
scale that puts the block's largest weight at the lowest level. Here several scales are tried, and
the least squared error wins.
"""

import torch
from torch import Tensor

from foredraft.kernels.quantized import Blocks

_BLOCK = 32  # weights that share a scale
_TYPE_NAMES = {4: "Q4_0", 5: "Q5_0"}  # by bits
# How far above the lowest level a block's largest weight is tried. Below it the weight is clipped,
# which gives the others finer steps. At 0, weights that were rounded before keep their values.
_PEAK_OFFSETS = (0.0, 1.0, 0.65, 0.3, -0.35, -0.7)
_BLOCKS_AT_ONCE = 4096  # so that the temporaries stay in a core's cache
_TINY = 1e-30  # stands in for a divisor of zero


def can_round_to_blocks(weight: Tensor, bits: int) -> bool:
    """Whether there is a block type of so many bits, and the rows are whole blocks."""
    return bits in _TYPE_NAMES and weight.shape[1] % _BLOCK == 0


def round_to_blocks(weight: Tensor, bits: int) -> Blocks:
    """The blocks for `weight` [outputs, inputs]."""
    lowest_level = -(2 ** (bits - 1))
    blocks = weight.detach().reshape(-1, _BLOCK)
    block_bytes = torch.float16.itemsize + _BLOCK * bits // 8
    data = torch.empty(len(blocks), block_bytes, dtype=torch.uint8)
    for source, out in zip(blocks.split(_BLOCKS_AT_ONCE), data.split(_BLOCKS_AT_ONCE), strict=True):
        # With a block in each column, a sum over a block is a sum of whole vectors.
        columns = source.T.contiguous().float()
        scales = _best_scales(columns, lowest_level).half()
        codes = _levels(columns, scales.float(), lowest_level).sub_(lowest_level)
        out[:, :2] = scales[:, None].view(torch.uint8)
        out[:, 2:] = _packed_codes(codes.to(torch.uint8), bits).T
    return Blocks(_TYPE_NAMES[bits], data.view(len(weight), -1), weight.shape[1])


def _best_scales(columns: Tensor, lowest_level: int) -> Tensor:
    """[_BLOCK, blocks] -> [blocks]: of the scales tried, the one with the least squared error."""
    lowest = columns.amin(0)
    highest = columns.amax(0)
    peaks = torch.where(highest > -lowest, highest, lowest)
    best_scales = torch.zeros_like(peaks)
    best_fits = torch.zeros_like(peaks)
    for offset in _PEAK_OFFSETS:
        levels = _levels(columns, peaks / (lowest_level + offset), lowest_level)
        products = (levels * columns).sum(0)
        # The least-squares scale for these levels. It takes `fits` off the block's squared error.
        scales = products / levels.square_().sum(0).clamp_(min=_TINY)
        fits = scales * products
        best_scales = torch.where(fits > best_fits, scales, best_scales)
        best_fits = torch.maximum(fits, best_fits)
    return best_scales


def _levels(columns: Tensor, scales: Tensor, lowest_level: int) -> Tensor:
    """The nearest level for each weight. In a block whose scale is zero, that is level 0."""
    inverses = torch.where(scales.abs() > _TINY, 1 / scales, 0)
    return (columns * inverses).round_().clamp_(lowest_level, -lowest_level - 1)


def _packed_codes(codes: Tensor, bits: int) -> Tensor:
    """[_BLOCK, blocks] -> [bytes, blocks]: any fifth bits, then codes j and j + 16 in byte j."""
    low, high = (codes & 0xF).chunk(2)
    nibbles = low | high << 4
    if bits == 4:
        return nibbles
    shifts = torch.arange(8, dtype=torch.uint8)[:, None]
    fifth_bits = (codes >> 4).unflatten(0, (-1, 8)) << shifts
    return torch.cat([fifth_bits.sum(1, dtype=torch.uint8), nibbles])
