"""What a run will need, from its data's size and a few timed passes on made-up tokens."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import mean

import torch
from rich import filesize
from torch import Tensor

from foredraft.core.sampling import Sampler
from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.datagen.clock import Clock
from foredraft.datagen.size import SizeEstimate
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Request
from foredraft.nn.batch import Batch
from foredraft.nn.losses import chunk_size
from foredraft.targets.interface import Target
from foredraft.train.learner import Learner
from foredraft.train.plan import Plan
from foredraft.train.sources.generated import GeneratedSource

_MAX_TIMED_TOKENS = 2048  # so that a run too large for the device still gets its estimate
_TIMED_PROGRESS = (0.1, 0.5, 0.9)  # a step may cost more as training goes on
_TIMED_PREFILL_TOKENS = 128  # over the whole batch
_TIMED_DECODE_STEPS = 2
_ROOM_TO_DECODE = 5  # tokens, so that no request ends while it is timed
_MIN_LENGTH = 4  # of a made-up conversation

_FP32_BYTES = 4
_CHECKPOINT_BYTES_PER_PARAMETER = 3 * _FP32_BYTES  # a weight, and AdamW's two moments
_TRAINING_BYTES_PER_PARAMETER = 4 * _FP32_BYTES  # those, and a gradient
_LOSS_BYTES_PER_LOGIT = 6 * _FP32_BYTES  # for the temporaries of one chunk of the loss
_COPIES_WHILE_SAVING = 2  # each file is written beside the one that it replaces


@dataclass(frozen=True)
class Needs:
    """A dry run's estimate of the memory, disk and time that the run takes, each by use."""

    memory: dict[str, int]  # bytes on each rank
    disk: dict[str, int]  # bytes
    seconds: dict[str, float]

    def __str__(self) -> str:
        lines = [
            _summary("Memory on each rank", self.memory, filesize.decimal),
            _summary("Disk", self.disk, filesize.decimal),
            _summary("Time", self.seconds, _duration),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class _TargetCosts:
    """What the target takes on each rank."""

    memory: dict[str, int]
    seconds_per_record: float = 0.0  # to prepare its conversations
    seconds_per_trained_token: float = 0.0  # to compute hidden states online


@dataclass(frozen=True)
class _DrafterCosts:
    """What training the drafter takes on each rank."""

    memory: dict[str, int]
    disk: dict[str, int]
    seconds_per_token: float  # forward and backward
    seconds_per_update: float


def measure_needs(plan: Plan, size: SizeEstimate, clock: Clock) -> Needs:
    """Estimate the run's needs. It loads what the run would, and writes nothing."""
    options = plan.config.training
    embedding_and_head = plan.data.embedding_and_head
    loading = clock.now()
    spec = plan.target_source.spec
    length = max(_MIN_LENGTH, min(round(size.tokens_per_record), spec.context))
    num_micro_batches = options.accumulate * plan.parallel_dims.drafter_data_parallel.size
    micro_batch_tokens = max(length, plan.batch_tokens // num_micro_batches)

    if isinstance(plan.data, GeneratedSource):
        target = _measure_target(plan, plan.data, size, length)
    else:
        num_weights = 2 * spec.vocabulary * spec.shape.width  # the embedding and the head
        target = _TargetCosts({"target": num_weights * embedding_and_head.dtype.itemsize})
    batch = _made_up_batch(plan, size, length, micro_batch_tokens)
    drafter = _measure_drafter(plan, batch, micro_batch_tokens)

    seconds_per_record = target.seconds_per_record / plan.parallel_dims.data_parallel.size
    num_records = size.records or 0
    writing = num_records * seconds_per_record
    if options.seconds:
        allowed = options.write_share * max(0, options.seconds - loading)
        if seconds_per_record and (size.records is None or writing > allowed):
            num_records = round(allowed / seconds_per_record)
            writing = allowed
        training = max(0, options.seconds - loading - writing)
    else:
        steps = options.steps or (options.epochs or 1) * max(1, size.tokens // plan.batch_tokens)
        seconds_per_token = target.seconds_per_trained_token + drafter.seconds_per_token
        step_tokens = micro_batch_tokens * options.accumulate
        training = steps * (step_tokens * seconds_per_token + drafter.seconds_per_update)
    return Needs(
        memory=target.memory | drafter.memory,
        disk={"features": plan.data.disk_bytes(size, num_records)} | drafter.disk,
        seconds={"loading": loading, "writing": writing, "training": training},
    )


def _measure_target(
    plan: Plan, data: GeneratedSource, size: SizeEstimate, length: int
) -> _TargetCosts:
    """For a target that runs here, on conversations of `length` tokens."""
    collector = data.collector
    target = collector.target
    spec = plan.target_source.spec
    batch_size = plan.config.data.write_batch_size

    tensors = plan.target_source.checkpoint.stored.values()
    num_weights = sum(torch.Size(tensor.shape).numel() for tensor in tensors)
    kv_width = 2 * spec.layers * spec.shape.kv_heads * spec.shape.head_dim
    hidden_width = (len(plan.drafter.aux_layers) + 1) * spec.shape.width
    token_bytes = (kv_width + hidden_width) * target.kernels.dtype.itemsize
    num_shards = plan.parallel_dims.tensor_parallel.size
    memory = {
        "target": num_weights * target.dtype.itemsize // num_shards,
        "writing": batch_size * length * token_bytes // num_shards,
    }

    prefill_seconds, decode_seconds = _time_target(target, batch_size)
    generated = 0 if collector.server else size.generated_per_record
    seconds_per_record = generated * decode_seconds
    if collector.stores or generated > 0:
        seconds_per_record += (length - generated) * prefill_seconds
    return _TargetCosts(
        memory=memory,
        seconds_per_record=seconds_per_record,
        seconds_per_trained_token=0.0 if collector.stores else prefill_seconds,
    )


def _time_target(target: Target, num_requests: int) -> tuple[float, float]:
    """The seconds for one token in prefill, and for one in decoding."""
    prompt_length = max(2, _TIMED_PREFILL_TOKENS // num_requests)
    prompt_length = min(prompt_length, target.spec.context - _ROOM_TO_DECODE - 1)
    requests = [
        Request([0] * prompt_length, prompt_length + _ROOM_TO_DECODE, Sampler(), frozenset())
        for _ in range(num_requests)
    ]
    batch_size = num_requests if target.branches else 1
    with closing(EngineCore.without_drafter(target, batch_size, prefix_caching=False)) as core:
        for request in requests:
            core.add_request(request)
        prefill = _seconds(core.step)
        num_prefilled = sum(request.num_computed_tokens for request in requests)
        decode = min(_seconds(core.step) for _ in range(_TIMED_DECODE_STEPS))
        return prefill / num_prefilled, decode / core.stats.num_running


def _measure_drafter(plan: Plan, batch: Batch, micro_batch_tokens: int) -> _DrafterCosts:
    """Train on `batch`, and scale its activations up to a whole micro-batch."""
    embedding_and_head = plan.data.embedding_and_head
    device = embedding_and_head.kernels.device
    fsdp = plan.config.parallel.fsdp
    # With every token frequent, the drafter gets the largest draft vocabulary that it may have.
    trainable = plan.trainable(torch.full((plan.target_source.spec.vocabulary,), torch.inf))
    learner = Learner(trainable, plan.config.training, plan.parallel_dims, fsdp, device)
    num_trained = sum(parameter.numel() for parameter in learner.parameters.values())
    num_parameters = sum(parameter.numel() for parameter in trainable.model.parameters())

    # Autograd saves the weights too, which are counted with the drafter.
    saved_bytes = _peak_saved_bytes(partial(learner.gradients, [batch], 1.0))
    activation_bytes = max(0, saved_bytes - _FP32_BYTES * num_trained)
    activation_bytes = activation_bytes * micro_batch_tokens // len(batch)
    pass_seconds = mean(
        _seconds(partial(learner.gradients, [batch], progress)) for progress in _TIMED_PROGRESS
    )
    update_seconds = _seconds(partial(learner.update, 0.0))

    num_shards = plan.parallel_dims.world.size if fsdp else 1
    frozen_bytes = _FP32_BYTES * (num_parameters - num_trained)
    return _DrafterCosts(
        memory={
            "drafter": frozen_bytes + _TRAINING_BYTES_PER_PARAMETER * num_trained // num_shards,
            "activations": activation_bytes + _LOSS_BYTES_PER_LOGIT * chunk_size(device),
        },
        disk={
            "checkpoint": _COPIES_WHILE_SAVING * _CHECKPOINT_BYTES_PER_PARAMETER * num_trained,
            "drafter": _COPIES_WHILE_SAVING * num_parameters * embedding_and_head.dtype.itemsize,
        },
        seconds_per_token=pass_seconds / len(batch),
        seconds_per_update=update_seconds,
    )


def _made_up_batch(plan: Plan, size: SizeEstimate, length: int, micro_batch_tokens: int) -> Batch:
    """Random hidden states, in conversations that have the data's length and share of answers."""
    spec = plan.target_source.spec
    answer_share = (size.generated_per_record or length / 2) / length
    timed_length = min(length, _MAX_TIMED_TOKENS)
    prompt_length = timed_length - round(timed_length * answer_share)
    mask = [position >= prompt_length for position in range(timed_length)]

    generator = torch.Generator().manual_seed(0)
    aux_width = len(plan.drafter.aux_layers) * spec.shape.width
    hidden_states = HiddenStates(
        torch.randn(timed_length - 1, aux_width, generator=generator),
        torch.randn(timed_length - 1, spec.end_widths[1], generator=generator),
    )
    sample = Sample(Conversation(0, [0] * timed_length, mask), hidden_states)
    num_samples = max(1, min(micro_batch_tokens, _MAX_TIMED_TOKENS) // timed_length)
    device = plan.data.embedding_and_head.kernels.device
    return pack([sample] * num_samples, device, group=plan.parallel_dims.context_parallel)


def _peak_saved_bytes(work: Callable[[], object]) -> int:
    """The most that autograd holds at once for the backward pass, while `work` runs."""
    # Both are by a storage's address, since several saved tensors may be views of one.
    sizes: dict[int, int] = {}
    references: Counter[int] = Counter()
    peak = 0

    class Saved:
        """Stands for a saved tensor, and is deleted when autograd lets go of it."""

        def __init__(self, tensor: Tensor) -> None:
            nonlocal peak
            self.tensor = tensor.detach()
            storage = tensor.untyped_storage()
            self._address = storage.data_ptr()
            sizes[self._address] = storage.nbytes()
            references[self._address] += 1
            peak = max(peak, sum(size for address, size in sizes.items() if references[address]))

        def __del__(self) -> None:
            references[self._address] -= 1

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        work()
    return peak


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _summary(title: str, parts: Mapping[str, float], format_amount: Callable[..., str]) -> str:
    listed = ", ".join(f"{use} {format_amount(amount)}" for use, amount in parts.items() if amount)
    return f"{title}: about {format_amount(sum(parts.values()))} ({listed})"


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.3g} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s"
