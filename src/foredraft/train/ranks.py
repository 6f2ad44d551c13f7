"""Which ranks do what together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from foredraft.core.errors import ForedraftError
from foredraft.core.team import Team
from foredraft.train.options import Parallelism

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    world: Team
    target: Team  # holds one copy of the target
    writers: Team  # one member of each such team
    context: Team  # shares each batch's rows
    replicas: Team  # one member of each such team

    @classmethod
    def of(cls, world: Team, options: Parallelism) -> Self:
        options.check(world.size)
        sharing = options.context_parallel or options.tensor_parallel
        return cls(world, *world.split(options.tensor_parallel), *world.split(sharing))

    def lead(self, work: Callable[[], _T]) -> _T:
        """Rank 0 does it while the others wait. All get its result, or its error."""
        result, message = None, None
        try:
            result = work() if self.world.leads else None
        except ForedraftError as error:
            message = str(error)
        result, message = self.world.agree((result, message))
        if message is not None:
            raise ForedraftError(message)
        return result  # type: ignore[return-value]
