"""The default tree policy under CUDA graphs, where a tree's size is fixed before the step runs."""

from collections import Counter

from foredraft.engine.spec.fixed_trees import TreeSize

PLAIN = TreeSize(depth=0, width=0, nodes=0)
SIZES = (
    PLAIN,
    TreeSize(depth=1, width=1, nodes=1),
    TreeSize(depth=3, width=1, nodes=3),
    TreeSize(depth=4, width=3, nodes=7),
    TreeSize(depth=5, width=4, nodes=15),
    TreeSize(depth=7, width=6, nodes=31),
)
_TRIAL_STEPS = 8  # that a size runs at a batch size before it is judged
_RETRY_EVERY_STEPS = 64
_SMOOTHING = 0.03  # the weight of the newest value in a moving average
_FREE_TOKENS = 64  # about as many as a GPU verifies in the time of one
# The most that a size's time may grow in one step, so that a capture or a stall is not held
# against it.
_MAX_SLOWDOWN = 1.02


def first_sizes(batch_size: int) -> list[TreeSize]:
    """The size that the policy starts from, and then its neighbours."""
    free = [size for size in SIZES[:-1] if batch_size * size.nodes <= _FREE_TOKENS]
    return [free[-1], *_neighbours(free[-1])]


def _neighbours(size: TreeSize) -> list[TreeSize]:
    index = SIZES.index(size)
    return [SIZES[other] for other in (index - 1, index + 1) if 0 <= other < len(SIZES)]


class GraphSizePolicy:
    """For each batch size, finds the one of `SIZES` that gives the most tokens per second.

    It hill-climbs: it starts from a likely size, tries the best one's neighbours in `SIZES`, and
    tries them again now and then.
    """

    def __init__(self) -> None:
        self._tokens: dict[TreeSize, float] = {}  # per request and step, at any batch size
        self._seconds: dict[tuple[int, TreeSize], float] = {}  # of a step, by batch and tree size
        self._num_steps: Counter[tuple[int, TreeSize]] = Counter()
        self._num_settled_steps: Counter[int] = Counter()  # that had no neighbour left to judge

    def choose(self, batch_size: int) -> TreeSize:
        judged = [size for size in SIZES if self._num_steps[batch_size, size] >= _TRIAL_STEPS]
        if not judged:
            return first_sizes(batch_size)[0]
        best = max(judged, key=lambda size: self._tokens[size] / self._seconds[batch_size, size])
        neighbours = _neighbours(best)
        unjudged = [size for size in neighbours if size not in judged]
        if unjudged:
            return unjudged[0]
        self._num_settled_steps[batch_size] += 1
        retries, steps_since = divmod(self._num_settled_steps[batch_size], _RETRY_EVERY_STEPS)
        if steps_since == 0:
            return neighbours[retries % len(neighbours)]
        return best

    def learn(self, batch_size: int, size: TreeSize, tokens: float, seconds: float) -> None:
        """Record a step that took `seconds`, and gave each request `tokens` on average."""
        self._num_steps[batch_size, size] += 1
        steps_of_size = sum(count for (_, other), count in self._num_steps.items() if other == size)
        weight = max(_SMOOTHING, 1 / steps_of_size)
        self._tokens[size] = (1 - weight) * self._tokens.get(size, 0) + weight * tokens
        usual_seconds = self._seconds.get((batch_size, size), seconds)
        self._seconds[batch_size, size] = min(seconds, _MAX_SLOWDOWN * usual_seconds)
