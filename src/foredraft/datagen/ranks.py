"""Which ranks do what together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from foredraft.core.errors import ForedraftError
from foredraft.datagen.options import ParallelConfig
from foredraft.distributed.group import Group

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    world: Group
    target: Group  # holds one copy of the target
    writers: Group  # one member of each such team
    context: Group  # shares each batch's rows
    replicas: Group  # one member of each such team

    @classmethod
    def of(cls, world: Group, options: ParallelConfig) -> Self:
        options.check(world.size)
        sharing = options.context_parallel or options.tensor_parallel
        return cls(world, *world.split(options.tensor_parallel), *world.split(sharing))

    def lead(self, work: Callable[[], _T]) -> _T:
        """Rank 0 does it while the others wait. All get its result, or its error."""
        result, message = None, None
        try:
            result = work() if self.world.is_first_rank else None
        except ForedraftError as error:
            message = str(error)
        result, message = self.world.broadcast((result, message))
        if message is not None:
            raise ForedraftError(message)
        return result  # type: ignore[return-value]
