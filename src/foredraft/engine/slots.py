"""Places in the caches, shared by every loop that runs on one target."""

import heapq


class Slots:
    def __init__(self) -> None:
        self._free: list[int] = []
        self._count = 0

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._count += 1
        return self._count - 1

    def give_back(self, slot: int) -> None:
        heapq.heappush(self._free, slot)
