"""From a target's name to a saved drafter."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.core.keywords import TrainKeywords
from foredraft.core.python_api import python_api
from foredraft.data.features.feature_set import FeatureSet
from foredraft.datagen.clock import Clock
from foredraft.datagen.options import with_recipe
from foredraft.datagen.size import SizeEstimate, check_room
from foredraft.datagen.storage.lock import claimed
from foredraft.distributed.world import distributed_world
from foredraft.methods.checkpoint.provenance import Provenance
from foredraft.methods.checkpoint.store import save_drafter
from foredraft.train.checkpoint import Progress, load_checkpoint
from foredraft.train.dry_run import Needs, measure_needs
from foredraft.train.folder import RunFolder
from foredraft.train.learner import Learner
from foredraft.train.loader import BatchLoader
from foredraft.train.plan import Given, Plan
from foredraft.train.record import Figures, RunRecord
from foredraft.train.resume import check_released_vocabulary, find_start
from foredraft.train.sanity import check
from foredraft.train.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    acceptance_length: float  # of the saved drafter, on held-out prompts
    depth: int  # of the chain that gave it
    steps: int
    conversations: int  # trained on
    answer_tokens: int  # in those
    held_out_conversations: int
    skipped: dict[str, int]  # rows, by reason
    seconds: float
    own_answers: bool = True  # whether the held-out answers are the target's, as in decoding
    needs: Needs | None = None  # for a dry run, which fills in nothing else


@python_api
def train_drafter(
    target: str | Path, out: str | Path, **keywords: Unpack[TrainKeywords]
) -> TrainResult:
    """Train a drafter for `target`, a folder or a hub id, and save it in the folder `out`.

    `keywords` are the flags of `foredraft train`, such as `minutes=30` or `data="prompts.jsonl"`.
    Calling it again with the same ones goes on from the last checkpoint.
    """
    clock, folder, given = Clock(), RunFolder(user_path(out)), Given.parse(with_recipe(keywords))
    with distributed_world(given.device_config.device) as world:
        plan, run = Plan(target, folder.path, given, world), given.training
        start = plan.ranks.run_on_first_rank(lambda: find_start(plan, folder))
        if isinstance(start, RunRecord):
            log.info("This run has finished already; pass --overwrite to run it again.")
            return TrainResult(folder.path, **start.result.model_dump())
        progress = None if run.dry_run else start
        size = None
        if not plan.manifest and not progress:
            counting = run.dry_run or not run.seconds
            size = plan.collector.size(plan.limit, counting, least=2)
        if run.dry_run:
            needs = measure_needs(plan, size, clock)
            return TrainResult(folder.path, 0.0, 0, 0, 0, 0, 0, {}, clock.now(), needs=needs)
        if size and not run.seconds:
            needed, fix = size.bytes(plan.collector.manifest), "pass --features online"
            plan.ranks.run_on_first_rank(
                lambda: check_room(folder.data, needed, given.data.disk_gb, fix)
            )

        inputs = plan.ranks.run_on_first_rank(lambda: plan.inputs)
        if progress:  # it may know inputs that are no longer at hand
            inputs = progress.inputs | inputs
        with claimed(folder.work, plan.ranks):
            if not progress:
                plan.ranks.run_on_first_rank(folder.begin)
            stored = _conversations(plan, folder, inputs, size, clock)
            clock.earlier = progress.seconds if progress else clock.earlier
            result = _train(plan, inputs, stored, progress, folder, clock)
            figures = Figures.model_validate(result, from_attributes=True)
            plan.ranks.run_on_first_rank(lambda: folder.finish(plan.settings, inputs, figures))
        plan.ranks.run_on_first_rank(folder.remove_work)
    return result


def _conversations(
    plan: Plan, folder: RunFolder, inputs: dict[str, str], size: SizeEstimate | None, clock: Clock
) -> FeatureSet:
    """`size` is None for a run that is past writing them."""
    if plan.manifest:
        return plan.feature_set
    if size is None:
        return folder.conversations()
    run, collector, limit = plan.given.training, plan.collector, plan.limit
    # Neither of these decides a conversation.
    made_from = {k: v for k, v in inputs.items() if k not in ("warm_start", "draft_vocab")}
    begun = plan.ranks.run_on_first_rank(
        lambda: collector.resume(folder.data, made_from, limit, run.overwrite)
    )
    clock.earlier = begun.manifest.seconds

    def until() -> float | None:
        share, loading = plan.given.training.write_share, clock.now() - clock.earlier
        return run.seconds and share * run.seconds + (1 - share) * loading

    collector.fill(folder.data, begun, clock, limit, size.records, until)
    return FeatureSet(folder.data, begun.manifest)


def _train(
    plan: Plan,
    inputs: dict[str, str],
    stored: FeatureSet,
    resumed: Progress | None,
    folder: RunFolder,
    clock: Clock,
) -> TrainResult:
    given, ranks, spec, fingerprint = plan.given, plan.ranks, plan.source.spec, plan.fingerprint
    if not len(stored.training):
        fix = (
            "raise --minutes" if given.training.seconds and not plan.manifest else "give more rows"
        )
        raise ForedraftError(f"too few answers were written to hold one out and train; {fix}")
    counts = stored.token_counts(spec.vocabulary)
    _report(stored, int(counts.sum()))
    device = plan.ends.kernels.device
    feed = BatchLoader(stored, plan.features(stored), len(plan.aux_layers), ranks, device)
    if plan.foreign:
        _check_features(plan, feed, folder.path)

    fits_engines = resumed.fits_engines if resumed else True
    trainable = plan.trainable(counts, fits_engines)
    if resumed and not resumed.inputs:
        plan.ranks.run_on_first_rank(lambda: check_released_vocabulary(trainable, resumed, folder))
    learner = Learner(trainable, given.training, ranks, given.parallelism.fsdp, device)
    progress = resumed or Progress(settings={}, batch_tokens=plan.batch_tokens, data=stored.digest)
    progress.settings = plan.settings
    progress.inputs = inputs
    progress.fits_engines = fits_engines
    if resumed:
        load_checkpoint(folder.checkpoint, resumed, learner)
        log.info("Going on from step %d, with %.1f minutes used.", resumed.step, clock.earlier / 60)
    provenance = Provenance(
        method=plan.method,
        taps=plan.aux_layers,
        target=spec.name,
        target_fingerprint=fingerprint,
        max_trained_length=int(stored.lengths[stored.training].max()),
        chat_template_kwargs=stored.manifest.settings.get("chat_template_kwargs", {}),
    )

    def save() -> None:
        with folder.replacing_drafter():
            save_drafter(folder.path, *trainable.export(), provenance)

    usual = (1e-4 if trainable.pretrained else 1e-3) * min(1, 1024 / spec.shape.width)
    rate, seed = given.training.learning_rate or usual, given.data.seed
    fit = Trainer(
        trainable, learner, feed, given.training, progress, rate, seed, folder, ranks, clock, save
    )
    fit.run()
    return TrainResult(
        folder=folder.path,
        acceptance_length=progress.best,
        depth=fit.depth,
        steps=progress.step,
        conversations=len(stored.training),
        answer_tokens=int(counts.sum()),
        held_out_conversations=len(stored.held_out),
        skipped=stored.manifest.skipped,
        seconds=clock.now(),
        own_answers=stored.manifest.own_held_out,
    )


def _check_features(plan: Plan, feed: BatchLoader, folder: Path) -> None:
    """On a first batch of its own, which is large enough to judge whatever the steps' size."""
    stops, rounded = not plan.given.training.ignore_sanity, feed.stored.manifest.storage == "int8"
    first = np.random.default_rng(plan.given.data.seed).permutation(feed.stored.training)
    batch = None
    if (
        plan.ranks.drafter_data_parallel.is_first_rank
    ):  # all of rank 0's team, which may fetch together
        with closing(feed.batches(first, 4 * check.MAX_JUDGED_TOKENS)) as batches:
            batch = next(batches, None)

    given = plan.ends, plan.aux_layers, folder, stops, rounded
    if not plan.ranks.run_on_first_rank(
        lambda: batch is not None and check.check_features(batch, *given)
    ):
        raise ForedraftError("no conversation's features could be fetched; check their source")


def _report(stored: FeatureSet, answer_tokens: int) -> None:
    skipped = ", ".join(f"{n} {why}" for why, n in stored.manifest.skipped.items()) or "none"
    log.info(
        "%d conversations (%d answer tokens) to train on and %d held out. Rows skipped: %s.",
        *(len(stored.training), answer_tokens, len(stored.held_out), skipped),
    )
