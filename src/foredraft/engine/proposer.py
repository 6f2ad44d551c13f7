"""The drafting side of the loop: keeps the drafter and the lookup informed, and asks for trees."""

from collections.abc import Sequence
from typing import Any, Protocol

from foredraft.core.guess import Guess
from foredraft.core.span import Features, Span
from foredraft.core.tree import Tree
from foredraft.engine.candidates import Candidates
from foredraft.engine.odds import Odds
from foredraft.engine.request import Request
from foredraft.methods.interface import Drafter, Lookup
from foredraft.targets.interface import Target

_BACKLOG = 256  # passes that a request may go without the drafter hearing of them
_ROWS = 512  # of one request, in one pass of the drafter


class Policy(Protocol):
    def choose(self, pool: Candidates) -> list[Guess]:
        """Grow the pool, and return the guesses to verify, each after its parent."""


class Proposer:
    """The drafter hears of committed positions only when it is next used, so idling is cheap."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        lookup: Lookup | None,
        policy: Policy,
        learning: Odds | None = None,
    ) -> None:
        self.taps = drafter.taps if drafter else ()
        self._target, self._drafter, self._lookup = target, drafter, lookup
        self._policy, self._learning, self._odds = policy, learning, learning or Odds()
        self._token_ids: list[int] = drafter.vocabulary.tolist() if drafter else []
        self._unheard: dict[int, list[Features]] = {}
        self._matches: dict[int, Any] = {}
        self._roots: dict[int, Guess] = {}

    def propose(self, requests: Sequence[Request]) -> list[Tree]:
        if self.taps:  # it is these that would fill memory
            self.catch_up([r for r in requests if len(self._unheard.get(r.slot, ())) >= _BACKLOG])
        pool = Candidates(
            requests,
            self._target.kernels,
            self._drafter,
            self._token_ids,
            self._lookup,
            self._odds,
            self.catch_up,
            chains=not self._target.branches,
        )
        for root in pool.roots:
            root.match, root.matched = self._matches.get(root.slot), True
            self._roots[root.slot] = root
        return pool.trees(self._policy.choose(pool))

    def observe(self, request: Request, features: Features) -> None:
        """Hear of the positions from `request.length` on, whose next tokens are now known."""
        slot, start = request.slot, request.length
        end = start + 1 + len(features)
        if self._drafter:
            self._unheard.setdefault(slot, []).append(features)
        if self._lookup:
            unread = request.tokens[start + 1 if start else 0 : end]
            self._matches[slot] = self._lookup.extend(slot, unread)
        if (root := self._roots.pop(slot, None)) and self._learning:
            self._learning.learn(root, request.tokens[start + 1 : end])

    def catch_up(self, requests: Sequence[Request]) -> None:
        spans = {}
        for request in requests:
            if unheard := self._unheard.pop(request.slot, None):
                features = Features.join(unheard)
                start = request.length - len(features)
                while len(features) > _ROWS and self._drafter:  # after a long rest
                    part = Span.cut(request.tokens, start, features[:_ROWS])
                    self._drafter.observe({request.slot: part})
                    start, features = start + _ROWS, features[_ROWS:]
                spans[request.slot] = Span.cut(request.tokens, start, features)
        if spans and self._drafter:
            self._drafter.observe(spans)

    def reset(self, slot: int) -> None:
        for held in (self._unheard, self._matches, self._roots):
            held.pop(slot, None)
        for source in (self._drafter, self._lookup):
            if source:
                source.reset(slot)
