"""Places in the caches, shared by every loop that runs on one target, and their budget."""

import heapq
from collections.abc import Mapping

from foredraft.core.errors import ForedraftError
from foredraft.kernels.operands import BLOCK
from foredraft.methods.base import Drafter
from foredraft.targets.interface import Target


class KVCacheManager:
    def __init__(self, target: Target, drafter: Drafter | None = None) -> None:
        self._target, self._drafts = target, drafter.caches if drafter else ()
        self._caches = [*target.caches, *self._drafts]
        self._free: list[int] = []
        self._count = 0
        self.num_blocks: int | None = None  # in each cache, if they are bounded

    @property
    def num_used_slots(self) -> int:
        return self._count - len(self._free)

    @property
    def token_bytes(self) -> float:
        return sum(cache.block_bytes for cache in self._caches) / BLOCK

    @property
    def used_bytes(self) -> int:
        return sum(cache.used * cache.block_bytes for cache in self._caches)

    def bound(self, blocks: int) -> None:
        if not self._target.caches:
            raise ForedraftError("the opaque tier's cache has no budget; drop --cache-gb")
        self.num_blocks = blocks
        self._target.reserve(self.num_blocks)
        for cache in self._drafts:
            cache.reserve(self.num_blocks)

    def can_fit(self, wanted: Mapping[int, int]) -> bool:
        """Whether each (slot, entries) can be had at once."""
        if self.num_blocks is None:
            return True
        sizes = [(slot, -(-entries // BLOCK)) for slot, entries in wanted.items()]
        return all(
            cache.used + sum(max(0, size - cache.held(slot)) for slot, size in sizes)
            <= self.num_blocks
            for cache in self._caches
        )

    def allocate_slot(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._count += 1
        return self._count - 1

    def free_slot(self, slot: int) -> None:
        self._target.reset(slot)
        heapq.heappush(self._free, slot)
