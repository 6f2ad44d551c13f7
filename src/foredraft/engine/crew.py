"""The ranks of one engine. Rank 0 runs the user's work, and the others serve it meanwhile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from foredraft.core.errors import ForedraftError
from foredraft.core.team import SOLO, Team, joined
from foredraft.engine import fleet
from foredraft.targets import led

_T = TypeVar("_T")


@dataclass(frozen=True)
class Crew:
    world: Team = SOLO
    target: Team = SOLO  # holds one copy of the target
    replicas: Team = SOLO  # this rank's like in each such team

    @classmethod
    def join(cls, device: str, tensor: int | None, data: int | None) -> Self:
        if tensor is None and data is None:
            return cls()
        world = joined(device)
        tensor = tensor or max(1, world.size // (data or 1))
        if tensor * (data or max(1, world.size // tensor)) != world.size:
            raise ForedraftError(
                f"this parallelism does not fit {world.size} rank{'s' * (world.size > 1)}; start "
                f"{tensor * (data or 1)} with `torchrun --nproc-per-node N -m foredraft ...`"
            )
        return cls(world, *world.split(tensor))

    def together(self, work: Callable[[], _T], target: Any, open_replica: Any) -> _T:
        """Every rank gets the result of rank 0's `work`, or its error."""
        if self.world.size == 1:
            return work()
        result, failure = None, None
        if not self.target.leads:
            led.follow(target, self.target)
        elif not self.world.leads:
            fleet.follow(self.replicas, open_replica, lambda: self._flush(target))
        else:
            try:
                result = work()
            except (ForedraftError, KeyboardInterrupt, BrokenPipeError) as error:
                failure = error
            self.replicas.agree(("leave",))
        if self.target.leads:
            self._flush(target, last=True)
        result, message = self.world.agree((result, failure and (str(failure) or "interrupted")))
        if message:
            raise failure or ForedraftError(message)
        return result  # type: ignore[return-value]

    def keep_alive(self, target: Any) -> None:
        """A collective would time out if rank 0 stayed silent for hours."""
        self.replicas.agree(("idle",))
        self._flush(target)

    def _flush(self, target: Any, last: bool = False) -> None:
        if self.target.size > 1:
            target.flush(last)
