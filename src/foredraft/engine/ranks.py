"""The ranks of one engine. Rank 0 runs the user's work, and the others serve it meanwhile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from foredraft.core.errors import ForedraftError
from foredraft.distributed.group import SINGLE_RANK, Group, joined
from foredraft.engine import data_parallel
from foredraft.targets import tensor_parallel_driver

_T = TypeVar("_T")


@dataclass(frozen=True)
class Crew:
    world: Group = SINGLE_RANK
    target: Group = SINGLE_RANK  # holds one copy of the target
    replicas: Group = SINGLE_RANK  # this rank's like in each such team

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
        if not self.target.is_first_rank:
            tensor_parallel_driver.follow(target, self.target)
        elif not self.world.is_first_rank:
            data_parallel.follow(self.replicas, open_replica, lambda: self._flush(target))
        else:
            try:
                result = work()
            except (ForedraftError, KeyboardInterrupt, BrokenPipeError) as error:
                failure = error
            self.replicas.broadcast(("leave",))
        if self.target.is_first_rank:
            self._flush(target, last=True)
        result, message = self.world.broadcast(
            (result, failure and (str(failure) or "interrupted"))
        )
        if message:
            raise failure or ForedraftError(message)
        return result  # type: ignore[return-value]

    def keep_alive(self, target: Any) -> None:
        """A collective would time out if rank 0 stayed silent for hours."""
        self.replicas.broadcast(("idle",))
        self._flush(target)

    def _flush(self, target: Any, last: bool = False) -> None:
        if self.target.size > 1:
            target.flush(last)
