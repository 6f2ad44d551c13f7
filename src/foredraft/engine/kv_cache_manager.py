"""The slots and the memory budget of the target's and the drafter's KV caches."""

import heapq
import math
from collections.abc import Mapping

from foredraft.core.errors import ForedraftError
from foredraft.kernels.operands import BLOCK
from foredraft.methods.base import Drafter
from foredraft.targets.interface import Target


class KVCacheManager:
    """Hands out slots, and says whether requests fit. All cores on one target share it.

    A slot is the index of one request's block table, and is the same in every KV cache. The caches
    allocate blocks themselves as tokens are written. They grow without limit until `reserve`.
    """

    def __init__(self, target: Target, drafter: Drafter | None = None) -> None:
        self.num_blocks: int | None = None  # the size of each cache, or None for no limit
        self._target = target
        self._drafter_caches = drafter.caches if drafter else ()
        self._caches = [*target.caches, *self._drafter_caches]
        self._num_slots = 0
        self._free_slots: list[int] = []  # a heap, so that the lowest is used first

    @property
    def num_used_slots(self) -> int:
        return self._num_slots - len(self._free_slots)

    @property
    def token_bytes(self) -> float:
        """What one token takes in all the caches together."""
        return sum(cache.block_bytes for cache in self._caches) / BLOCK

    @property
    def used_bytes(self) -> int:
        return sum(cache.used * cache.block_bytes for cache in self._caches)

    def reserve(self, num_blocks: int) -> None:
        """Give each cache exactly this many blocks from now on. They must be empty."""
        if not self._target.caches:
            raise ForedraftError("the opaque tier's cache has no budget; drop --cache-gb")
        self.num_blocks = num_blocks
        self._target.reserve(num_blocks)
        for cache in self._drafter_caches:
            cache.reserve(num_blocks)

    def reserve_positions(self, count: int) -> None:
        """Prepare each cache's tables for texts of this many tokens."""
        for cache in self._caches:
            cache.reserve_positions(count)

    def can_fit(self, tokens_by_slot: Mapping[int, int]) -> bool:
        """Whether these slots can all grow to hold that many tokens, beside the other slots."""
        if self.num_blocks is None:
            return True
        for cache in self._caches:
            needed = cache.used
            for slot, num_tokens in tokens_by_slot.items():
                needed += max(0, math.ceil(num_tokens / BLOCK) - cache.held(slot))
            if needed > self.num_blocks:
                return False
        return True

    def allocate_slot(self) -> int:
        """An empty slot."""
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        self._num_slots += 1
        return self._num_slots - 1

    def free_slot(self, slot: int) -> None:
        """Free the slot and its blocks in the target. `Proposer.reset` frees the drafter's."""
        self._target.reset(slot)
        heapq.heappush(self._free_slots, slot)
