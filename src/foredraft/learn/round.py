"""One round of learning: train a candidate, and compare it with the live drafter.

It runs in a process of its own, which reads an `Order` from the round's folder, and leaves a
drafter and a `Verdict` there. It changes nothing else, so it may be killed at any moment.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import BaseModel

from foredraft.core.errors import ForedraftError
from foredraft.core.files import write_json
from foredraft.datagen.clock import Clock
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.learn.folder import holds_drafter
from foredraft.learn.source import ServedConversations
from foredraft.learn.vocabulary import follow_traffic
from foredraft.methods.base import Lookup, TrainableDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.provenance import Provenance, provenance_for
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.methods.registry import DEFAULT_METHOD, method_config_of, new_lookup
from foredraft.methods.training.replay import replay_conversations, replay_passes
from foredraft.methods.training.sizing import Sizing
from foredraft.nn.batch import Batch
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train import statistics
from foredraft.train.checkpoint import Progress
from foredraft.train.folder import RunFolder
from foredraft.train.learner import Learner
from foredraft.train.loader import BatchLoader
from foredraft.train.options import TrainingConfig
from foredraft.train.trainer import Trainer

ORDER = "order.json"
VERDICT = "verdict.json"

_DEPTH = 3  # of the chain that drafters are compared on
_MAX_STEPS = 1500  # so that a round ends within minutes
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 2048  # below training's default, since a round has little data
_GPU_VOCABULARY = 16384  # a CPU's follows from the first round's answers, as in training
# Higher than for other fine-tuning, since a candidate that it harms never goes live.
_FINE_TUNING_RATE = 5e-4
_NEW_DRAFTER_RATE = 1e-3
_FULL_RATE_WIDTH = 1024  # for a wider target, the rates fall in proportion


class Order(BaseModel):
    """What the server tells a round."""

    target: str
    device: DeviceConfig
    store: Path
    live: Path  # which holds no drafter while the lookup, or nothing, drafts
    candidate: Path  # which may hold the drafter to go on from
    suffix_threshold: int | None  # None if the lookup is off
    learnt_through: int
    learning_rate: float | None
    rate_scale: float
    seed: int


class Verdict(BaseModel):
    """What a round found. The acceptance lengths are on the same held-out conversations."""

    before: float  # the live drafter's
    after: float  # the candidate's
    gain_interval: tuple[float, float] | None  # at 95%. None with too few conversations
    held_out: int
    learnt_tokens: int
    learnt_through: int

    @property
    def is_better(self) -> bool:
        return self.gain_interval is not None and self.gain_interval[0] > 0


def run_round(folder: Path) -> None:
    order = Order.model_validate_json((folder / ORDER).read_bytes())
    source = TargetSource(order.target, order.device)
    target = source.load_embedding_and_head()
    batch_tokens = _CPU_BATCH_TOKENS if source.device.type == "cpu" else _GPU_BATCH_TOKENS
    served = ServedConversations(
        order.store, order.learnt_through, _MAX_STEPS * batch_tokens, order.seed
    )
    if not len(served.training):
        raise ForedraftError(f"no new conversation in {order.store} can be read")
    loader = BatchLoader(
        conversations=served,
        hidden_states=served,
        num_aux_layers=len(served.manifest.taps),
        parallel_dims=ParallelDims(),
        device=target.kernels.device,
    )
    live = _open(order.live, source)
    before = _live_counts(live, target, loader, order.suffix_threshold)

    start = live
    with suppress(ForedraftError):  # a damaged candidate must not fail every round
        start = _open(order.candidate, source) or live
    torch.manual_seed(order.seed)
    if start:
        answer_counts = served.token_counts(source.spec.vocabulary, once_per_answer=True)
        trainable = _resumed(follow_traffic(start, target, answer_counts), target)
    else:
        trainable = _new_drafter(source, target, served)
    provenance = _provenance(start, source, served)

    def save() -> None:
        save_drafter(folder, *trainable.export(), provenance)

    after = _train(trainable, loader, order, source, batch_tokens, folder, save)
    verdict = Verdict(
        before=statistics.acceptance_length(before),
        after=statistics.acceptance_length(after),
        gain_interval=statistics.gain_interval(before, after),
        held_out=len(after),
        learnt_tokens=served.new_answer_tokens,
        learnt_through=served.last_serial,
    )
    write_json(folder / VERDICT, verdict.model_dump(mode="json"))


def new_drafter_aux_layers(source: TargetSource) -> tuple[int, ...]:
    """Those that a first drafter for this target will read."""
    return method_config_of(DEFAULT_METHOD, {}).prepare(source)


def lookup_counts(batches: Iterable[Batch], lookup: Lookup | None) -> list[tuple[int, int]]:
    """`replay_conversations` for the lookup alone. With none, it is for plain decoding."""
    counts = []
    for batch in batches:
        chains = []
        masks = batch.mask.split(batch.lengths)
        for tokens, mask in zip(batch.next_tokens.split(batch.lengths), masks, strict=True):
            chains += _lookup_chains(tokens.tolist(), mask.tolist(), lookup)
        emitted: dict[int, list[int]] = {}  # by conversation
        for each in replay_passes(batch, torch.tensor(chains).T):
            emitted.setdefault(each.conversation, []).append(each.emitted)
        counts += [(sum(by_pass), len(by_pass)) for by_pass in emitted.values()]
    return counts


def _lookup_chains(tokens: list[int], mask: list[bool], lookup: Lookup | None) -> list[list[int]]:
    """The chain that follows each token of the answer, padded with a token that never matches."""
    if lookup is None:
        return [[-1] * _DEPTH] * sum(mask)
    chains = []
    for token, is_answer in zip(tokens, mask, strict=True):
        match = lookup.extend(0, [token])
        if not is_answer:
            continue
        chain: list[int] = []
        while len(chain) < _DEPTH and (suggestion := lookup.suggest(match)):
            chain.append(suggestion[0])
            match = lookup.advance(match, suggestion[0])
        chains.append(chain + [-1] * (_DEPTH - len(chain)))
    lookup.reset(0)
    return chains


def _open(folder: Path, source: TargetSource) -> DrafterCheckpoint | None:
    return open_checkpoint(folder, source, Overrides()) if holds_drafter(folder) else None


def _live_counts(
    live: DrafterCheckpoint | None,
    target: EmbeddingAndHead,
    loader: BatchLoader,
    suffix_threshold: int | None,
) -> list[tuple[int, int]]:
    if live is None:
        lookup = new_lookup(suffix_threshold) if suffix_threshold else None
        return lookup_counts(loader.held_out(), lookup)
    trainable = _resumed(live, target)
    return replay_conversations(
        trainable, loader.held_out(), min(_DEPTH, trainable.max_depth or _DEPTH)
    )


def _resumed(checkpoint: DrafterCheckpoint, target: EmbeddingAndHead) -> TrainableDrafter:
    options = {}
    # Another trainer's hidden states were never drawn toward the target's, and need not be.
    is_foreign = provenance_for(checkpoint).max_trained_length is None
    if is_foreign and "feature_loss" in checkpoint.objective.model_fields:
        options["feature_loss"] = 0.0
    return checkpoint.trainable(target, checkpoint.objective.parse(options))


def _new_drafter(
    source: TargetSource, target: EmbeddingAndHead, served: ServedConversations
) -> TrainableDrafter:
    on_cpu = source.device.type == "cpu"
    size = None if on_cpu else min(_GPU_VOCABULARY, source.spec.vocabulary)
    options = method_config_of(
        DEFAULT_METHOD, {"taps": served.manifest.taps, "draft_vocab_size": size}
    )
    if on_cpu and isinstance(options, Sizing):
        options = options.slim()
    return options.trainable(source, target, served.token_counts(source.spec.vocabulary))


def _provenance(
    start: DrafterCheckpoint | None, source: TargetSource, served: ServedConversations
) -> Provenance:
    inherited = provenance_for(start) if start else None
    longest: int | None = int(served.lengths[served.training].max())
    if inherited:  # for another trainer's drafter, it stays unknown
        earlier = inherited.max_trained_length
        longest = None if earlier is None else max(earlier, longest or 0)
    return Provenance(
        method=inherited.method if inherited else DEFAULT_METHOD,
        taps=served.manifest.taps,
        target=source.spec.name,
        target_commit=source.snapshot.revision if source.snapshot else None,
        target_fingerprint=served.manifest.target_fingerprint,
        target_sample=source.weight_sample,
        max_trained_length=longest,
        chat_template_kwargs=inherited.chat_template_kwargs if inherited else {},
    )


def _train(
    trainable: TrainableDrafter,
    loader: BatchLoader,
    order: Order,
    source: TargetSource,
    batch_tokens: int,
    folder: Path,
    save: Callable[[], None],
) -> list[tuple[int, int]]:
    """Train, save, and return the candidate's counts on the held-out conversations."""
    rate = _FINE_TUNING_RATE if trainable.pretrained else _NEW_DRAFTER_RATE
    rate *= min(1, _FULL_RATE_WIDTH / source.spec.shape.width)
    # The source has the repeats in its one epoch. A round is never resumed, so it saves no state.
    options = TrainingConfig(epochs=1, eval_depth=_DEPTH, save_steps=sys.maxsize)
    # With every check counted as done, only the last weights are evaluated. Choosing the best of
    # several would flatter the comparison.
    progress = Progress(settings={}, batch_tokens=batch_tokens, checked=1.0)
    dims = loader.parallel_dims
    Trainer(
        trainable=trainable,
        learner=Learner(trainable, options, dims, fsdp=False, device=loader.device),
        loader=loader,
        options=options,
        progress=progress,
        peak_learning_rate=order.rate_scale * (order.learning_rate or rate),
        seed=order.seed,
        folder=RunFolder(folder),
        parallel_dims=dims,
        clock=Clock(),
        save_drafter=save,
    ).run()
    return progress.best_counts
