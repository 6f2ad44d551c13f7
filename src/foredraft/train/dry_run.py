"""What a run will need, from its data's size and a few timed passes on made-up tokens."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import mean

import torch
from rich import filesize
from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.datagen.clock import Clock
from foredraft.datagen.host_memory import resident_bytes
from foredraft.datagen.size import SizeEstimate
from foredraft.nn.batch import Batch
from foredraft.nn.losses import chunk_size
from foredraft.train.forecast import report_budget, seconds_of, time_target
from foredraft.train.learner import Learner
from foredraft.train.memory import FP32_BYTES, check_training_fits, training_memory
from foredraft.train.plan import Plan
from foredraft.train.sources.generated import GeneratedSource

_MAX_TIMED_TOKENS = 2048  # so that a run too large for the device still gets its estimate
_TIMED_PROGRESS = (0.1, 0.5, 0.9)  # a step may cost more as training goes on
_MIN_LENGTH = 4  # of a made-up conversation

_CHECKPOINT_BYTES_PER_PARAMETER = 3 * FP32_BYTES  # a weight, and AdamW's two moments
_LOSS_BYTES_PER_LOGIT = 6 * FP32_BYTES  # for the temporaries of one chunk of the loss
_COPIES_WHILE_SAVING = 2  # each file is written beside the one that it replaces
_HELD_THROUGHOUT = ("program", "target")  # uses of memory


@dataclass(frozen=True)
class Needs:
    """A dry run's estimate of the memory, disk and time that the run takes, each by use."""

    memory: dict[str, int]  # bytes on each rank
    disk: dict[str, int]  # bytes
    seconds: dict[str, float]

    @property
    def peak_memory(self) -> int:
        """The most bytes at one time. Writing gives its memory back before training begins."""
        throughout = sum(self.memory.get(use, 0) for use in _HELD_THROUGHOUT)
        writing = self.memory.get("writing", 0)
        training = sum(self.memory.values()) - throughout - writing
        return throughout + max(writing, training)

    def __str__(self) -> str:
        lines = [
            _summary(
                "Memory on each rank, at the peak", self.memory, filesize.decimal, self.peak_memory
            ),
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
    on_cpu = plan.target_source.device.type == "cpu"
    program = {"program": resident_bytes()} if on_cpu else {}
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

    seconds_per_record = target.seconds_per_record / plan.parallel_dims.data_parallel.size
    num_records = size.records or 0
    writing = num_records * seconds_per_record
    if options.seconds:
        allowed = options.write_share * max(0, options.seconds - loading)
        if seconds_per_record and (size.records is None or writing > allowed):
            num_records = round(allowed / seconds_per_record)
            writing = allowed
        if isinstance(plan.data, GeneratedSource) and plan.config.data.answers == "target":
            report_budget(options, size, seconds_per_record, loading)

    batch = _made_up_batch(plan, size, length, micro_batch_tokens)
    answer_tokens = num_records * (size.generated_per_record or size.tokens_per_record)
    drafter = _measure_drafter(plan, batch, micro_batch_tokens, answer_tokens)
    if options.seconds:
        training = max(0, options.seconds - loading - writing)
    else:
        steps = options.steps or (options.epochs or 1) * max(1, size.tokens // plan.batch_tokens)
        seconds_per_token = target.seconds_per_trained_token + drafter.seconds_per_token
        step_tokens = micro_batch_tokens * options.accumulate
        training = steps * (step_tokens * seconds_per_token + drafter.seconds_per_update)
    return Needs(
        memory=program | target.memory | drafter.memory,
        disk={"features": plan.data.disk_bytes(size, num_records)} | drafter.disk,
        seconds={"loading": loading, "writing": writing, "training": training},
    )


def _measure_target(
    plan: Plan, data: GeneratedSource, size: SizeEstimate, length: int
) -> _TargetCosts:
    """For a target that runs here, on conversations of `length` tokens."""
    collector = data.collector
    target = collector.target
    write_batch = collector.write_batch
    num_requests = write_batch.num_requests(length)
    memory = {"target": plan.target_source.weight_bytes // plan.parallel_dims.tensor_parallel.size}
    memory["writing"] = num_requests * length * write_batch.token_bytes

    speed = time_target(target, num_requests)
    if not collector.server:
        seconds_per_record = speed.seconds_per_record(size)
    elif collector.stores:
        seconds_per_record = length * speed.prefill
    else:
        seconds_per_record = 0.0
    if not collector.stores and not size.generated_per_record:
        seconds_per_record = 0.0
    return _TargetCosts(
        memory=memory,
        seconds_per_record=seconds_per_record,
        seconds_per_trained_token=0.0 if collector.stores else speed.prefill,
    )


def _measure_drafter(
    plan: Plan, batch: Batch, micro_batch_tokens: int, answer_tokens: float
) -> _DrafterCosts:
    """Train on `batch`, and scale its activations up to a whole micro-batch."""
    embedding_and_head = plan.data.embedding_and_head
    device = embedding_and_head.kernels.device
    fsdp = plan.config.parallel.fsdp
    trainable = plan.trainable(
        _zipf_counts(plan.target_source.spec.vocabulary, answer_tokens), None
    )
    check_training_fits(plan, trainable)
    memory = training_memory(plan, trainable)
    learner = Learner(trainable, plan.config.training, plan.parallel_dims, fsdp, device)
    num_trained = sum(parameter.numel() for parameter in learner.parameters.values())
    num_parameters = sum(parameter.numel() for parameter in trainable.model.parameters())

    def run_pass(progress: float) -> float:
        return learner.gradients([batch], progress).item()  # reading it waits for the device

    # Autograd saves the weights too, which are counted with the drafter.
    saved_bytes = _peak_saved_bytes(partial(run_pass, 1.0))
    activation_bytes = max(0, saved_bytes - FP32_BYTES * num_trained)
    activation_bytes = activation_bytes * micro_batch_tokens // len(batch)
    pass_seconds = mean(seconds_of(partial(run_pass, progress)) for progress in _TIMED_PROGRESS)
    update_seconds = seconds_of(lambda: learner.update(0.0).item())

    activation_bytes += _LOSS_BYTES_PER_LOGIT * chunk_size(device)
    memory["activations"] = max(memory["activations"], activation_bytes)  # or an evaluation's
    return _DrafterCosts(
        memory=memory,
        disk={
            "checkpoint": _COPIES_WHILE_SAVING * _CHECKPOINT_BYTES_PER_PARAMETER * num_trained,
            "drafter": _COPIES_WHILE_SAVING * num_parameters * embedding_and_head.dtype.itemsize,
        },
        seconds_per_token=pass_seconds / len(batch),
        seconds_per_update=update_seconds,
    )


def _zipf_counts(vocabulary: int, num_tokens: float) -> Tensor:
    """[vocabulary]: how often each token occurs in that much text, by Zipf's law."""
    ranks = torch.arange(1, vocabulary + 1)
    return num_tokens / (ranks * math.log(vocabulary))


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


def _summary(
    title: str,
    parts: Mapping[str, float],
    format_amount: Callable[..., str],
    total: float | None = None,
) -> str:
    if total is None:
        total = sum(parts.values())
    listed = ", ".join(f"{use} {format_amount(amount)}" for use, amount in parts.items() if amount)
    return f"{title}: about {format_amount(total)} ({listed})"


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.3g} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s"
