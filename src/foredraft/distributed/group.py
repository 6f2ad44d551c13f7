"""A process group, and the collectives that foredraft uses."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

_T = TypeVar("_T")


@dataclass(frozen=True)
class Group:
    """This rank's view of a process group. In a group of one, every collective is a no-op.

    All ranks of the group must make the same calls, in the same order.
    """

    rank: int = 0  # within the group
    size: int = 1
    process_group: Any = None

    @property
    def is_first_rank(self) -> bool:
        return self.rank == 0

    def shard_slice(self, total: int, rank: int | None = None) -> slice:
        """The part of `total` items that belongs to `rank`, by default this one.

        Shards are consecutive, and their lengths differ by at most one.
        """
        if rank is None:
            rank = self.rank
        return slice(total * rank // self.size, total * (rank + 1) // self.size)

    def broadcast(self, value: _T) -> _T:
        """The first rank's `value`, which may be any object that can be pickled."""
        if self.size == 1:
            return value
        values = [value if self.is_first_rank else None]
        dist.broadcast_object_list(values, group=self.process_group, group_src=0)
        return cast(_T, values[0])

    def all_gather_object(self, value: _T) -> list[_T]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def all_gather(self, shard: Tensor, total: int) -> Tensor:
        """Join each rank's `shard_slice` of a tensor into the whole, [total, ...].

        It is differentiable: each shard's gradient is summed onto the rank that owns the shard.
        """
        if self.size == 1:
            return shard
        return _AllGather.apply(shard, self, total)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """Sum `tensor`, [total, ...], over the ranks, and return this rank's `shard_slice`."""
        if self.size == 1:
            return tensor
        total = len(tensor)
        shards = [tensor[self.shard_slice(total, rank)] for rank in range(self.size)]
        padded = [_pad_shard(shard, total, self.size) for shard in shards]
        summed = torch.empty_like(padded[0])
        dist.reduce_scatter(summed, padded, group=self.process_group)
        return summed[: len(shards[self.rank])]


SINGLE_RANK = Group()


def _pad_shard(shard: Tensor, total: int, num_shards: int) -> Tensor:
    """Pad the first dimension to the longest shard's length, as collectives need equal sizes."""
    missing = math.ceil(total / num_shards) - len(shard)
    other_dims = (0, 0) * (shard.ndim - 1)
    return F.pad(shard, (*other_dims, 0, missing)).contiguous()


class _AllGather(torch.autograd.Function):
    """An all-gather of uneven shards, whose backward pass is a reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Group, total: int) -> Tensor:
        ctx.group = group
        padded = _pad_shard(shard, total, group.size)
        gathered = [torch.empty_like(padded) for _ in range(group.size)]
        dist.all_gather(gathered, padded, group=group.process_group)
        shards = []
        for rank, received in enumerate(gathered):
            place = group.shard_slice(total, rank)
            shards.append(received[: place.stop - place.start])
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.group.reduce_scatter(gradient), None, None
