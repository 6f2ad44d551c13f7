"""Seeded training batches that need no pass of a target."""

import torch

from foredraft.core.span import HiddenStates
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.nn.batch import Batch


class LoneRank(Group):
    """A context-parallel rank with no peers. Copies of its own tokens stand in for theirs."""

    def all_gather(self, shard, total):
        rows = torch.arange(total, device=shard.device) - self.shard_slice(total).start
        return shard[rows % len(shard)]


def random_batch(spec, aux_layers, lengths, device="cpu", group=SINGLE_RANK):
    """The first quarter of each conversation is its prompt."""
    generator = torch.Generator().manual_seed(0)
    total = sum(lengths)
    width = spec.shape.width
    tokens = torch.randint(spec.vocabulary, (total,), generator=generator)
    aux_states = torch.randn(total, len(aux_layers) * width, generator=generator)
    final = torch.randn(total, width, generator=generator)
    features = HiddenStates(aux_states.to(device), final.to(device))
    mask = torch.cat([torch.arange(length) >= length // 4 for length in lengths])
    return Batch(tokens.to(device), features, lengths, mask, group=group)
