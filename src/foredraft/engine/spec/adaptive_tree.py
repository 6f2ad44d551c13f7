"""The default tree: whatever promises the most tokens per second, decided anew at every step.

Time has a price in tokens, which is the rate that decoding has been reaching. A row is verified,
and the drafter run once more, only if the tokens expected from it exceed that price.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, takewhile
from time import perf_counter

from foredraft.core.draft_node import DraftNode
from foredraft.engine.request import Request
from foredraft.engine.spec.candidates import Candidate, CandidatePool
from foredraft.engine.spec.cost_model import AttentionCosts
from foredraft.engine.spec.proposer import TreePolicy

_DEPTH = 16
_NODES = 64  # for each request
_RETRY_EVERY = 16  # steps, after which a drafter that stopped paying is tried again
_RETRY_SHARE = 0.015  # of the time, at most: catching up may cost many steps
_HOPELESS = 0.9  # a chance that so few guesses have that looking for them costs more
_SMOOTHING = 0.03


@dataclass(frozen=True)
class StepCostModel:
    """What time is worth in one step."""

    batch: int
    costs: Callable[[int], float]  # seconds for the step's pass, by its trees' rows
    price: float  # in tokens a second

    @cached_property
    def floor(self) -> float:
        """The least chance that can pay for a row."""
        plain = self.costs(self.batch)
        cheapest = min((self.costs(self.batch + n) - plain) / n for n in (1, 2, 3, 4, 5, 6, 12))
        return max(0.01, self.price * cheapest)

    def best_cut(self, reaches: Iterable[float]) -> tuple[float, int]:
        """The best profit from verifying the first few of these guesses, and how many that is."""
        best, tokens = (-self.price * self.costs(self.batch), 0), 0.0
        for count, reach in enumerate(reaches, start=1):
            tokens += reach
            best = max(best, (tokens - self.price * self.costs(self.batch + count), count))
        return best


class AdaptiveTreePolicy(TreePolicy):
    def __init__(
        self, costs: Callable[[int], float], context: AttentionCosts, chains: bool
    ) -> None:
        self._context = context
        self._measured = cache(costs)  # seconds for a target pass, by rows
        # Where rows are nearly free, as on a GPU, trees grow wide.
        self._width = 1 if chains else 8 if costs(24) < 1.5 * costs(1) else 3
        # Running means:
        self._tokens, self._time = 1.0, 1.0  # per request and step; time is in plain steps
        # A drafter pass against a target pass of as many rows, for roots and for deeper guesses.
        self._draft_costs, self._passes = {True: 0.1, False: 0.1}, {True: 0, False: 0}
        self._child_chances = [0.6 * 0.3**rank for rank in range(self._width)]
        self._idle_steps, self._credit = 0, 0.0  # seconds that retries may yet take
        self._unpaid_steps = 0  # since the drafter last paid

    def skips_drafting(self, requests: Collection[Request], other_rows: int) -> bool:
        if self._cost_model(requests, other_rows).floor < _HOPELESS:
            return False
        self.drafter_idle = True
        self._tokens += _SMOOTHING * (1 - self._tokens)
        self._time += _SMOOTHING * (1 - self._time)
        return True

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        batch, measured = len(pool.roots), self._measured
        cost_model = self._cost_model(pool.requests.values(), pool.other_rows)
        plain, floor = cost_model.costs(batch), cost_model.floor

        def best() -> list[Candidate]:
            ranked, taken = pool.best_first(pool.roots, _DEPTH), Counter[int]()
            kept = []
            for candidate in islice(takewhile(lambda c: c.reach > floor, ranked), _NODES * batch):
                taken[candidate.guess.slot] += 1
                kept += [candidate] * (taken[candidate.guess.slot] <= _NODES)
            return kept

        drafting, candidates = 0.0, best()
        frontier = [(1.0, root) for root in pool.roots if pool.can_expand(root, None)]
        self._idle_steps, self._unpaid_steps = self._idle_steps + 1, self._unpaid_steps + 1
        self._credit = min(self._credit + _RETRY_SHARE * plain, plain)
        while frontier:
            roots = frontier[0][1].depth == 0
            cost = self._draft_costs[roots] * measured(len(frontier))
            assert pool.drafter
            levels = (pool.drafter.max_depth or 1) if roots and pool.drafter.parallel else 1
            pays = self._gain(candidates, frontier, levels, cost_model) >= cost_model.price * cost
            if not pays and (self._idle_steps < _RETRY_EVERY or self._credit < 0):
                break
            self._unpaid_steps *= not pays
            seconds = self._expand(pool, [guess for _, guess in frontier], roots)
            self._credit -= 0 if pays else seconds
            drafting, candidates, self._idle_steps = drafting + cost, best(), 0
            frontier = [
                (reach, guess)
                for reach, guess, parent in candidates
                if reach * self._child_chances[0] > floor
                and guess.depth < _DEPTH
                and pool.can_expand(guess, parent)
            ][: self._width * batch]

        self.drafter_idle = self._unpaid_steps > 2
        reaches = [candidate.reach for candidate in candidates]
        _, count = cost_model.best_cut(reaches)
        self._tokens += _SMOOTHING * (1 + sum(reaches[:count]) / batch - self._tokens)
        self._time += _SMOOTHING * (
            (cost_model.costs(batch + count) + drafting) / plain - self._time
        )
        return [candidate.guess for candidate in candidates[:count]]

    def _cost_model(self, requests: Collection[Request], beside: int) -> StepCostModel:
        batch, (attention, each) = len(requests), self._context.of(requests)
        # Beside a prompt's rows, a guess costs what one more of those does.
        spent = self._measured(batch + beside) - self._measured(batch)
        base = attention - each * batch - spent

        def costs(rows: int) -> float:
            return self._measured(rows + beside) + base + each * rows

        return StepCostModel(batch, costs, batch * self._tokens / (self._time * costs(batch)))

    def _gain(
        self,
        candidates: list[Candidate],
        frontier: list[tuple[float, DraftNode]],
        levels: int,
        cost_model: StepCostModel,
    ) -> float:
        """The profit added if expanding the frontier gave each guess `levels` of typical heirs."""
        known = [candidate.reach for candidate in candidates]
        hoped = []
        for reach, guess in frontier:
            unclaimed = reach * (1 - sum(child.prob for child in guess.children.values()))
            hoped += [unclaimed * prob for prob in self._child_chances]
            hoped += [unclaimed * self._child_chances[0] ** n for n in range(2, levels + 1)]
        merged = sorted(
            known + [reach for reach in hoped if reach > cost_model.floor], reverse=True
        )
        return cost_model.best_cut(merged)[0] - cost_model.best_cut(known)[0]

    def _expand(self, pool: CandidatePool, guesses: list[DraftNode], roots: bool) -> float:
        start = perf_counter()
        pool.expand(guesses, self._width)
        seconds, usual = perf_counter() - start, self._draft_costs[roots]
        # The first passes count for more, since the starting values are only guesses.
        self._passes[roots] += 1
        weight = max(_SMOOTHING, 1 / (2 + self._passes[roots] / 2))
        # Capped, so that one stall or one long catch-up cannot switch drafting off.
        cost = min(seconds / self._measured(len(guesses)), 3 * usual)
        self._draft_costs[roots] += weight * (cost - usual)
        weight = max(_SMOOTHING, 1 / (8 + sum(self._passes.values())))
        for guess in guesses:
            for rank, token in enumerate(guess.ranked or ()):
                change = guess.children[token].prob - self._child_chances[rank]
                self._child_chances[rank] += weight * change
        return seconds
