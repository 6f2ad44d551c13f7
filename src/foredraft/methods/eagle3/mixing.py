"""`mix_hidden_states`: training on the drafter's own states with no KV cache between steps."""

import torch
from torch import Tensor

from foredraft.nn.batch import Batch
from foredraft.nn.transfer import upload


def mix_states(inputs: Tensor, outputs: Tensor, batch: Batch, step: int) -> Tensor:
    """Replace `inputs` at random positions with `outputs` from the position before.

    Both are [this rank's positions, H]. In a conversation of n positions, max(1, n // (2^step + 1))
    are replaced, and never the first.
    """
    positions = batch.positions
    conversations = batch.conversations
    # Rank each conversation's positions at random. The noise is below 1, so the first comes last.
    sort_keys = batch.noise(step)
    sort_keys[positions == 0] = 1.5
    # The sort keeps each conversation in its own range, so `positions` numbers the ranks in it.
    order = (2 * conversations + sort_keys).argsort()
    ranks = torch.empty_like(positions).scatter_(0, order, positions)

    num_replaced = (torch.tensor(batch.lengths) // (2**step + 1)).clamp(min=1)
    is_replaced = (ranks < num_replaced[conversations]) & (positions > 0)
    all_outputs = batch.group.all_gather(outputs, len(batch))
    previous_outputs = all_outputs.roll(1, 0)[batch.own]
    own_is_replaced = upload(is_replaced[batch.own, None], inputs.device)
    return torch.where(own_is_replaced, previous_outputs, inputs)
