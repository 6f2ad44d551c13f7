"""An engine on several ranks. Rank 0, the driver, runs the user's code, and the others serve it.

A rank has one of three roles:

- The driver schedules requests over the data-parallel replicas, and is itself the first of them.
- The first rank of each other replica steps its own engine core when the driver tells it to.
- Every other rank holds a shard of a replica's target, and repeats that replica's target calls.
"""

from collections.abc import Callable
from typing import TypeVar, cast

from foredraft.core.errors import ForedraftError
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.distributed.world import init_world
from foredraft.engine import data_parallel
from foredraft.targets import tensor_parallel_driver
from foredraft.targets.interface import Target

_T = TypeVar("_T")


def init_parallel_dims(device: str, tensor_size: int | None, data_size: int | None) -> ParallelDims:
    """Lay out the ranks for these tensor- and data-parallel sizes.

    A size that is None takes the ranks that the other leaves. If both are None the engine stays
    within this process, even under torchrun.
    """
    if tensor_size is None and data_size is None:
        return ParallelDims()
    world = init_world(device)
    if tensor_size is None:
        tensor_size = max(1, world.size // (data_size or 1))
    num_replicas = data_size or max(1, world.size // tensor_size)
    if tensor_size * num_replicas != world.size:
        ranks = "1 rank" if world.size == 1 else f"{world.size} ranks"
        raise ForedraftError(
            f"this parallelism does not fit {ranks}; start {tensor_size * (data_size or 1)} "
            "with `torchrun --nproc-per-node N -m foredraft ...`"
        )
    return ParallelDims.build(world, tensor_parallel=tensor_size)


def run_on_driver(
    dims: ParallelDims,
    work: Callable[[], _T],
    target: Target,
    open_replica: Callable[[data_parallel.CoreArguments], data_parallel.Replica],
) -> _T:
    """Call `work` on rank 0 while the other ranks serve it. All get its result, or its error."""
    if dims.world.size == 1:
        return work()
    result = None
    failure: BaseException | None = None
    if dims.world.is_first_rank:
        try:
            result = work()
        except (ForedraftError, KeyboardInterrupt, BrokenPipeError) as error:
            failure = error
        dims.data_parallel.broadcast(data_parallel.Signal.LEAVE)
        _flush_target_calls(target, last=True)
    elif dims.tensor_parallel.is_first_rank:
        data_parallel.follow(dims.data_parallel, open_replica, lambda: _flush_target_calls(target))
        _flush_target_calls(target, last=True)
    else:
        tensor_parallel_driver.follow(target, dims.tensor_parallel)

    message = None
    if failure is not None:
        message = str(failure) or "interrupted"
    result, message = dims.world.broadcast((result, message))
    if failure is not None:
        raise failure
    if message is not None:
        raise ForedraftError(message)
    return cast(_T, result)


def keep_alive(dims: ParallelDims, target: Target) -> None:
    """Send the waiting ranks an empty order. An idle driver must, or their collectives time out."""
    dims.data_parallel.broadcast(data_parallel.Signal.IDLE)
    _flush_target_calls(target)


def _flush_target_calls(target: Target, last: bool = False) -> None:
    if isinstance(target, tensor_parallel_driver.TensorParallelDriver):
        target.flush(last)
