"""Places in the target's cache, shared by every loop that runs on it."""

import heapq

from foredraft.core.span import Features
from foredraft.engine.request import Request
from foredraft.targets.interface import Target


class Slots:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._free: list[int] = []
        self._count = 0

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._count += 1
        return self._count - 1

    def give_back(self, slot: int) -> None:
        self._target.reset(slot)
        heapq.heappush(self._free, slot)

    def admit(self, request: Request) -> None:
        request.slot = self.take()

    def release(self, request: Request) -> None:
        self.give_back(request.slot)


class WarmSlots(Slots):
    """A request takes over the finished one that began most like it, and skips their shared start.

    For requests that keep their features, in a loop with no drafter, which would miss that start.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._finished: list[Request] = []

    def admit(self, request: Request) -> None:
        if not self._finished:
            super().admit(request)
            return
        donor = max(self._finished, key=lambda other: _shared(other, request))
        self._finished.remove(donor)
        assert donor.features
        request.slot, request.length = donor.slot, _shared(donor, request)
        request.features = [Features.join(donor.features)[: request.length]]
        if donor.media or request.media:
            self._target.reset(request.slot)

    def release(self, request: Request) -> None:
        self._finished.append(request)


def _shared(donor: Request, request: Request) -> int:
    """The prompt's last token is always run, for its logits."""
    if donor.media or request.media:  # different images have the same tokens
        return 0
    most = min(donor.length, request.prompt_length - 1)
    return next((at for at in range(most) if donor.tokens[at] != request.tokens[at]), most)
