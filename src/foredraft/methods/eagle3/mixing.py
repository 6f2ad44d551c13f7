"""`mix_hidden_states`: training on the drafter's own states without keeping a draft cache."""

import torch
from torch import Tensor

from foredraft.nn.batch import Batch


def mix_states(inputs: Tensor, outputs: Tensor, batch: Batch, step: int) -> Tensor:
    """`inputs` [own rows, H] with some rows replaced by the row of `outputs` before them.

    Of a conversation's n rows, max(1, n // (2^step + 1)) are, and never its first.
    """
    positions, conversations = batch.positions, batch.conversations
    keys = batch.noise(step)
    keys[positions == 0] = 1.5
    # Sorting keeps conversations apart, so a row's place in the order is its rank in its own.
    order = (2 * conversations + keys).argsort()
    ranks = torch.empty_like(positions).scatter_(0, order, positions)
    counts = (torch.tensor(batch.lengths) // (2**step + 1)).clamp(min=1)
    chosen = (ranks < counts[conversations]) & (positions > 0)
    before = batch.group.all_gather(outputs, len(batch)).roll(1, 0)[batch.own]
    return torch.where(chosen[batch.own, None].to(inputs.device), before, inputs)
