"""Whether the work in a run's folder is the work that is asked for, and where it goes on from."""

import logging
from pathlib import Path

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.data.features.feature_set import FeatureSet, shard_files
from foredraft.datagen.storage import released
from foredraft.datagen.storage.identity import Identity
from foredraft.distributed.group import SINGLE_RANK
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.checkpoint.files import CONFIG, DrafterFiles
from foredraft.methods.checkpoint.ownership import check_descriptions, holds_a_drafter
from foredraft.methods.checkpoint.provenance import provenance_of
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.nn.weights import SINGLE, open_file
from foredraft.train.checkpoint import Progress
from foredraft.train.folder import RunFolder
from foredraft.train.plan import Plan
from foredraft.train.record import RunRecord

log = logging.getLogger(__name__)

_ADJUSTABLE = ("learning_rate", "clip")  # so that a run that diverged can go on


def find_start(plan: Plan, folder: RunFolder) -> RunRecord | Progress | None:
    """The record of this very run if it has finished, its checkpoint's progress, or None.

    Other work in the folder is refused, unless the run may overwrite it.
    """
    run = plan.given.training
    _check_data_lies_elsewhere(plan, folder)
    folder.check_ownership()
    if folder.record.exists() and not run.overwrite:
        record = RunRecord.read(folder.record)
        _check_finished_run(plan, folder, record)
        _warn_if_data_is_gone(plan)
        if not run.dry_run:
            folder.remove_work()  # a kill may have come just after the record was written
        return record
    if folder.has_drafter and not run.overwrite:
        if not folder.has_begun:
            raise holds_a_drafter(folder.path)
        if folder.weights_were_swapped():
            raise ForedraftError(
                f"{folder.path / SINGLE} has changed since the unfinished run saved it; "
                "restore it, move it away, or pass --overwrite"
            )
    if folder.has_drafter:
        check_descriptions(folder.path)
    progress = None if folder.record.exists() else Progress.read(folder.checkpoint)
    if progress is None:
        if plan.manifest and shard_files(folder.data) and not run.overwrite:
            raise _other_run(folder, "other data")
        return None
    try:
        _check_unfinished_run(plan, folder, progress)
    except ForedraftError:
        if run.overwrite:
            return None
        raise
    _warn_if_data_is_gone(plan)
    if progress.best and not _has_best_drafter(folder):
        log.warning("The best drafter so far is gone from %s; the next replaces it.", folder.path)
        progress.best = 0.0
    return progress


def check_released_vocabulary(
    trainable: TrainableDrafter, progress: Progress, folder: RunFolder
) -> None:
    """A checkpoint of release 0.1.0 has no digest of a warm start or of --draft-vocab.

    Its head would guess other tokens under another vocabulary, so the saved drafter's must match.
    """
    if not progress.best:
        return
    saved = {tensor.name: tensor for tensor in open_file(folder.path / SINGLE)}
    exported = trainable.export()[1]
    stored_map = saved["d2t"].read().tolist() if "d2t" in saved else None
    if stored_map != (exported["d2t"].tolist() if "d2t" in exported else None):
        raise ForedraftError(
            f"--out {folder.path} holds an unfinished run with another draft vocabulary; match its "
            f"--warm-start or --draft-vocab, or delete {folder.checkpoint} to start again"
        )


def _check_data_lies_elsewhere(plan: Plan, folder: RunFolder) -> None:
    if plan.folder and plan.folder.resolve().is_relative_to(folder.work.resolve()):
        raise ForedraftError(
            f"--data {plan.folder} lies in {folder.work}, which is deleted when the run ends; "
            "move it, or give another --out"
        )


def _warn_if_data_is_gone(plan: Plan) -> None:
    if "data" not in plan.inputs and plan.collector.data is not None:
        log.warning("%s cannot be read, so only its name was compared.", plan.collector.data)


def _check_finished_run(plan: Plan, folder: RunFolder, record: RunRecord) -> None:
    asked = Identity(plan.settings, plan.inputs)
    difference = Identity(record.settings, record.inputs).difference(asked)
    if difference:
        raise holds_a_drafter(folder.path, f", trained with {difference}")
    for name in (CONFIG, SINGLE):
        path = folder.path / name
        if not path.exists():
            raise _drafter_lost(path, "is gone")
        if name in record.files and record.files[name] != digest_file(path):
            raise _drafter_lost(path, "has changed")
    if not record.inputs:
        _check_released_record(plan, folder, record)


