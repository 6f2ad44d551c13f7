"""The layout of four ranks, within a process group that the caller has made."""

import ranks
import torch
import torch.distributed as dist

from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.distributed.world import COLLECTIVE_TIMEOUT, distributed_world


def timeout_of(group):
    return group.process_group._get_backend(torch.device("cpu")).options._timeout


def check_layout(_):
    rank = dist.get_rank()
    with distributed_world("cpu") as world:
        callers_timeout = timeout_of(world)
        dims = ParallelDims.build(world, tensor_parallel=2, context_parallel=4)

        assert dims.tensor_parallel.all_gather_object(rank) == [[0, 1], [2, 3]][rank // 2]
        assert dims.data_parallel.all_gather_object(rank) == [[0, 2], [1, 3]][rank % 2]
        assert dims.context_parallel.all_gather_object(rank) == [0, 1, 2, 3]
        assert dims.drafter_data_parallel.all_gather_object(rank) == [rank]
        assert (dims.data_parallel.rank, dims.tensor_parallel.rank) == divmod(rank, 2)
        assert dims.data_parallel.broadcast(rank) == rank % 2

        for group in (dims.tensor_parallel, dims.data_parallel, dims.context_parallel):
            assert timeout_of(group) == COLLECTIVE_TIMEOUT
        assert timeout_of(world) == callers_timeout != COLLECTIVE_TIMEOUT
    assert dist.is_initialized()


def test_groups_have_their_ranks_and_leave_the_callers_group_as_it_was(tmp_path):
    ranks.launch(check_layout, 4, tmp_path)
