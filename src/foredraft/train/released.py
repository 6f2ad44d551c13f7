"""Whether a run that release 0.1.0 stored is the one that is asked for.

Its records and checkpoints have no digests of their inputs, so other evidence stands in for them.
"""

import logging

from foredraft.core.errors import ForedraftError
from foredraft.data.features.feature_set import FeatureSet
from foredraft.datagen.storage import released
from foredraft.distributed.group import SINGLE_RANK
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.checkpoint.files import CONFIG, DrafterFiles
from foredraft.methods.checkpoint.ownership import holds_a_drafter
from foredraft.methods.checkpoint.provenance import provenance_of
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.nn.weights import SINGLE, open_file
from foredraft.train.checkpoint import Progress
from foredraft.train.folder import RunFolder
from foredraft.train.plan import Plan
from foredraft.train.record import RunRecord, drafter_lost_error
from foredraft.train.sources.collected import CollectedSource
from foredraft.train.sources.stored import StoredSource

log = logging.getLogger(__name__)

_PATH_SETTINGS = ("the target", "adapter", "data", "prompts", "warm_start", "draft_vocab")


def check_released_record(plan: Plan, folder: RunFolder, record: RunRecord) -> None:
    """For a finished run, whose conversations are gone. Its drafter and file times are evidence."""
    provenance = provenance_of(DrafterFiles(folder.path))
    assert provenance, "check_ownership has found its section"
    fingerprint = plan.data.target_fingerprint
    if fingerprint and provenance.target_fingerprint not in (None, fingerprint):
        raise holds_a_drafter(folder.path, ", trained with other target weights")
    if provenance.method != plan.drafter.method:
        raise drafter_lost_error(folder.path / CONFIG, "has changed")
    open_drafter(folder.path, plan.target_source, None)  # it accounts for every tensor
    for name in _PATH_SETTINGS:
        path = plan.settings.get(name)
        if released.modified_since(folder.record, record.settings.get(name), path):
            raise holds_a_drafter(folder.path, f", and {path} has changed since it was trained")

    result = record.result
    num_conversations = result.conversations + result.held_out_conversations
    if _record_count_differs(plan, num_conversations, sum(result.skipped.values())):
        raise holds_a_drafter(folder.path, ", trained with other data")
    if "data" in plan.inputs:
        log.warning(
            "%s is from an earlier release and has no digest of the data, so not every change "
            "to the rows would show.",
            folder.record,
        )


def released_conversations_difference(plan: Plan, conversations: FeatureSet) -> str | None:
    """For an unfinished run, whose conversations are the only evidence of what it was made from.

    The result is in words that follow "a run with".
    """
    assert isinstance(plan.data, CollectedSource)
    manifest = conversations.manifest
    if manifest.target_fingerprint not in (None, plan.data.target_fingerprint):
        return "other target weights"
    if "data" not in plan.inputs:
        return None
    collector = plan.data.collector
    difference, _ = collector.record_difference(conversations, plan.inputs)
    if difference or collector.is_untouched(conversations):
        return difference
    if _record_count_differs(plan, len(conversations.lengths), sum(manifest.skipped.values())):
        return "other data"
    return None


def check_released_vocabulary(
    trainable: TrainableDrafter, progress: Progress, folder: RunFolder
) -> None:
    """For a checkpoint, which has no digest of a warm start or of --draft-vocab.

    Its head would draft other tokens under another vocabulary, so the saved drafter's must match.
    """
    if not progress.best:
        return
    saved = {tensor.name: tensor for tensor in open_file(folder.path / SINGLE)}
    _, exported = trainable.export()
    saved_map = saved["d2t"].read().tolist() if "d2t" in saved else None
    new_map = exported["d2t"].tolist() if "d2t" in exported else None
    if saved_map != new_map:
        raise ForedraftError(
            f"--out {folder.path} holds an unfinished run with another draft vocabulary; match its "
            f"--warm-start or --draft-vocab, or delete {folder.checkpoint} to start again"
        )


def _record_count_differs(plan: Plan, num_conversations: int, num_skipped: int) -> bool:
    """Whether today's data would give other counts than the stored run had."""
    data = plan.data
    if isinstance(data, StoredSource):
        return data.manifest.conversations != num_conversations
    assert isinstance(data, CollectedSource)
    if "data" not in plan.inputs:
        return False
    # A timed run may have run out of time before it reached its limit.
    limit = num_conversations if plan.config.training.seconds else data.record_limit
    tasks = data.collector.tasks(SINGLE_RANK)
    return released.record_count_differs(tasks, num_conversations, num_skipped, limit)
