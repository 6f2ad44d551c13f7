"""The default tree for fixed steps: of a few sizes, the one that has given most tokens a second."""

from collections import Counter

from foredraft.engine.spec.fixed_trees import TreeSize

PLAIN = TreeSize(0, 0, 0)
SIZES = (
    PLAIN,
    TreeSize(1, 1, 1),
    TreeSize(3, 1, 3),
    TreeSize(4, 3, 7),
    TreeSize(5, 4, 15),
    TreeSize(7, 6, 31),
)
_TRIALS = 8  # steps, before a size is judged
_RETRY_EVERY = 64
_SMOOTHING = 0.03
_FREE_ROWS = 64  # about what a GPU verifies for the price of one


class GraphSizePolicy:
    def __init__(self) -> None:
        self._tokens: dict[TreeSize, float] = {}  # for a request and a step, at any batch size
        self._seconds: dict[tuple[int, TreeSize], float] = {}
        self._steps: Counter[tuple[int, TreeSize]] = Counter()
        self._turns: Counter[int] = Counter()

    def choose(self, batch: int) -> TreeSize:
        """It climbs from a likely size to better neighbours, and tries those again now and then."""
        known = [size for size in SIZES if self._steps[batch, size] >= _TRIALS]
        if not known:
            return [size for size in SIZES[:-1] if batch * size.nodes <= _FREE_ROWS][-1]
        best = max(known, key=lambda size: self._tokens[size] / self._seconds[batch, size])
        at = SIZES.index(best)
        near = [*SIZES[max(0, at - 1) : at], *SIZES[at + 1 : at + 2]]
        for size in (size for size in near if size not in known):
            return size
        self._turns[batch] += 1
        retry, within = divmod(self._turns[batch], _RETRY_EVERY)
        return best if within else near[retry % len(near)]

    def learn(self, batch: int, size: TreeSize, tokens: float, seconds: float) -> None:
        self._steps[batch, size] += 1
        weight = max(_SMOOTHING, 1 / sum(n for key, n in self._steps.items() if key[1] == size))
        self._tokens[size] = (1 - weight) * self._tokens.get(size, 0) + weight * tokens
        # A capture or a stall must not count against a size.
        usual = self._seconds.get((batch, size), seconds)
        self._seconds[batch, size] = min(seconds, 1.02 * usual)
