"""How the ranks are laid out: which of them share a model, and which share a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from foredraft.core.errors import ForedraftError
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.distributed.world import COLLECTIVE_TIMEOUT

_T = TypeVar("_T")


@dataclass(frozen=True)
class ParallelDims:
    """This rank's group along each dimension of the device mesh. The default is a single process.

    The same ranks are laid out once for each model. The last dimension has consecutive ranks.

        the target:               [data_parallel, tensor_parallel]
        the drafter in training:  [drafter_data_parallel, context_parallel]
    """

    world: Group = SINGLE_RANK
    tensor_parallel: Group = SINGLE_RANK  # holds one copy of the target, a shard on each rank
    data_parallel: Group = SINGLE_RANK  # one rank of each copy of the target
    context_parallel: Group = SINGLE_RANK  # divides the tokens of one training batch
    drafter_data_parallel: Group = SINGLE_RANK  # one rank of each context-parallel group

    @classmethod
    def build(
        cls, world: Group, tensor_parallel: int = 1, context_parallel: int | None = None
    ) -> Self:
        """Make the process groups. Every rank must call it, with sizes that divide the world's.

        `context_parallel` is by default the same as `tensor_parallel`.
        """
        if world.size == 1:
            return cls(world)
        dp_group, tp_group = _init_mesh(world, "tp", tensor_parallel)
        if context_parallel is None or context_parallel == tensor_parallel:
            drafter_dp_group, cp_group = dp_group, tp_group
        else:
            drafter_dp_group, cp_group = _init_mesh(world, "cp", context_parallel)
        return cls(
            world=world,
            tensor_parallel=tp_group,
            data_parallel=dp_group,
            context_parallel=cp_group,
            drafter_data_parallel=drafter_dp_group,
        )

    def run_on_first_rank(self, work: Callable[[], _T]) -> _T:
        """Rank 0 calls `work` while the others wait. All get its result or `ForedraftError`."""
        result = None
        message = None
        if self.world.is_first_rank:
            try:
                result = work()
            except ForedraftError as error:
                message = str(error)
        result, message = self.world.broadcast((result, message))
        if message is not None:
            raise ForedraftError(message)
        return cast(_T, result)


def _init_mesh(world: Group, inner_name: str, inner_size: int) -> tuple[Group, Group]:
    """This rank's groups in a mesh of shape [world.size / inner_size, inner_size]."""
    assert world.size % inner_size == 0
    names = ("dp", inner_name)
    mesh = init_device_mesh(
        # The groups carry every device that their backend does. A "cuda" mesh would also choose
        # this rank's GPU, which is up to whoever initialised the world.
        "cpu",
        (world.size // inner_size, inner_size),
        mesh_dim_names=names,
        # With a backend named, each dimension gets a new process group. Otherwise one that spans
        # the world would be the default group, whose timeout may be the caller's to set.
        backend_override=dict.fromkeys(names, dist.get_backend()),
    )
    return _group_along(mesh, "dp"), _group_along(mesh, inner_name)


def _group_along(mesh: DeviceMesh, name: str) -> Group:
    process_group = mesh.get_group(name)
    if process_group.size() == 1:
        return SINGLE_RANK
    process_group.set_timeout(COLLECTIVE_TIMEOUT)
    return Group(process_group.rank(), process_group.size(), process_group)
