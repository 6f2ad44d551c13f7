"""Rounding to Q4_0 and Q5_0, read back by `gguf`."""

import gguf
import pytest
import torch

from foredraft.kernels.rounding import round_to_blocks

TYPES = {4: gguf.GGMLQuantizationType.Q4_0, 5: gguf.GGMLQuantizationType.Q5_0}


def rounded_by_gguf(weight, bits):
    blocks = gguf.quantize(weight.float().numpy(), TYPES[bits])
    return torch.from_numpy(gguf.dequantize(blocks, TYPES[bits]))


@pytest.mark.parametrize("bits", TYPES)
def test_no_block_is_worse_than_ggufs_and_most_are_better(bits):
    torch.manual_seed(0)
    weight = (torch.randn(1500, 96) * torch.rand(1500, 1).add(0.01)).bfloat16()
    ours, theirs = (
        (values - weight).square().view(-1, 32).sum(1)
        for values in (round_to_blocks(weight, bits).widen(), rounded_by_gguf(weight, bits))
    )
    assert (ours <= 1.01 * theirs).all()  # both round their scales to fp16
    assert ours.sum() < 0.92 * theirs.sum()


@pytest.mark.parametrize("bits", TYPES)
def test_rounded_weights_and_zeros_keep_their_values(bits):
    torch.manual_seed(0)
    weight = rounded_by_gguf(torch.randn(8, 64), bits)
    weight[0] = 0
    assert torch.equal(round_to_blocks(weight, bits).widen(), weight)
    assert not round_to_blocks(1e-20 * weight, bits).widen().any()
