"""Processes that work together under torchrun. A process alone is a team of one."""

import atexit
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line

_T = TypeVar("_T")
_PATIENCE = timedelta(hours=12)  # one rank may write answers long after another has finished


@dataclass(frozen=True)
class Group:
    """Every member must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    process_group: Any = None

    @property
    def is_first_rank(self) -> bool:
        return self.rank == 0

    def split(self, size: int) -> tuple["Group", "Group"]:
        """This member's team of `size` neighbours, and the team of its like in the others."""
        assert self.size % size == 0
        starts = range(0, self.size, size)
        return (
            self._among([range(start, start + size) for start in starts]),
            self._among([range(first, self.size, size) for first in range(size)]),
        )

    def share(self, total: int, rank: int | None = None) -> slice:
        """A member's part of `total` things."""
        rank = self.rank if rank is None else rank
        return slice(total * rank // self.size, total * (rank + 1) // self.size)

    def broadcast(self, value: _T) -> _T:
        """The leader's value."""
        values = [value if self.is_first_rank else None]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.process_group, group_src=0)
        return values[0]  # type: ignore[return-value]

    def all_gather_object(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def gather_rows(self, own: Tensor, total: int) -> Tensor:
        """Each member's share of `total` rows, joined. Gradients flow back to the owner."""
        return own if self.size == 1 else _Gather.apply(own, self, total)

    def scatter_sum(self, rows: Tensor) -> Tensor:
        """This member's share of the rows of the members' sum."""
        if self.size == 1:
            return rows
        shares = [rows[self.share(len(rows), rank)] for rank in range(self.size)]
        parts = [self._padded(share, len(rows)) for share in shares]
        summed = torch.empty_like(parts[0])
        dist.reduce_scatter(summed, parts, group=self.process_group)
        return summed[: len(shares[self.rank])]

    def _padded(self, share: Tensor, total: int) -> Tensor:
        """Collectives want equal sizes."""
        missing = -(-total // self.size) - len(share)
        return F.pad(share, (0, 0) * (share.ndim - 1) + (0, missing)).contiguous()

    def _among(self, groups: list[range]) -> "Group":
        own = next(group for group in groups if self.rank in group)
        if len(own) == 1:
            return Group()
        process_group, _ = dist.new_subgroups_by_enumeration(
            [[*group] for group in groups], timeout=_PATIENCE
        )
        return Group(own.index(self.rank), len(own), process_group)


SINGLE_RANK = Group()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Group, total: int) -> Tensor:
        ctx.group, padded = group, group._padded(own, total)
        parts = [torch.empty_like(padded) for _ in range(group.size)]
        dist.all_gather(parts, padded, group=group.process_group)
        shares = (group.share(total, rank) for rank in range(group.size))
        return torch.cat([p[: s.stop - s.start] for p, s in zip(parts, shares, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.group.scatter_sum(gradient), None, None


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and "MASTER_ADDR" in os.environ


@contextmanager
def everyone(device: str) -> Iterator[Group]:
    """The caller's process group, else torchrun's. A stray RANK variable alone makes no group."""
    ours = launched() and not dist.is_initialized()
    try:
        if ours:
            _join(device)
        yield _world()
    except RuntimeError as error:
        if not re.search("Connection (closed|reset)|Broken pipe|NCCL.*remote", str(error)):
            raise
        raise ForedraftError("another rank has stopped; see its message, then run again") from None
    finally:
        if ours and dist.is_initialized():
            dist.destroy_process_group()


def joined(device: str) -> Group:
    """Like `everyone`, for the rest of the process's life."""
    if launched() and not dist.is_initialized():
        _join(device)
        atexit.register(dist.destroy_process_group)
    return _world()


def _world() -> Group:
    grouped = dist.is_available() and dist.is_initialized()
    return (
        Group(dist.get_rank(), dist.get_world_size(), dist.group.WORLD) if grouped else SINGLE_RANK
    )


def _join(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise ForedraftError(f"under torchrun each rank takes one GPU; drop --device {device}")
    gpus = device != "cpu" and torch.cuda.is_available()
    try:
        if gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise ForedraftError(
            f"cannot join the other ranks ({first_line(error):.120}); check torchrun's options"
        ) from None
