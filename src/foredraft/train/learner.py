"""One optimiser step, with the same result on any number of ranks and passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError, first_line
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.methods.base import TrainableDrafter
from foredraft.nn.batch import Batch
from foredraft.train.optimizers import make_optimizers, placed_like, whole
from foredraft.train.options import TrainingConfig


class _Root(nn.Module):
    """DDP and FSDP act around one forward call, and a loss calls the drafter several times."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class Learner:
    def __init__(
        self,
        trainable: TrainableDrafter,
        options: TrainingConfig,
        ranks: ParallelDims,
        fsdp: bool,
        device: torch.device,
    ) -> None:
        self._trainable, self._options, self._ranks, self._device = (
            trainable,
            options,
            ranks,
            device,
        )
        fast = _fast_at_bf16(device, trainable.model)
        self._half = fast if options.precision == "auto" else options.precision == "bfloat16"
        if options.compile:
            trainable.compile()
        self._fsdp, self._root = fsdp, self._wrap(_Root(trainable.model), fsdp)
        named = trainable.model.named_parameters()
        self.parameters = {name: p for name, p in named if p.requires_grad}
        self._optimizers = make_optimizers(self.parameters, options, fast and self._half)

    def gradients(self, batches: Sequence[Batch], progress: float) -> float:
        """Add up this step's gradients over all ranks' batches, and return its loss."""
        trainable, world, device = self._trainable, self._ranks.world, self._device
        counts = torch.stack([trainable.counts(batch, progress) for batch in batches]).sum(0)
        counts = self._ranks.drafter_data_parallel.all_reduce(counts.to(device)).cpu()
        total = torch.zeros((), device=device)
        for batch in batches:
            with self._syncing(batch is batches[-1]), _reporting_compiler(), torch.enable_grad():
                autocast = torch.autocast(device.type, torch.bfloat16, enabled=self._half)
                with self.range("forward"), autocast:
                    loss = self._root(partial(trainable.loss, batch, progress, counts))
                with self.range("backward"):
                    (loss * world.size).backward()  # ranks' gradients are averaged
            total += loss.detach()
        return float(world.all_reduce(total))

    def update(self, rate: float) -> float:
        """The gradient's norm. If that is not finite, the weights are left as they were."""
        with self.range("update"):
            norm = whole(nn.utils.clip_grad_norm_(self.parameters.values(), self._options.clip))
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = rate
                if norm.isfinite():
                    optimizer.step()
                optimizer.zero_grad()
        return float(norm)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Within this, the student's model is an ordinary one."""
        if self._fsdp:
            self._root.unshard()
        yield
        if self._fsdp:
            self._root.reshard()

    def range(self, name: str) -> AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(name) if self._options.nvtx else nullcontext()

    def state(self) -> dict[str, Tensor]:
        """Whole tensors, so that any number of ranks can take them up. Only rank 0 gets them."""
        state = {}
        for name, parameter in self.parameters.items():
            held = {"weight": parameter.detach()} | self._state_of(parameter)
            for kind, tensor in sorted(held.items()):
                tensor = whole(tensor)
                if self._ranks.world.is_first_rank:
                    state[f"{name}/{kind}"] = tensor.cpu().contiguous()
        return state

    @torch.no_grad()
    def restore(self, names: Sequence[str], read: Callable[[str], Tensor]) -> None:
        for key in names:
            name, kind = key.split("/")
            parameter, tensor = self.parameters[name], read(key).clone()
            tensor = placed_like(parameter, tensor) if tensor.ndim else tensor.to(self._device)
            if kind == "weight":
                parameter.copy_(tensor)
            else:
                self._state_of(parameter)[kind] = tensor

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        return next(
            optimizer.state[parameter]
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if any(member is parameter for member in group["params"])
        )

    def _wrap(self, root: _Root, fsdp: bool) -> Any:
        world = self._ranks.world
        if world.size == 1:
            return root
        if not fsdp:
            return nn.parallel.DistributedDataParallel(root, process_group=world.process_group)
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        # One unit, since every step of the unrolling would gather a layer of its own again.
        frozen = {parameter for parameter in root.parameters() if not parameter.requires_grad}
        mesh = DeviceMesh.from_group(world.process_group, self._device.type)
        return fully_shard(root, mesh=mesh, ignored_params=frozen)

    def _syncing(self, last: bool) -> AbstractContextManager[Any]:
        waits = not last and self._ranks.world.size > 1 and not self._fsdp
        return self._root.no_sync() if waits else nullcontext()


def _fast_at_bf16(device: torch.device, model: nn.Module) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # On a CPU, a tiny model loses more in casts than it gains in matmuls.
    large = sum(parameter.numel() for parameter in model.parameters()) >= 1 << 20
    return device.type == "cpu" and large and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _reporting_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise
        raise ForedraftError(
            f"torch.compile failed ({first_line(error):.150}); drop --compile"
        ) from None
