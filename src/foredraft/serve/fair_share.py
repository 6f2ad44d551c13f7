"""Sharing the batch's slots among HTTP requests, each of which may ask for many choices."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator

from foredraft.engine.request import Request


class FairQueue:
    """Holds engine requests until they have a slot, so the engine core's own queue stays short.

    A free slot goes to the job that has fewest running, and among those to the oldest. A job gets
    another only while it holds no more than are free. So one job takes about half of an idle
    batch, a second job half of the rest, and a newcomer still finds a slot at once.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_free = num_slots
        self._waiting: dict[Hashable, deque[Request]] = {}  # by job, the oldest first
        self._num_running: Counter[Hashable] = Counter()  # by job

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def add(self, job: Hashable, requests: Iterable[Request]) -> None:
        self._waiting[job] = deque(requests)

    def start(self) -> Iterator[Request]:
        """The requests that may start now. Each holds a slot until it is removed."""
        while self._waiting and self._num_free:
            job = min(self._waiting, key=self._num_running.__getitem__)
            if self._num_running[job] > self._num_free:
                return
            request = self._waiting[job][0]
            self._stop_waiting(job, request)
            self._num_running[job] += 1
            self._num_free -= 1
            yield request

    def remove(self, job: Hashable, request: Request) -> None:
        """Forget a request, whether it waits or runs."""
        if request in self._waiting.get(job, ()):
            self._stop_waiting(job, request)
            return
        self._num_free += 1
        self._num_running[job] -= 1
        if not self._num_running[job]:
            del self._num_running[job]

    def _stop_waiting(self, job: Hashable, request: Request) -> None:
        self._waiting[job].remove(request)
        if not self._waiting[job]:
            del self._waiting[job]
