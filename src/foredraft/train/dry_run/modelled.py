"""A run's costs from the target's config: counted operations, over the hardware's rates."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from foredraft.datagen.options import DEFAULT_WRITE_BATCH_SIZE
from foredraft.datagen.size import SizeEstimate
from foredraft.kernels.torch_ops import Kernels
from foredraft.methods.base import TrainableDrafter
from foredraft.nn.losses import Head
from foredraft.targets.interface import LogitScaling, TargetSpec
from foredraft.train.dry_run.hardware import ARITHMETIC_SHARE, BANDWIDTH_SHARE, Hardware
from foredraft.train.dry_run.layout import Layout
from foredraft.train.dry_run.made_up import (
    drafter_disk,
    loss_bytes,
    made_up_batch,
    peak_saved_bytes,
    target_costs,
    zipf_counts,
)
from foredraft.train.dry_run.needs import DrafterCosts, TargetCosts
from foredraft.train.dry_run.target_size import TargetSize
from foredraft.train.forecast import TargetSpeed
from foredraft.train.memory import FP32_BYTES, drafter_memory
from foredraft.train.plan import Plan
from foredraft.train.sources.generated import GeneratedSource

_META = torch.device("meta")
_COUNTED_TOKENS = 512  # in the batch whose operations are counted
_LOADED_BYTES_PER_SECOND = 1e9
_PROGRAM_BYTES = {True: 1_500_000_000, False: 500_000_000}  # on a GPU, and on a CPU
_UPDATE_BYTES_PER_PARAMETER = 7 * FP32_BYTES  # AdamW reads four values and writes three
# Autocast keeps most activations in bf16, and the counted pass has them in fp32.
_AUTOCAST_SHARE = 0.6


@dataclass
class _ShapesOnly:
    """An `EmbeddingAndHead` on the meta device, whose tensors have shapes and no values."""

    spec: TargetSpec
    dtype: torch.dtype
    kernels: Kernels
    logit_scaling: LogitScaling = field(default_factory=LogitScaling)

    def embed(self, ids: Tensor) -> Tensor:
        return torch.empty(len(ids), self.spec.end_widths[0], device=_META)

    def final_norm(self, states: Tensor) -> Tensor:
        return states

    def logits(self, final: Tensor) -> Tensor:
        return torch.empty(len(final), self.spec.vocabulary, device=_META)

    def head(self, ids: Tensor) -> Head:
        return Head(torch.empty(len(ids), self.spec.end_widths[1], device=_META))


@dataclass
class ModelledCosts:
    """The costs of a plan on hardware that need not be here."""

    plan: Plan
    hardware: Hardware
    layout: Layout
    size: TargetSize

    @cached_property
    def program_memory(self) -> dict[str, int]:
        return {"program": _PROGRAM_BYTES[self.hardware.is_gpu]}

    @cached_property
    def loading_seconds(self) -> float:
        if not self.plan.data.runs_target:
            return 0.0
        return self.size.weight_bytes / self.layout.tensor_parallel / _LOADED_BYTES_PER_SECOND

    @property
    def assumptions(self) -> list[str]:
        hardware = self.hardware
        assumptions = [
            f"{hardware.count} x {hardware.name}, each with {hardware.memory / 1e9:.0f} GB, "
            f"{hardware.flops / 1e12:.3g} TFLOP/s and {hardware.bandwidth / 1e9:,.0f} GB/s. A run "
            f"reaches {ARITHMETIC_SHARE:.0%} of that arithmetic or {BANDWIDTH_SHARE:.0%} of that "
            "bandwidth, and loses no time between ranks or to the disk.",
            f"The target has {self.size.parameters / 1e9:.3g}B parameters, and loads at "
            f"{_LOADED_BYTES_PER_SECOND / 1e9:g} GB/s with no time for downloading.",
        ]
        if hardware.is_gpu:
            assumptions.append("Those shares are guesses, since no run on a GPU has been measured.")
        return assumptions

    def target(self, data: GeneratedSource, size: SizeEstimate, length: int) -> TargetCosts:
        """For a target that runs here, on conversations of `length` tokens."""
        target = self.size
        shards = self.layout.tensor_parallel
        holders = shards * self.layout.spread_over
        batch_size = self.plan.config.data.write_batch_size or DEFAULT_WRITE_BATCH_SIZE
        kv_bytes = batch_size * length * target.kv_bytes_per_token
        state_bytes = batch_size * length * self._state_width * self._dtype.itemsize

        flops_per_token = 2 * target.active_parameters / shards
        mean_kv_bytes = kv_bytes * (1 - size.generated_per_record / length / 2)
        read_per_step = (target.bytes_read(batch_size) + mean_kv_bytes) / shards
        speed = TargetSpeed(
            prefill=self.hardware.seconds(flops_per_token),
            decode=self.hardware.seconds(batch_size * flops_per_token, read_per_step) / batch_size,
        )
        memory = {
            "target": target.weight_bytes // holders,
            "writing": kv_bytes // holders + state_bytes,
        }
        return target_costs(data, size, length, speed, memory)

    def drafter(
        self, size: SizeEstimate, length: int, micro_batch_tokens: int, answer_tokens: float
    ) -> DrafterCosts:
        """Count the operations and the saved tensors of a real training pass, with no values."""
        plan = self.plan
        layout = self.layout
        trainable = self._trainable(answer_tokens)
        batch = made_up_batch(plan, size, length, min(micro_batch_tokens, _COUNTED_TOKENS), _META)
        with _FlopCounter() as counter, torch.enable_grad():
            saved_bytes = peak_saved_bytes(
                lambda: trainable.loss(batch, 1.0).backward(), trainable.model
            )

        precision = plan.config.training.precision
        autocasts = self.hardware.is_gpu if precision == "auto" else precision == "bfloat16"
        num_shards = layout.ranks if layout.fsdp else 1
        memory = drafter_memory(trainable, self._state_width, num_shards, autocasts)
        own_tokens = micro_batch_tokens // layout.context_parallel
        activations = saved_bytes * own_tokens / len(batch) * (_AUTOCAST_SHARE if autocasts else 1)
        activations += micro_batch_tokens * self._state_width * self._dtype.itemsize
        activations += loss_bytes(torch.device("cuda" if self.hardware.is_gpu else "cpu"))
        memory["activations"] = max(memory["activations"], round(activations))

        num_trained = sum(
            each.numel() for each in trainable.model.parameters() if each.requires_grad
        )
        flops_per_token = counter.flops / len(batch) / layout.context_parallel
        update_bytes = _UPDATE_BYTES_PER_PARAMETER * num_trained / num_shards
        return DrafterCosts(
            memory=memory,
            disk=drafter_disk(trainable, self._dtype),
            seconds_per_token=self.hardware.seconds(flops_per_token),
            seconds_per_update=self.hardware.seconds(num_bytes=update_bytes),
        )

    def _trainable(self, answer_tokens: float) -> TrainableDrafter:
        source = self.plan.target_source
        target = _ShapesOnly(source.spec, self._dtype, Kernels(_META, torch.float32))
        token_counts = zipf_counts(source.spec.vocabulary, answer_tokens)
        is_slim = self.plan.slim and not self.hardware.is_gpu
        with _MetaParameters():
            trainable = self.plan.drafter.build(source, target, token_counts, True, is_slim)
        for module in trainable.model.modules():
            if getattr(getattr(module, "gate_up_proj", None), "ndim", None) == 3:
                module.forward = partial(_unrouted_experts, module)
        return trainable

    @property
    def _dtype(self) -> torch.dtype:
        return self.plan.target_source.expected_dtype

    @property
    def _state_width(self) -> int:
        return (len(self.plan.drafter.aux_layers) + 1) * self.plan.target_source.spec.shape.width


def _unrouted_experts(experts: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The work of transformers' stacked experts. Routing needs values, so the first ones do it."""
    total = torch.zeros_like(states)
    for expert in range(chosen.shape[1]):
        gate, up = F.linear(states, experts.gate_up_proj[expert]).chunk(2, dim=-1)
        output = F.linear(F.silu(gate) * up, experts.down_proj[expert])
        total = total + output * weights[:, expert, None]
    return total


class _FlopCounter(TorchDispatchMode):
    """PyTorch's own counter also tracks modules, which a loss that calls `autograd.grad` breaks."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **kwargs, out_val=result)
        return result


class _MetaParameters(TorchFunctionMode):
    """Layers are made on the meta device, while token ids and other small tensors stay real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and kwargs.get("device") is None:
            kwargs["device"] = _META
        if func is Tensor.allclose and args[0].is_meta:  # is a saved head a copy of the target's?
            return True
        return func(*args, **kwargs)
