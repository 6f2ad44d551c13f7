"""Which requests have slots: admission, shared prefixes, and giving way when the cache is full."""

from bisect import bisect_left
from collections import deque

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.engine.spec.proposer import Proposer
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Target

_WORTH_COPYING, _WORTH_WAITING = 4, 16  # shared tokens


class Scheduler:
    def __init__(
        self,
        target: Target,
        slots: KVCacheManager,
        size: int,
        proposer: Proposer | None,
        keeps: int | None,
    ) -> None:
        """`keeps` finished requests stay in the cache for their prefixes. None shares none."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0
        self._kept: list[Request] = []  # the least recently used first
        self._target, self._kv_manager, self._size, self._proposer = target, slots, size, proposer
        self._shares = (
            keeps is not None and bool(target.caches) and (not proposer or proposer.forks)
        )
        self._keeps = (keeps or 0) * self._shares
        self._scratch = proposer.scratch if proposer else 0

    def admit(self) -> None:
        """Afterwards the running requests have room for their texts and for one step's guesses."""
        while not self._kv_manager.fit(map(self._wants, self.running)):
            if not self._evict():
                self._preempt(self.running[-1])
        while self.waiting and len(self.running) < self._size and self._start(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def finish(self, request: Request) -> None:
        self.running.remove(request)
        self._kept.append(request)
        if self._proposer:
            self._proposer.finish(request.slot)
        if len(self._kept) > self._keeps:
            self._evict()

    def cancel(self, request: Request) -> None:
        if request in self.running:
            self.finish(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def close(self) -> None:
        self.waiting.clear()
        self._kept += self.running
        self.running.clear()
        while self._evict():
            pass

    def _start(self, request: Request) -> bool:
        while True:
            alike = {other: _common(other, request) for other in self._prefix_sources(request)}
            prefix_source = max(
                alike, key=lambda other: min(alike[other], other.length), default=None
            )
            shared = min(alike[prefix_source], prefix_source.length) if prefix_source else 0
            if any(alike.get(other, 0) >= shared + _WORTH_WAITING for other in self.running):
                return False  # another is computing those tokens now
            wanted = dict(map(self._wants, self.running))
            wanted[-1] = self._wants(request)[1] - shared // BLOCK * BLOCK
            if prefix_source:  # whose drafter may have yet to hear of them
                wanted.setdefault(prefix_source.slot, shared + 1)
            if self._kv_manager.fit(wanted.items()):
                break
            if not self._evict():
                if not self.running:
                    raise ForedraftError("a request does not fit the cache; raise --cache-gb")
                return False
        request.slot = self._kv_manager.take()
        if prefix_source and shared >= _WORTH_COPYING:
            self._fork(prefix_source, request, shared)
        return True

    def _prefix_sources(self, request: Request) -> list[Request]:
        if not self._shares or request.media:  # different images have the same tokens
            return []
        others = (other for other in (*self._kept, *self.running) if not other.media)
        return [other for other in others if request.features is None or other.features is not None]

    def _fork(self, prefix_source: Request, request: Request, length: int) -> None:
        self._target.fork(prefix_source.slot, request.slot, length)
        request.length = length
        request.cached = request.cached if request.guessed else length
        if request.features is not None and prefix_source.features:
            request.features[:] = [HiddenStates.join(prefix_source.features)[:length]]
        if self._proposer:
            self._proposer.fork(prefix_source, request)
        if prefix_source in self._kept:
            self._kept.append(self._kept.pop(self._kept.index(prefix_source)))

    def _wants(self, request: Request) -> tuple[int, int]:
        return request.slot, len(request.tokens) + self._scratch

    def _evict(self) -> bool:
        if self._kept:
            self._free(self._kept.pop(0))
            return True
        return False

    def _preempt(self, request: Request) -> None:
        """It goes on later from its text, which is cheaper than moving its cache out and in."""
        self.running.remove(request)
        self._free(request)
        request.length, request.features = 0, None if request.features is None else []
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _free(self, request: Request) -> None:
        if self._proposer:
            self._proposer.reset(request.slot)
        self._kv_manager.give_back(request.slot)


def _common(prefix_source: Request, request: Request) -> int:
    """Positions that are the same in both, with their next tokens, which a drafter reads.

    One is always left to prefill, which is what prepares the drafter for a request.
    """
    most = min(len(prefix_source.tokens), len(request.tokens) - bool(request.guessed))
    sizes = range(1, most + 1)
    return max(
        0,
        bisect_left(sizes, True, key=lambda n: prefix_source.tokens[:n] != request.tokens[:n]) - 1,
    )
