"""One optimiser step, with the same result on any number of ranks and micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from foredraft.core.errors import ForedraftError, first_line
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.distributed.sharding import full_tensor, shard_like
from foredraft.methods.base import TrainableDrafter
from foredraft.nn.batch import Batch
from foredraft.train.optimizers import make_optimizers
from foredraft.train.options import TrainingConfig

# On a CPU, a smaller model loses more in casts than it gains in bf16 matmuls.
_MIN_PARAMETERS_FOR_CPU_BF16 = 1 << 20


class _LossModule(nn.Module):
    """Runs a whole loss as one forward call, since DDP and FSDP act around one such call.

    A loss may call the drafter's module several times.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


class Learner:
    """A trainable drafter with its optimisers. On several ranks it is wrapped in DDP or FSDP2.

    A step is `gradients` and then `update`. Every rank must make the same calls. Neither waits for
    the device, so their results are scalar tensors that are still on it.
    """

    def __init__(
        self,
        trainable: TrainableDrafter,
        options: TrainingConfig,
        parallel_dims: ParallelDims,
        fsdp: bool,
        device: torch.device,
    ) -> None:
        self._trainable = trainable
        self._options = options
        self._world = parallel_dims.world
        self._data_parallel = parallel_dims.drafter_data_parallel
        self._fsdp = fsdp
        self._device = device

        fast_at_bf16 = _fast_at_bf16(device, trainable.model)
        self._autocasts = uses_autocast(options, device, trainable.model)
        if options.compile:
            trainable.compile()
        self._loss_module = self._parallelize(_LossModule(trainable.model))
        # Read after wrapping, because FSDP2 replaces the parameters with shards.
        self.parameters = {
            name: parameter
            for name, parameter in trainable.model.named_parameters()
            if parameter.requires_grad
        }
        self._optimizers = make_optimizers(
            self.parameters, options, muon_in_bf16=fast_at_bf16 and self._autocasts
        )

    def gradients(self, batches: Sequence[Batch], progress: float) -> Tensor:
        """Accumulate the step's gradients over all ranks' micro-batches, and return its loss.

        `progress` goes from 0 to 1 over the run.
        """
        trainable = self._trainable
        # Each term of the loss is divided by its count over the whole step, so that the way in
        # which the step is split changes nothing.
        counts = torch.stack([trainable.counts(batch, progress) for batch in batches]).sum(0)
        # As objects they stay on the host, where the losses' weights are made from them.
        counts = torch.tensor(self._data_parallel.all_gather_object(counts.tolist())).sum(0)
        total_loss = torch.zeros((), device=self._device)
        for batch in batches:
            is_last = batch is batches[-1]
            compile_errors = _reporting_compile_errors() if self._options.compile else nullcontext()
            with self._gradient_sync(is_last), compile_errors, torch.enable_grad():
                autocast = torch.autocast(self._device.type, torch.bfloat16, self._autocasts)
                with self.nvtx_range("forward"), autocast:
                    loss = self._loss_module(partial(trainable.loss, batch, progress, counts))
                with self.nvtx_range("backward"):
                    # DDP and FSDP average the ranks' gradients, and the step needs their sum.
                    (loss * self._world.size).backward()
            total_loss += loss.detach()
        return self._world.all_reduce(total_loss)

    def update(self, rate: float) -> Tensor:
        """Clip the gradients and step at this learning rate. Returns their norm before clipping.

        A norm that is not finite spoils the weights, so check it before they are saved.
        """
        with self.nvtx_range("update"):
            norm = nn.utils.clip_grad_norm_(self.parameters.values(), self._options.clip)
            norm = full_tensor(norm)
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = rate
                optimizer.step()
                optimizer.zero_grad()
        return norm

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Within this, the drafter has its whole weights on every rank, even under FSDP2."""
        if self._fsdp:
            self._loss_module.unshard()
        yield
        if self._fsdp:
            self._loss_module.reshard()

    def nvtx_range(self, name: str) -> AbstractContextManager[Any]:
        """Marks a part of the step for Nsight, if the options ask for that."""
        return torch.cuda.nvtx.range(name) if self._options.nvtx else nullcontext()

    def state_dict(self) -> dict[str, Tensor]:
        """The weights and the optimisers' state, by "PARAMETER/KIND". It is empty except on rank 0.

        The tensors are whole, so that any number of ranks can load them.
        """
        state = {}
        for name, parameter in self.parameters.items():
            tensors = {"weight": parameter.detach()} | self._optimizer_state(parameter)
            for kind, shard in sorted(tensors.items()):
                tensor = full_tensor(shard)
                if self._world.is_first_rank:
                    state[f"{name}/{kind}"] = tensor.cpu().contiguous()
        return state

    @torch.no_grad()
    def load_state(self, keys: Sequence[str], read_tensor: Callable[[str], Tensor]) -> None:
        """Restore what `state_dict` gave, reading one tensor at a time."""
        for key in keys:
            name, kind = key.split("/")
            parameter = self.parameters[name]
            tensor = read_tensor(key).clone()
            is_scalar = tensor.ndim == 0  # AdamW's step count, which is never sharded
            tensor = tensor.to(self._device) if is_scalar else shard_like(parameter, tensor)
            if kind == "weight":
                parameter.copy_(tensor)
            else:
                self._optimizer_state(parameter)[kind] = tensor

    def _optimizer_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return next(
            optimizer.state[parameter]
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if any(other is parameter for other in group["params"])
        )

    def _parallelize(self, module: _LossModule) -> Any:
        """Wrap it over the whole world: context-parallel ranks sum their gradients too."""
        if self._world.size == 1:
            return module
        process_group = self._world.process_group
        if not self._fsdp:
            return nn.parallel.DistributedDataParallel(module, process_group=process_group)
        from torch.distributed.fsdp import fully_shard

        frozen = {parameter for parameter in module.parameters() if not parameter.requires_grad}
        mesh = DeviceMesh.from_group(process_group, self._device.type)
        # One FSDP unit. With a unit for each layer, every unrolled step would gather it again.
        return fully_shard(module, mesh=mesh, ignored_params=frozen)

    def _gradient_sync(self, is_last: bool) -> AbstractContextManager[Any]:
        """DDP reduces the gradients only after the step's last micro-batch."""
        uses_ddp = self._world.size > 1 and not self._fsdp
        if uses_ddp and not is_last:
            return self._loss_module.no_sync()
        return nullcontext()


def uses_autocast(options: TrainingConfig, device: torch.device, model: nn.Module) -> bool:
    """Whether the model is trained with bf16 arithmetic."""
    if options.precision == "auto":
        return _fast_at_bf16(device, model)
    return options.precision == "bfloat16"


def _fast_at_bf16(device: torch.device, model: nn.Module) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    if device.type != "cpu" or num_parameters < _MIN_PARAMETERS_FOR_CPU_BF16:
        return False
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _reporting_compile_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise
        raise ForedraftError(
            f"torch.compile failed ({first_line(error):.150}); drop --compile"
        ) from None
