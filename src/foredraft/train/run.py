"""A whole training run, from a target's name to a saved drafter."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack

import numpy as np

from foredraft.core.errors import ForedraftError
from foredraft.core.keywords import TrainKeywords
from foredraft.core.python_api import python_api
from foredraft.data.features.feature_set import FeatureSet
from foredraft.datagen.clock import Clock
from foredraft.datagen.options import with_recipe
from foredraft.datagen.size import SizeEstimate, check_room
from foredraft.datagen.storage.lock import check_writable, claimed
from foredraft.distributed.world import distributed_world
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.checkpoint.cache import cache_folder
from foredraft.methods.checkpoint.provenance import Provenance
from foredraft.methods.checkpoint.store import save_drafter
from foredraft.train import statistics
from foredraft.train.checkpoint import Progress, load_checkpoint
from foredraft.train.config import RunConfig
from foredraft.train.dry_run.needs import Needs
from foredraft.train.dry_run.run import needs_elsewhere, needs_here
from foredraft.train.folder import RunFolder
from foredraft.train.forecast import report_budget, time_target
from foredraft.train.learner import Learner
from foredraft.train.loader import BatchLoader
from foredraft.train.memory import check_training_fits, smallest_trainable
from foredraft.train.output import output_folder
from foredraft.train.plan import Plan
from foredraft.train.record import Figures, RunRecord
from foredraft.train.released import check_released_vocabulary
from foredraft.train.resume import find_start
from foredraft.train.sanity.check import MAX_JUDGED_TOKENS, check_features
from foredraft.train.sources.generated import GeneratedSource
from foredraft.train.sources.stored import StoredSource
from foredraft.train.trainer import Trainer

log = logging.getLogger(__name__)

# The default peak learning rates. For a wider target than this, they fall in proportion.
_NEW_DRAFTER_RATE = 1e-3
_FINE_TUNING_RATE = 1e-4
_FULL_RATE_WIDTH = 1024
# More than the sanity check judges, since only answers' tokens are scored.
_SANITY_BATCH_TOKENS = 4 * MAX_JUDGED_TOKENS
_NOT_INPUTS_OF_CONVERSATIONS = ("warm_start", "draft_vocab")


@dataclass(frozen=True)
class TrainResult:
    """Where `train_drafter` saved the drafter, how good it is, and what it was trained on."""

    folder: Path
    acceptance_length: float  # of the saved drafter, on held-out prompts
    depth: int  # of the chain that gave it
    steps: int
    conversations: int  # trained on
    answer_tokens: int  # in those
    held_out_conversations: int
    skipped: dict[str, int]  # records, by reason
    seconds: float
    own_answers: bool = True  # whether the held-out answers are the target's, as in decoding
    needs: Needs | None = None  # for a dry run, which fills in nothing else
    interval: tuple[float, float] | None = None  # at 95%. None with too few held-out answers
    before: float | None = None  # a warm start's acceptance length, on the same answers
    gain_interval: tuple[float, float] | None = None  # at 95%, of the rise from that
    epochs: float | None = None
    more_would_help: Literal["data", "time"] | None = None
    held_out_prompts: Path | None = None  # a file for `bench`, if the prompts were the user's


@python_api
def train_drafter(
    target: str | Path, out: str | Path | None = None, **keywords: Unpack[TrainKeywords]
) -> TrainResult:
    """Train a drafter for `target`, a folder or a hub id, and save it in the folder `out`.

    Without `out`, it goes to the user's cache, where `drafter="auto"` finds it.
    `keywords` are the flags of `foredraft train`, such as `minutes=30` or `data="prompts.jsonl"`.
    Calling it again with the same ones goes on from the last checkpoint.
    """
    clock = Clock()
    options = with_recipe(keywords)
    config = RunConfig.parse(str(target), options)
    as_given = options | {"out": out}
    if config.training.plan_for:
        planned = cache_folder() if out is None else output_folder(out, config)
        return _dry_run_result(planned, needs_elsewhere(config, planned, as_given), clock)
    with distributed_world(config.device.device) as world:
        folder = RunFolder(output_folder(out, config))
        plan = Plan(config, folder.path, world)
        start = plan.parallel_dims.run_on_first_rank(lambda: find_start(plan, folder))
        if isinstance(start, RunRecord):
            log.info("This run has finished already; pass --overwrite to run it again.")
            result = TrainResult(folder.path, **start.result.model_dump())
        elif config.training.dry_run:
            return _dry_run_result(folder.path, needs_here(plan, as_given, clock), clock)
        else:
            result = _run(plan, folder, start, clock)
        return replace(result, held_out_prompts=folder.held_out_prompts)


def _dry_run_result(folder: Path, needs: Needs, clock: Clock) -> TrainResult:
    return TrainResult(
        folder=folder,
        acceptance_length=0.0,
        depth=0,
        steps=0,
        conversations=0,
        answer_tokens=0,
        held_out_conversations=0,
        skipped={},
        seconds=clock.now(),
        needs=needs,
    )


def _run(plan: Plan, folder: RunFolder, resumed: Progress | None, clock: Clock) -> TrainResult:
    """Prepare the conversations, train on them, and record the result."""
    on_first_rank = plan.parallel_dims.run_on_first_rank
    size = None if resumed else _checked_size(plan, folder)
    inputs = on_first_rank(lambda: plan.inputs)
    commits = on_first_rank(lambda: plan.commits)
    on_first_rank(lambda: check_writable(folder.work))  # before the target is loaded
    on_first_rank(plan.review_engines)
    plan.data.check_ready(plan.drafter.needs_final_state)
    if size and isinstance(plan.data, GeneratedSource):
        _look_ahead(plan, plan.data, size, clock)
    with claimed(folder.work, plan.parallel_dims):
        if resumed:
            inputs = resumed.inputs | inputs  # it may know inputs that are no longer at hand
            conversations = plan.data.open_conversations(folder)
            clock.earlier = resumed.seconds
        else:
            assert size
            on_first_rank(folder.begin)
            digests = {
                name: digest
                for name, digest in inputs.items()
                if name not in _NOT_INPUTS_OF_CONVERSATIONS
            }
            conversations = plan.data.prepare_conversations(folder, digests, size, clock)
        result = _train(plan, inputs, conversations, resumed, folder, clock)
        figures = Figures.model_validate(result, from_attributes=True)
        if conversations.manifest.settings.get("data"):  # the prompts are the user's
            image_token = getattr(plan.target_source.config.whole, "image_token_id", None)
            on_first_rank(lambda: folder.save_held_out_prompts(conversations, image_token))
        on_first_rank(lambda: folder.finish(plan.settings, inputs, commits, figures))
    on_first_rank(folder.remove_work)
    return result


def _checked_size(plan: Plan, folder: RunFolder) -> SizeEstimate:
    """The size of the data. A run that is not timed writes all of it, so that must fit the disk."""
    if plan.config.training.seconds:
        return plan.data.estimate_size(counting=False)
    size = plan.data.estimate_size(counting=True)
    needed = plan.data.disk_bytes(size)
    budget_gb = plan.config.data.disk_gb
    plan.parallel_dims.run_on_first_rank(
        lambda: check_room(folder.data, needed, budget_gb, "pass --features online")
    )
    return size


def _look_ahead(plan: Plan, data: GeneratedSource, size: SizeEstimate, clock: Clock) -> None:
    """Before the slow writing, check that training will fit, and say what the budget buys."""
    if plan.target_source.device.type == "cpu":
        check_training_fits(plan, smallest_trainable(plan))
    if plan.config.training.seconds and plan.config.data.answers == "target":
        num_requests = data.collector.write_batch.num_requests(round(size.tokens_per_record))
        speed = time_target(data.collector.target, num_requests)
        seconds_per_record = speed.seconds_per_record(size) / plan.parallel_dims.data_parallel.size
        if plan.parallel_dims.world.is_first_rank:
            report_budget(plan.config.training, size, seconds_per_record, clock.now())


def _train(
    plan: Plan,
    inputs: dict[str, str],
    conversations: FeatureSet,
    resumed: Progress | None,
    folder: RunFolder,
    clock: Clock,
) -> TrainResult:
    config = plan.config
    _check_enough_conversations(plan, conversations)
    provenance = _provenance(plan, conversations)
    token_counts = conversations.token_counts(plan.target_source.spec.vocabulary)
    answer_tokens = int(token_counts.sum())
    _log_data(conversations, answer_tokens)
    loader = _make_loader(plan, conversations, folder)

    progress = resumed or Progress(
        settings={},
        batch_tokens=plan.batch_tokens,
        data=conversations.digest,
        fits_engines=True,
        slim=plan.slim,
    )
    trainable = plan.trainable(token_counts, resumed)
    check_training_fits(plan, trainable)
    if resumed and not resumed.inputs:
        plan.parallel_dims.run_on_first_rank(
            lambda: check_released_vocabulary(trainable, resumed, folder)
        )
    learner = Learner(
        trainable, config.training, plan.parallel_dims, config.parallel.fsdp, loader.device
    )
    progress.settings = plan.settings
    progress.inputs = inputs
    if resumed:
        load_checkpoint(folder.checkpoint, resumed, learner)
        log.info("Going on from step %d, with %.1f minutes used.", resumed.step, clock.earlier / 60)

    def save() -> None:
        with folder.replacing_drafter():
            save_drafter(folder.path, *trainable.export(), provenance)

    trainer = Trainer(
        trainable=trainable,
        learner=learner,
        loader=loader,
        options=config.training,
        progress=progress,
        peak_learning_rate=_peak_learning_rate(plan, trainable),
        seed=config.data.seed,
        folder=folder,
        parallel_dims=plan.parallel_dims,
        clock=clock,
        save_drafter=save,
    )
    trainer.run()
    epochs = progress.epoch + progress.cursor / len(conversations.training)
    before = progress.counts_before
    return TrainResult(
        folder=folder.path,
        acceptance_length=progress.best,
        depth=trainer.eval_depth,
        steps=progress.step,
        conversations=len(conversations.training),
        answer_tokens=answer_tokens,
        held_out_conversations=len(conversations.held_out),
        skipped=conversations.manifest.skipped,
        seconds=clock.now(),
        own_answers=conversations.manifest.own_held_out,
        interval=statistics.interval(progress.best_counts),
        before=statistics.acceptance_length(before) if before else None,
        gain_interval=statistics.gain_interval(before, progress.best_counts),
        epochs=epochs,
        more_would_help=statistics.more_would_help(
            answer_tokens, epochs, progress.ended_at_its_best
        ),
    )


def _check_enough_conversations(plan: Plan, conversations: FeatureSet) -> None:
    if len(conversations.training):
        return
    ran_out_of_time = plan.config.training.seconds and not isinstance(plan.data, StoredSource)
    fix = "raise --minutes" if ran_out_of_time else "give more rows"
    raise ForedraftError(f"too few answers were written to hold one out and train; {fix}")


def _provenance(plan: Plan, conversations: FeatureSet) -> Provenance:
    snapshot = plan.target_source.snapshot
    return Provenance(
        method=plan.drafter.method,
        taps=plan.drafter.aux_layers,
        target=plan.target_source.spec.name,
        target_commit=snapshot.revision if snapshot else None,
        target_fingerprint=plan.data.target_fingerprint,
        target_sample=plan.target_source.weight_sample if plan.target_source.has_weights else None,
        max_trained_length=int(conversations.lengths[conversations.training].max()),
        chat_template_kwargs=conversations.manifest.settings.get("chat_template_kwargs", {}),
    )


def _make_loader(plan: Plan, conversations: FeatureSet, folder: RunFolder) -> BatchLoader:
    """Hidden states that were made elsewhere must pass the sanity check first."""
    loader = BatchLoader(
        conversations=conversations,
        hidden_states=plan.data.hidden_states(conversations, plan.drafter.needs_final_state),
        num_aux_layers=len(plan.drafter.aux_layers),
        parallel_dims=plan.parallel_dims,
        device=plan.data.embedding_and_head.kernels.device,
    )
    if not plan.data.runs_target:
        _check_hidden_states(plan, conversations, loader, folder)
    return loader


def _check_hidden_states(
    plan: Plan, conversations: FeatureSet, loader: BatchLoader, folder: RunFolder
) -> None:
    """The check gets a batch of its own, which is large enough whatever the steps' size."""
    batch = None
    # Rank 0's whole context-parallel group fetches, since a streamed fetch is a collective.
    if plan.parallel_dims.drafter_data_parallel.is_first_rank:
        order = np.random.default_rng(plan.config.data.seed).permutation(conversations.training)
        with closing(loader.batches(order, _SANITY_BATCH_TOKENS)) as batches:
            batch = next(batches, None)

    def check() -> bool:
        return batch is not None and check_features(
            batch,
            plan.data.embedding_and_head,
            plan.drafter.aux_layers,
            folder.path,
            raises=not plan.config.training.ignore_sanity,
            quantized=conversations.manifest.storage == "int8",
        )

    if not plan.parallel_dims.run_on_first_rank(check):
        raise ForedraftError("no conversation's features could be fetched; check their source")


def _peak_learning_rate(plan: Plan, trainable: TrainableDrafter) -> float:
    if plan.config.training.learning_rate:
        return plan.config.training.learning_rate
    rate = _FINE_TUNING_RATE if trainable.pretrained else _NEW_DRAFTER_RATE
    return rate * min(1, _FULL_RATE_WIDTH / plan.target_source.spec.shape.width)


def _log_data(conversations: FeatureSet, answer_tokens: int) -> None:
    skipped = [f"{count} {reason}" for reason, count in conversations.manifest.skipped.items()]
    log.info(
        "%d conversations (%d answer tokens) to train on and %d held out. Rows skipped: %s.",
        len(conversations.training),
        answer_tokens,
        len(conversations.held_out),
        ", ".join(skipped) or "none",
    )
