"""The default tree: whatever promises the most tokens per second, decided anew at every step.

Time has a price in tokens, which is the rate that decoding has been reaching. A row is verified,
and the drafter run once more, only if the tokens expected from it exceed that price.
"""

from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from time import perf_counter

from foredraft.core.guess import Guess
from foredraft.engine.candidates import Candidate, Candidates

_DEPTH = 16
_NODES = 64  # for each request
_RETRY_EVERY = 16  # steps, after which a drafter that stopped paying is tried again
_SMOOTHING = 0.03


class Planner:
    def __init__(self, costs: Callable[[int], float], chains: bool = False) -> None:
        self._costs = costs  # seconds for a target pass, by rows
        # Where rows are nearly free, as on a GPU, trees grow wide.
        self._width = 1 if chains else 8 if costs(24) < 1.5 * costs(1) else 3
        # Running means:
        self._tokens, self._time = 1.0, 1.0  # per request and step; time is in plain steps
        self._draft_cost = 0.1  # a drafter pass, against a target pass of as many rows
        self._child_chances = [0.6 * 0.3**rank for rank in range(self._width)]
        self._idle_steps = 0

    def choose(self, pool: Candidates) -> list[Guess]:
        batch = len(pool.roots)
        plain = self._costs(batch)
        price = batch * self._tokens / (self._time * plain)  # tokens per second
        # A guess below this cannot pay for even the cheapest further row.
        spans = range(1, 7)
        floor = price * min((self._costs(batch + n) - plain) / n for n in spans)
        floor = max(0.01, min(floor, price * (self._costs(batch + 12) - plain) / 12))

        def best() -> list[Candidate]:
            ranked = islice(pool.best_first(pool.roots, _DEPTH), _NODES * batch)
            return list(takewhile(lambda candidate: candidate.reach > floor, ranked))

        drafting, candidates = 0.0, best()
        frontier = [(1.0, root) for root in pool.roots if pool.can_expand(root, None)]
        self._idle_steps += 1
        while frontier:
            cost = self._draft_cost * self._costs(len(frontier))
            gain = self._gain(candidates, frontier, batch, price, floor)
            if gain < price * cost and self._idle_steps < _RETRY_EVERY:
                break
            self._expand(pool, [guess for _, guess in frontier])
            drafting, candidates, self._idle_steps = drafting + cost, best(), 0
            frontier = [
                (reach, guess)
                for reach, guess, parent in candidates
                if reach * self._child_chances[0] > floor
                and guess.depth < _DEPTH
                and pool.can_expand(guess, parent)
            ][: self._width * batch]

        reaches = [candidate.reach for candidate in candidates]
        _, count = self._best_cut(reaches, batch, price)
        self._tokens += _SMOOTHING * (1 + sum(reaches[:count]) / batch - self._tokens)
        self._time += _SMOOTHING * ((self._costs(batch + count) + drafting) / plain - self._time)
        return [candidate.guess for candidate in candidates[:count]]

    def _best_cut(self, reaches: Iterable[float], batch: int, price: float) -> tuple[float, int]:
        """The best profit from verifying the first few of these guesses, and how many that is."""
        best, tokens = (-price * self._costs(batch), 0), 0.0
        for count, reach in enumerate(reaches, start=1):
            tokens += reach
            best = max(best, (tokens - price * self._costs(batch + count), count))
        return best

    def _gain(
        self,
        candidates: list[Candidate],
        frontier: list[tuple[float, Guess]],
        batch: int,
        price: float,
        floor: float,
    ) -> float:
        """The profit added if expanding the frontier gave each guess typical children."""
        known = [candidate.reach for candidate in candidates]
        hoped = []
        for reach, guess in frontier:
            unclaimed = reach * (1 - sum(child.chance for child in guess.children.values()))
            hoped += [unclaimed * chance for chance in self._child_chances]
        merged = sorted(known + [reach for reach in hoped if reach > floor], reverse=True)
        return self._best_cut(merged, batch, price)[0] - self._best_cut(known, batch, price)[0]

    def _expand(self, pool: Candidates, guesses: list[Guess]) -> None:
        start = perf_counter()
        pool.expand(guesses, self._width)
        # Capped, so that one stall or one long catch-up cannot switch drafting off.
        cost = min((perf_counter() - start) / self._costs(len(guesses)), 2 * self._draft_cost)
        self._draft_cost += _SMOOTHING * (cost - self._draft_cost)
        for guess in guesses:
            for rank, token in enumerate(guess.ranked or ()):
                change = guess.children[token].chance - self._child_chances[rank]
                self._child_chances[rank] += _SMOOTHING * change
