"""The slots and the memory budget of the target's and the drafter's KV caches."""

import heapq
import math
from collections.abc import Mapping

from foredraft.core.errors import ForedraftError
from foredraft.kernels.operands import BLOCK
from foredraft.methods.base import Drafter
from foredraft.targets.interface import Target

# States get half of a budget, or less if that would leave each with a shorter text than this.
_MIN_TOKENS_PER_STATE = 128


class KVCacheManager:
    """Hands out slots, and says whether requests fit. All cores on one target share it.

    A slot is the index of one request's block table, and is the same in every KV cache. The caches
    allocate blocks themselves as tokens are written. They grow without limit until `reserve`.

    In a hybrid model a slot also takes one recurrent state, and so does each checkpoint of it.
    """

    def __init__(self, target: Target, drafter: Drafter | None = None) -> None:
        self.num_blocks: int | None = None  # the size of each cache, or None for no limit
        self._target = target
        self._use_drafter(drafter)
        self._num_states: int | None = None  # the size of each state cache, or None for no limit
        self._num_positions = 0  # that the caches' tables were prepared for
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
    def state_bytes(self) -> int:
        """What a slot or a checkpoint takes, whatever its length. 0 unless a model is a hybrid."""
        return sum(states.state_bytes for states in self._state_caches)

    @property
    def used_bytes(self) -> int:
        in_blocks = sum(cache.used * cache.block_bytes for cache in self._caches)
        return in_blocks + self._num_used_states * self.state_bytes

    @property
    def reserved_bytes(self) -> int:
        """The size of the caches, once they have a budget."""
        in_blocks = (self.num_blocks or 0) * BLOCK * self.token_bytes
        return int(in_blocks) + (self._num_states or 0) * self.state_bytes

    def budget_for(self, num_requests: int, num_tokens: int) -> float:
        """A budget with room for this many requests of this length."""
        in_blocks = num_tokens * self.token_bytes
        if not self.state_bytes:
            return num_requests * in_blocks
        # Each also needs the part of the budget that goes with its state and with one checkpoint.
        return num_requests * 2 * max(in_blocks, self._budget_per_state)

    def reserve(self, num_blocks: int) -> None:
        """Give each cache exactly this many blocks from now on. They must be empty."""
        if not self._target.caches:
            raise ForedraftError("the opaque tier's cache has no budget; drop --cache-gb")
        self.num_blocks = num_blocks
        self._target.reserve(num_blocks)
        for cache in self._drafter_caches:
            cache.reserve(num_blocks)

    def reserve_states(self, max_bytes: float) -> int:
        """Set aside the recurrent states' share of a budget, and return the bytes of that share."""
        state_bytes = self.state_bytes
        if not state_bytes:
            return 0
        if max_bytes < state_bytes:
            raise ForedraftError(
                f"one request's recurrent state takes {state_bytes / 1e9:.3g} GB; raise --cache-gb"
            )
        self._num_states = max(1, int(max_bytes / self._budget_per_state))
        for states in self._state_caches:
            states.reserve(self._num_states)
        return self._num_states * state_bytes

    def reserve_positions(self, count: int) -> None:
        """Prepare each cache's tables for texts of this many tokens."""
        self._num_positions = count
        for cache in self._caches:
            cache.reserve_positions(count)

    def reserve_for(self, drafter: Drafter) -> None:
        """Size another drafter's empty caches like the others. If that fails, nothing changes."""
        for cache in drafter.caches:
            if self.num_blocks is not None:
                cache.reserve(self.num_blocks)
            if cache.states and self._num_states is not None:
                cache.states.reserve(self._num_states)
            cache.reserve_positions(self._num_positions)

    def replace_drafter(self, drafter: Drafter | None) -> None:
        """Manage this drafter's caches from now on. The old one is left as if newly loaded."""
        if self._drafter:
            for slot in range(self._num_slots):
                self._drafter.reset(slot)
        for cache in self._drafter_caches:
            cache.release()
        self._use_drafter(drafter)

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
        self.drop_checkpoints(slot)  # a core that does not draft has no proposer
        heapq.heappush(self._free_slots, slot)

    def _use_drafter(self, drafter: Drafter | None) -> None:
        self._drafter = drafter
        self._drafter_caches = drafter.caches if drafter else ()
        self._caches = [*self._target.caches, *self._drafter_caches]
        self._state_caches = [cache.states for cache in self._caches if cache.states]

    # Recurrent states

    @property
    def has_spare_state(self) -> bool:
        """Whether there is room for one more slot or checkpoint."""
        return self._num_states is None or self._num_used_states < self._num_states

    def shareable(self, slot: int, num_tokens: int) -> int:
        """The most of the slot's first `num_tokens` computed tokens that another can start with."""
        lengths = [
            length for length in (num_tokens, *self.checkpoints(slot)) if length <= num_tokens
        ]
        for length in sorted(lengths, reverse=True):
            if all(states.can_fork(slot, length) for states in self._state_caches):
                return length
        return 0

    def checkpoints(self, slot: int) -> set[int]:
        """The lengths at which the slot's state is kept, or will be."""
        return {length for states in self._state_caches for length in states.checkpoints(slot)}

    def request_checkpoint(self, slot: int, length: int) -> None:
        for states in self._state_caches:
            states.request_checkpoint(slot, length)

    def drop_checkpoints(self, slot: int, but: int | None = None) -> None:
        """Drop the slot's checkpoints, but for any at the length `but`."""
        for states in self._state_caches:
            states.drop_checkpoints(slot, but)

    @property
    def _budget_per_state(self) -> float:
        return self.state_bytes + max(self.state_bytes, _MIN_TOKENS_PER_STATE * self.token_bytes)

    @property
    def _num_used_states(self) -> int:
        checkpoints = (states.num_checkpoints for states in self._state_caches)
        return self.num_used_slots + max(checkpoints, default=0)
