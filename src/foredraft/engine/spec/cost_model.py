"""What a target pass costs on this machine, by its number of rows."""

import time
from bisect import bisect_left
from collections.abc import Collection, Mapping

import torch

from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.tree import Tree
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Target

_ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 18, 24, 36, 48, 64, 96, 128, 192, 256, 384, 512)
_CHAINS = (1, 2, 3, 4, 6, 8, 12)
_SECONDS = 1.0  # no new round of timing starts after this long
_LONG, _PROBED_ROWS = 768, 5  # on a shorter text, attention's share is lost in the noise


class PassCosts:
    """Linear between the measured row counts, and past the last."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        self._rows = sorted(seconds)
        # More rows are never cheaper, and noise only ever adds time.
        self._seconds = [min(seconds[n] for n in self._rows if n >= rows) for rows in self._rows]

    def __call__(self, rows: int) -> float:
        above = max(1, bisect_left(self._rows, rows))
        if above == len(self._rows):
            return self._seconds[-1] * rows / self._rows[-1]
        (n0, n1), (t0, t1) = self._rows[above - 1 : above + 1], self._seconds[above - 1 : above + 1]
        return t0 + (t1 - t0) * (rows - n0) / (n1 - n0)


class AttentionCosts:
    """What attention adds to a pass. It is timed on the first long text that comes."""

    def __init__(self, target: Target, costs: PassCosts) -> None:
        self._target, self._costs, self._timed_at = target, costs, 0
        self._first = self._next = 0.0  # seconds a position, for a request's first row and a guess

    def of(self, requests: Collection[Request]) -> tuple[float, float]:
        """Seconds more for the batch's plain step, and for each guess."""
        longest = max(requests, key=lambda request: request.length)
        # A target that only runs chains would have to undo the pass.
        free = self._target.branches and longest.room >= _PROBED_ROWS
        if free and longest.length > max(_LONG, 2 * self._timed_at):
            self._time(longest.slot, longest.length)
        positions = sum(request.length for request in requests)
        return self._first * positions, self._next * positions / len(requests)

    def _time(self, slot: int, length: int) -> None:
        def added(rows: int) -> float:
            layout = causal_layout(slot, length, rows)  # these entries are scratch
            seconds = min(_seconds_of(self._target, layout) for _ in range(2))
            return max(0.0, seconds - self._costs(rows)) / length

        self._first, self._timed_at = added(1), length
        self._next = max(0.0, added(_PROBED_ROWS) - self._first) / (_PROBED_ROWS - 1)


def _seconds_of(target: Target, layout: Layout) -> float:
    start, tokens = time.perf_counter(), [0] * len(layout)
    target.kernels.argmax(target.logits(target.forward(tokens, layout, ()).final))
    return time.perf_counter() - start


@torch.inference_mode()
def measure_costs(target: Target, slots: KVCacheManager) -> PassCosts:
    """Time passes of more and more rows, until arithmetic dominates and cost is proportional."""
    slot = slots.take()

    def one_pass(rows: int) -> float:
        if target.branches:
            return _seconds_of(
                target, [TokenPosition(slot, 1, (1 + node,)) for node in range(rows)]
            )
        return _seconds_of(target, Tree([0] * rows, [*range(-1, rows - 1)]).layout(slot, 1))

    try:
        target.forward([0], causal_layout(slot, 0, 1), ())
        one_pass(1)  # pays for set-up
        deadline = time.perf_counter() + _SECONDS
        seconds: dict[int, float] = {}
        for rows in _ROWS if target.branches else _CHAINS:
            room = min(target.spec.context, BLOCK * (slots.blocks or target.spec.context))
            if rows >= room and len(seconds) > 1:
                break
            seconds[rows] = one_pass(rows)
            if rows >= 12 and seconds[rows] > 2.5 * min(seconds.values()):
                break
        for _ in range(6):
            if time.perf_counter() < deadline:
                seconds = {rows: min(best, one_pass(rows)) for rows, best in seconds.items()}
        return PassCosts(seconds)
    finally:
        slots.give_back(slot)
