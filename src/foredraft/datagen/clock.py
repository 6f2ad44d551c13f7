"""The time that a run has used over all its starts, and when to save."""

import time


class Clock:
    def __init__(self) -> None:
        self.earlier, self._start = 0.0, time.monotonic()

    def now(self) -> float:
        return self.earlier + time.monotonic() - self._start


class SaveSchedule:
    """A kill should cost a tenth of the time so far at most, and saving a twentieth.

    Save inside `with saving:`.
    """

    def __init__(self, longest: float) -> None:
        self._longest, self._cost = longest, 0.0
        self._start = self._last = time.perf_counter()

    @property
    def due(self) -> bool:
        now = time.perf_counter()
        wait = min(self._longest, max(1.0, (now - self._start) / 10))
        return now - self._last > max(wait, 20 * self._cost)

    def __enter__(self) -> None:
        self._last = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._cost = time.perf_counter() - self._last
        self._last += self._cost
