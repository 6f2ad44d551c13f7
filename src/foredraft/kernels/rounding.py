"""Rounding floating-point weights to 4 bits, in GGUF's Q4_0 blocks."""

import torch
from torch import Tensor

from foredraft.kernels.quantized import Blocks

_BLOCK = 32  # weights that share a scale


def can_round_to_4_bits(weight: Tensor) -> bool:
    """Whether its rows are whole blocks. A matrix whose rows are not gets 8 bits."""
    return weight.shape[1] % _BLOCK == 0


def round_to_4_bits(weight: Tensor) -> Blocks:
    import gguf

    data = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType.Q4_0)
    return Blocks("Q4_0", torch.from_numpy(data), weight.shape[1])
