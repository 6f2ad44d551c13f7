"""Whether live acceptance has fallen since the drafter was swapped."""

from collections import defaultdict, deque

from foredraft.train import statistics

_COMPARED_REQUESTS = 64  # on each side, at most
_MIN_REQUESTS = 16
_PROBATION_REQUESTS = 128

_Counts = tuple[int, int]  # a request's tokens after its first, and its target passes


class Probation:
    """Compares the first requests after a swap with the last ones before it.

    The engine drafts less under load, so only requests that met a like load are compared. They are
    other requests, so a fall counts only if the two 95% intervals lie apart.
    """

    def __init__(self) -> None:
        self._recent = _by_load()
        self._before = _by_load()
        self._requests_left = 0

    @property
    def is_on(self) -> bool:
        return self._requests_left > 0

    def begin(self) -> None:
        """A new drafter has gone live."""
        self._before = self._recent
        self._recent = _by_load()
        self._requests_left = _PROBATION_REQUESTS

    def revert(self) -> None:
        """The one before it is live again."""
        self._recent = self._before
        self._requests_left = 0

    def add(self, tokens: int, passes: int, load: int) -> tuple[float, float] | None:
        """Count a request that ran among `load`. On a fall, return the lengths before and after."""
        band = load.bit_length()
        after = self._recent[band]
        after.append((tokens, passes))
        if not self.is_on:
            return None
        self._requests_left -= 1
        before = self._before[band]
        if min(len(before), len(after)) < _MIN_REQUESTS:
            return None
        old, new = statistics.interval(before), statistics.interval(after)
        assert old and new
        if new[1] >= old[0]:
            return None
        return statistics.acceptance_length(before), statistics.acceptance_length(after)


def _by_load() -> defaultdict[int, deque[_Counts]]:
    return defaultdict(lambda: deque(maxlen=_COMPARED_REQUESTS))
