"""The time that a run has used over all its starts, and when to save."""

import time

_MAX_LOST_SHARE = 1 / 10  # of the time so far, if the process is killed
_MAX_SAVING_SHARE = 1 / 20
_MIN_INTERVAL = 1.0  # seconds


class Clock:
    """A run's time in seconds. A resumed run sets `earlier` to what its earlier starts used."""

    def __init__(self) -> None:
        self.earlier = 0.0
        self._start = time.monotonic()

    def now(self) -> float:
        return self.earlier + time.monotonic() - self._start


class SaveSchedule:
    """Says when to save, so that a kill loses little work and saving takes little time.

    Save inside `with schedule:`, which measures how long that takes.
    """

    def __init__(self, longest: float) -> None:
        """`longest` bounds the seconds between saves, unless saving is too slow for that."""
        self._longest = longest
        self._start = time.perf_counter()
        self._last_save = self._start
        self._save_seconds = 0.0

    @property
    def due(self) -> bool:
        now = time.perf_counter()
        interval = max(_MIN_INTERVAL, _MAX_LOST_SHARE * (now - self._start))
        interval = min(interval, self._longest)
        interval = max(interval, self._save_seconds / _MAX_SAVING_SHARE)
        return now - self._last_save > interval

    def __enter__(self) -> None:
        self._last_save = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        now = time.perf_counter()
        self._save_seconds = now - self._last_save
        self._last_save = now
