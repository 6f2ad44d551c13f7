"""`mix_hidden_states`: training on the drafter's own states without keeping a draft cache."""

import torch
from torch import Tensor

from foredraft.core.span import Batch


def mix_states(
    inputs: Tensor, outputs: Tensor, batch: Batch, step: int, generator: torch.Generator
) -> Tensor:
    """`inputs` [T, H] with some rows replaced by the row of `outputs` before them.

    Of a conversation's n rows, max(1, n // (2^step + 1)) are, and never its first.
    """
    positions, conversations = batch.positions, batch.conversations
    keys = torch.rand(len(positions), generator=generator, dtype=torch.float64)
    keys[positions == 0] = 1.5
    # Sorting keeps conversations apart, so a row's place in the order is its rank in its own.
    order = (2 * conversations + keys).argsort()
    ranks = torch.empty_like(positions).scatter_(0, order, positions)
    counts = (torch.tensor(batch.lengths) // (2**step + 1)).clamp(min=1)
    chosen = (ranks < counts[conversations]) & (positions > 0)
    return torch.where(chosen[:, None].to(inputs.device), outputs.roll(1, 0), inputs)
