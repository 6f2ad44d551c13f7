"""What a run will need, from its data's size and a few timed passes on made-up tokens."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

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
from foredraft.nn.losses import chunk_size
from foredraft.targets.interface import Target
from foredraft.train.learner import Learner
from foredraft.train.plan import Plan

_TIMED_ROWS = 2048  # at most, so that a run too large for the device still gets its estimate


@dataclass(frozen=True)
class Needs:
    memory: dict[str, int]  # bytes on each rank, by use
    disk: dict[str, int]
    seconds: dict[str, float]

    def __str__(self) -> str:
        def line(title: str, parts: dict[str, float], spell: Callable[..., str]) -> str:
            listed = ", ".join(f"{name} {spell(part)}" for name, part in parts.items() if part)
            return f"{title}: about {spell(sum(parts.values()))} ({listed})"

        return "\n".join(
            [
                line("Memory on each rank", {**self.memory}, filesize.decimal),
                line("Disk", {**self.disk}, filesize.decimal),
                line("Time", self.seconds, _duration),
            ]
        )


def measure_needs(plan: Plan, size: SizeEstimate | None, clock: Clock) -> Needs:
    run, ranks, spec = plan.given.training, plan.ranks, plan.source.spec
    if size is None:
        assert plan.manifest
        count = max(1, plan.manifest.conversations)
        size = SizeEstimate(count, plan.manifest.tokens / count, 0)
    length, ends = max(4, min(round(size.tokens_per_record), spec.context)), plan.ends
    memory = {"target": 2 * spec.vocabulary * spec.shape.width * ends.dtype.itemsize}
    loading, per_row, per_token = clock.now(), 0.0, 0.0
    if not plan.foreign:
        stored, shape = plan.source.checkpoint.stored.values(), spec.shape
        weights = sum(torch.Size(t.shape).numel() for t in stored) * ends.dtype.itemsize
        cached = plan.given.data.write_batch_size * length * ends.kernels.dtype.itemsize
        cached *= (
            2 * spec.layers * shape.kv_heads * shape.head_dim
            + (len(plan.aux_layers) + 1) * shape.width
        )
        memory = {
            "target": weights // ranks.tensor_parallel.size,
            "writing": cached // ranks.tensor_parallel.size,
        }
        reading, writing = _target_seconds(plan.collector.target, plan.given.data.write_batch_size)
        written = 0 if plan.collector.server else size.generated_per_record
        per_row = written * writing + (length - written) * reading * (
            plan.collector.stores or written > 0
        )
        per_token = 0 if plan.collector.stores else reading

    trainable = plan.trainable(torch.full((spec.vocabulary,), torch.inf))  # its largest vocabulary
    tokens = max(length, plan.batch_tokens // (run.accumulate * ranks.drafter_data_parallel.size))
    timed = min(length, _TIMED_ROWS)
    sample = _made_up(
        timed, timed - round(timed * (size.generated_per_record or length / 2) / length), plan
    )
    batch = pack(
        [sample] * max(1, min(tokens, _TIMED_ROWS) // timed),
        ends.kernels.device,
        0,
        ranks.context_parallel,
    )
    learner = Learner(trainable, run, ranks, plan.given.parallelism.fsdp, ends.kernels.device)
    trained = sum(p.numel() for p in learner.parameters.values())
    frozen = sum(p.numel() for p in trainable.model.parameters()) - trained
    kept = _kept_bytes(lambda: learner.gradients([batch], 1.0)) - 4 * trained
    passes = [_seconds(lambda at=at: learner.gradients([batch], at)) for at in (0.1, 0.5, 0.9)]  # type: ignore[misc]
    update = _seconds(lambda: learner.update(0.0))
    memory["drafter"] = 4 * frozen + 16 * trained // (
        ranks.world.size if plan.given.parallelism.fsdp else 1
    )
    memory["activations"] = max(0, kept) * tokens // len(batch) + 24 * chunk_size(
        ends.kernels.device
    )

    rows, writing = size.records or 0, per_row * (size.records or 0) / ranks.data_parallel.size
    if run.seconds:
        allowed = plan.given.training.write_share * max(0, run.seconds - loading) * (per_row > 0)
        if per_row and (size.records is None or writing > allowed):
            rows, writing = round(allowed * ranks.data_parallel.size / per_row), allowed
        training = max(0, run.seconds - loading - writing)
    else:
        steps = run.steps or (run.epochs or 1) * max(1, size.tokens // plan.batch_tokens)
        per_token += sum(passes) / len(passes) / len(batch)
        training = steps * (per_token * tokens * run.accumulate + update)
    disk = {"features": 0 if plan.manifest else size.bytes(plan.collector.manifest, rows)}
    # Each file is written beside the one that it replaces.
    disk |= {
        "checkpoint": 2 * 12 * trained,
        "drafter": 2 * (trained + frozen) * ends.dtype.itemsize,
    }
    return Needs(memory, disk, {"loading": loading, "writing": writing, "training": training})


def _made_up(length: int, prompt: int, plan: Plan) -> Sample:
    spec, generator = plan.source.spec, torch.Generator().manual_seed(0)
    widths = len(plan.aux_layers) * spec.shape.width, spec.end_widths[1]
    features = HiddenStates(*(torch.randn(length - 1, n, generator=generator) for n in widths))
    return Sample(Conversation(0, [0] * length, [at >= prompt for at in range(length)]), features)


def _target_seconds(target: Target, batch: int) -> tuple[float, float]:
    """For a token that is read, and for one that is written."""
    prompt = min(max(2, 128 // batch), target.spec.context - 6)
    requests = [Request([0] * prompt, prompt + 5, Sampler(), frozenset()) for _ in range(batch)]
    batch_size = batch if target.branches else 1
    with closing(EngineCore.without_drafter(target, batch_size, prefix_caching=False)) as core:
        for request in requests:
            core.add_request(request)
        reading = _seconds(core.step) / sum(request.num_computed_tokens for request in requests)
        return reading, min(_seconds(core.step) for _ in range(2)) / core.stats.num_running


def _kept_bytes(work: Callable[[], object]) -> int:
    """The most that autograd holds at once for the backward pass."""
    held: dict[int, list[int]] = {}  # by storage: its size, and how often it is held
    most = 0

    class Held:
        def __init__(self, tensor: Tensor) -> None:
            nonlocal most
            self.tensor, storage = tensor.detach(), tensor.untyped_storage()
            self.entry = held.setdefault(storage.data_ptr(), [0, 0])
            self.entry[:] = storage.nbytes(), self.entry[1] + 1
            most = max(most, sum(size for size, count in held.values() if count))

        def __del__(self) -> None:
            self.entry[1] -= 1

    with torch.autograd.graph.saved_tensors_hooks(Held, lambda each: each.tensor):
        work()
    return most


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.3g} {unit}"
