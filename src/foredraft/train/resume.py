"""Whether the work in a run's folder is the work that is asked for, and where it goes on from."""

import logging

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.data.features.feature_set import FeatureSet, shard_files
from foredraft.datagen.storage.identity import Identity
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.ownership import check_descriptions, holds_a_drafter
from foredraft.nn.weights import SINGLE, open_file
from foredraft.train.checkpoint import Progress
from foredraft.train.folder import RunFolder
from foredraft.train.plan import Plan
from foredraft.train.record import RunRecord, drafter_lost_error
from foredraft.train.released import check_released_record, released_conversations_difference
from foredraft.train.sources.collected import CollectedSource
from foredraft.train.sources.stored import StoredSource

log = logging.getLogger(__name__)

# An unfinished run may go on with other values of these, so that one that diverged is not lost.
_ADJUSTABLE = ("learning_rate", "clip")


def find_start(plan: Plan, folder: RunFolder) -> RunRecord | Progress | None:
    """The record of this very run if it has finished, its checkpoint's progress, or None.

    Other work in the folder is refused, unless the run may overwrite it.
    """
    options = plan.config.training
    _check_data_lies_elsewhere(plan, folder)
    folder.check_ownership()
    if folder.record.exists() and not options.overwrite:
        record = RunRecord.read(folder.record)
        _check_finished_run(plan, folder, record)
        _warn_if_data_is_gone(plan)
        if not options.dry_run:
            folder.remove_work()  # a kill may have come just after the record was written
        return record
    if folder.has_drafter:
        if not options.overwrite:
            _check_drafter_is_the_unfinished_runs(folder)
        check_descriptions(folder.path)
    return _find_progress(plan, folder)


def _find_progress(plan: Plan, folder: RunFolder) -> Progress | None:
    overwrite = plan.config.training.overwrite
    progress = None if folder.record.exists() else Progress.read(folder.checkpoint)
    if progress is None:
        # A run on a feature set writes no conversations, so any that are here are another run's.
        if isinstance(plan.data, StoredSource) and shard_files(folder.data) and not overwrite:
            raise _other_run_error(folder, "other data")
        return None
    try:
        _check_unfinished_run(plan, folder, progress)
    except ForedraftError:
        if overwrite:
            return None
        raise
    _warn_if_data_is_gone(plan)
    if progress.best and not _has_best_drafter(folder):
        log.warning("The best drafter so far is gone from %s; the next replaces it.", folder.path)
        progress.best = 0.0
    return progress


def _check_data_lies_elsewhere(plan: Plan, folder: RunFolder) -> None:
    data = plan.config.data_folder
    if data and data.resolve().is_relative_to(folder.work.resolve()):
        raise ForedraftError(
            f"--data {data} lies in {folder.work}, which is deleted when the run ends; "
            "move it, or give another --out"
        )


def _warn_if_data_is_gone(plan: Plan) -> None:
    if "data" in plan.inputs or not isinstance(plan.data, CollectedSource):
        return
    name = plan.data.collector.data
    if name is not None:
        log.warning("%s cannot be read, so only its name was compared.", name)


def _check_drafter_is_the_unfinished_runs(folder: RunFolder) -> None:
    if not folder.has_begun:
        raise holds_a_drafter(folder.path)
    if folder.weights_were_swapped():
        raise ForedraftError(
            f"{folder.path / SINGLE} has changed since the unfinished run saved it; "
            "restore it, move it away, or pass --overwrite"
        )


def _check_finished_run(plan: Plan, folder: RunFolder, record: RunRecord) -> None:
    """It must be the run that is asked for, and its drafter must be as the run left it."""
    asked = Identity(plan.settings, plan.inputs)
    difference = Identity(record.settings, record.inputs).difference(asked)
    if difference:
        raise holds_a_drafter(folder.path, f", trained with {difference}")
    for name in (CONFIG, SINGLE):
        path = folder.path / name
        if not path.exists():
            raise drafter_lost_error(path, "is gone")
        if name in record.files and record.files[name] != digest_file(path):
            raise drafter_lost_error(path, "has changed")
    if not record.inputs:
        check_released_record(plan, folder, record)


def _check_unfinished_run(plan: Plan, folder: RunFolder, progress: Progress) -> None:
    """It must be the run that is asked for, and have the conversations that it trained on."""
    asked = Identity(plan.settings, plan.inputs)
    difference = Identity(progress.settings, progress.inputs).difference(asked, _ADJUSTABLE)
    if difference:
        raise _other_run_error(folder, difference)
    conversations = plan.data.open_conversations(folder)
    difference = _conversations_difference(plan, conversations, progress)
    if difference:
        raise _other_run_error(folder, difference)
    steps = plan.config.training.steps
    if progress.cursor >= len(conversations.training) or (steps and progress.step > steps):
        raise ForedraftError(
            f"{folder.checkpoint} is at a step or a conversation that its run does not have; "
            "delete it to start again"
        )


def _conversations_difference(
    plan: Plan, conversations: FeatureSet, progress: Progress
) -> str | None:
    """How the checkpoint's conversations differ from these, in words that follow "a run with"."""
    changed = progress.data != conversations.digest
    if isinstance(plan.data, StoredSource):
        return "other data" if changed else None
    if changed:
        return f"other conversations than {conversations.folder} has"
    aux_layers = conversations.manifest.taps
    if aux_layers != plan.drafter.aux_layers:
        return f"--taps {' '.join(map(str, aux_layers))}"
    if not progress.inputs:
        return released_conversations_difference(plan, conversations)
    return None


def _other_run_error(folder: RunFolder, difference: str) -> ForedraftError:
    return ForedraftError(
        f"--out {folder.path} holds an unfinished run with {difference}; match that to go "
        "on with it, give another folder, or pass --overwrite"
    )


def _has_best_drafter(folder: RunFolder) -> bool:
    if not (folder.path / CONFIG).exists() or folder.weights_were_swapped():
        return False
    try:
        return bool(open_file(folder.path / SINGLE))
    except ForedraftError:  # it is missing or cut short
        return False
