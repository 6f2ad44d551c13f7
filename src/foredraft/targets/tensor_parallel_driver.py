"""Decoding with a tensor-parallel target, driven by the first rank of its group.

That rank alone drafts, schedules and samples, so the ranks cannot disagree. The others repeat its
calls to the target on their own shards.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from foredraft.core.layout import Layout
from foredraft.core.span import HiddenStates
from foredraft.distributed.group import Group
from foredraft.targets.interface import Media, Target

_Call = tuple[str, tuple[Any, ...]]  # a method of `Target`, and its arguments


class TensorParallelDriver:
    """The `Target` of the group's first rank. It makes each call here and on the other ranks.

    Calls that only change the KV cache are queued, and are sent along with the next forward pass.
    """

    def __init__(self, target: Target, group: Group) -> None:
        self._target = target
        self._group = group
        self._queued: list[_Call] = []

    def __getattr__(self, name: str) -> Any:
        """The rest of `Target` needs no other rank."""
        return getattr(self._target, name)

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        self._queued.append(("forward", (tokens, layout, aux_layers)))
        self.flush()
        return self._target.forward(tokens, layout, aux_layers, media)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        self._call("commit", list(paths))

    def reset(self, slot: int) -> None:
        self._call("reset", slot)

    def fork(self, source: int, slot: int, length: int) -> None:
        self._call("fork", source, slot, length)

    def reserve(self, blocks: int) -> None:
        self._call("reserve", blocks)

    def flush(self, last: bool = False) -> None:
        """Send the queued calls to the other ranks. With `last`, they then return from `follow`."""
        calls = self._queued
        self._queued = []
        self._group.broadcast((calls, last))

    def _call(self, name: str, *arguments: Any) -> None:
        self._queued.append((name, arguments))
        getattr(self._target, name)(*arguments)


@torch.inference_mode()
def follow(target: Target, group: Group) -> None:
    """On each other rank: repeat the driver's calls on this rank's shard, until its last flush."""
    calls: list[_Call] = []
    last = False
    while not last:
        calls, last = group.broadcast((calls, last))
        for name, arguments in calls:
            getattr(target, name)(*arguments)
