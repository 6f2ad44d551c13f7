"""A target that is split over a team, driven by one member.

The leader alone drafts, schedules and samples, so the members agree by construction. The others
repeat its calls on their own parts.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from foredraft.core.layout import Layout
from foredraft.core.span import HiddenStates
from foredraft.distributed.group import Group
from foredraft.targets.interface import Media, Target


class TensorParallelDriver:
    def __init__(self, target: Target, group: Group) -> None:
        self._target, self._group = target, group
        self._calls: list[tuple[str, tuple[Any, ...]]] = []  # they travel with the next pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        self._calls.append(("forward", (tokens, layout, aux_layers)))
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
        """With `last`, the others stop following."""
        calls, self._calls = self._calls, []
        self._group.broadcast((calls, last))

    def _call(self, name: str, *arguments: Any) -> None:
        self._calls.append((name, arguments))
        getattr(self._target, name)(*arguments)


@torch.inference_mode()
def follow(target: Target, group: Group) -> None:
    last = False
    while not last:
        calls, last = group.broadcast((list[Any](), False))
        for name, arguments in calls:
            getattr(target, name)(*arguments)