def _drafter_lost(path: Path, what: str) -> ForedraftError:
    return ForedraftError(
        f"{path} {what} since its run finished; restore it, or pass --overwrite to train again"
    )


def _check_released_record(plan: Plan, folder: RunFolder, record: RunRecord) -> None:
    """Such a record has no digests, and the run's conversations are gone."""
    made = provenance_of(DrafterFiles(folder.path))
    assert made, "check_ownership has found its section"
    if plan.fingerprint and made.target_fingerprint not in (None, plan.fingerprint):
        raise holds_a_drafter(folder.path, ", trained with other target weights")
    if made.method != plan.method:
        raise _drafter_lost(folder.path / CONFIG, "has changed")
    open_drafter(folder.path, plan.source, None)  # it accounts for every tensor
    for name in ("the target", "adapter", "data", "prompts", "warm_start", "draft_vocab"):
        path = plan.settings.get(name)
        if released.modified_since(folder.record, record.settings.get(name), path):
            raise holds_a_drafter(folder.path, f", and {path} has changed since it was trained")
    result = record.result
    conversations = result.conversations + result.held_out_conversations
    if plan.manifest:
        differs = plan.manifest.conversations != conversations
    else:
        differs = _row_count_differs(plan, conversations, sum(result.skipped.values()))
    if differs:
        raise holds_a_drafter(folder.path, ", trained with other data")
    if "data" in plan.inputs:
        log.warning(
            "%s is from an earlier release and has no digest of the data, so not every change "
            "to the rows would show.",
            folder.record,
        )


def _check_unfinished_run(plan: Plan, folder: RunFolder, progress: Progress) -> None:
    asked = Identity(plan.settings, plan.inputs)
    difference = Identity(progress.settings, progress.inputs).difference(asked, _ADJUSTABLE)
    if not difference:
        stored = plan.feature_set if plan.manifest else folder.conversations()
        difference = _conversations_difference(plan, stored, progress)
    if difference:
        raise _other_run(folder, difference)
    steps = plan.given.training.steps
    if progress.cursor >= len(stored.training) or (steps and progress.step > steps):
        raise ForedraftError(
            f"{folder.checkpoint} is at a step or a conversation that its run does not have; "
            "delete it to start again"
        )


def _other_run(folder: RunFolder, difference: str) -> ForedraftError:
    return ForedraftError(
        f"--out {folder.path} holds an unfinished run with {difference}; match that to go "
        "on with it, give another folder, or pass --overwrite"
    )


def _conversations_difference(plan: Plan, stored: FeatureSet, progress: Progress) -> str | None:
    manifest = stored.manifest
    if progress.data != stored.digest:
        return "other data" if plan.manifest else f"other conversations than {stored.folder} has"
    if plan.manifest:
        return None
    if manifest.taps != plan.aux_layers:
        return f"--taps {' '.join(map(str, manifest.taps))}"
    if progress.inputs:
        return None
    # Release 0.1.0 saved this checkpoint, so its conversations are the only evidence.
    if manifest.target_fingerprint not in (None, plan.fingerprint):
        return "other target weights"
    if "data" not in plan.inputs:
        return None
    difference, _ = plan.collector.record_difference(stored, plan.inputs)
    if difference or plan.collector.is_untouched(stored):
        return difference
    skipped = sum(manifest.skipped.values())
    return "other data" if _row_count_differs(plan, len(stored.lengths), skipped) else None


def _row_count_differs(plan: Plan, conversations: int, skipped: int) -> bool:
    if "data" not in plan.inputs:
        return False
    limit = conversations if plan.given.training.seconds else plan.limit  # time may have run out
    return released.record_count_differs(
        plan.collector.tasks(SINGLE_RANK), conversations, skipped, limit
    )


def _has_best_drafter(folder: RunFolder) -> bool:
    if not (folder.path / CONFIG).exists() or folder.weights_were_swapped():
        return False
    try:
        return bool(open_file(folder.path / SINGLE))
    except ForedraftError:  # it is missing or cut short
        return False
