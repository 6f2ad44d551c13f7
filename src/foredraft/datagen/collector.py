"""Making or resuming a feature set from its data, its target and its settings."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import located
from foredraft.data.chat.template import Chat
from foredraft.data.features.dumps import Dumps
from foredraft.data.features.feature_set import (
    FeatureSet,
    Manifest,
    embedding_fingerprint,
    shard_files,
)
from foredraft.data.features.shards import Storage
from foredraft.data.remote import Server, is_url
from foredraft.datagen.clock import Clock
from foredraft.datagen.fill import FeatureSetWriter
from foredraft.datagen.host_memory import host_memory
from foredraft.datagen.options import DataConfig
from foredraft.datagen.size import SizeEstimate, estimate
from foredraft.datagen.storage import released
from foredraft.datagen.storage.feature_folder import remove_partial_files, remove_shards
from foredraft.datagen.storage.identity import SERVER, Identity
from foredraft.datagen.storage.inputs import data_digest
from foredraft.datagen.storage.partial_answers import (
    PartialAnswers,
    read_partial_answers,
    remove_partial_answers,
)
from foredraft.datagen.storage.stored_records import StoredRecords, find_stored_records
from foredraft.datagen.tasks import Origins, Tasks
from foredraft.datagen.write_batch import WriteBatch, choose_write_batch
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.digests import target_digests
from foredraft.targets.interface import Target
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

_WRITTEN_PROMPTS = 1000  # with neither data nor any other limit
# A stored feature set can be resumed with other values of these options.
_MAY_CHANGE = {"max_bad_share", "write_batch_size", "disk_gb", "limit"}


@dataclass(frozen=True)
class OpenFeatureSet:
    """A feature set that is ready to be filled."""

    manifest: Manifest
    done: Origins  # of the records that it has
    partial_answers: PartialAnswers  # of the records that were under way at a stop


@dataclass
class Collector:
    """Stores the conversations that some data gives, with the target's hidden states for them.

    Call `resume` to open a folder, and then `fill`.
    """

    source: TargetSource
    data: str | Dumps | None  # None if the target writes the prompts
    options: DataConfig
    aux_layers: tuple[int, ...]
    stores: bool  # whether hidden states are stored, and not only tokens
    local: bool  # whether the whole target may be loaded
    server: Server | None  # that answers in the target's place
    ranks: ParallelDims

    @cached_property
    def target(self) -> Target:
        """Every rank must ask for it at the same point."""
        if self.source.device.type == "cpu":
            needed = self.source.weight_bytes // self.ranks.tensor_parallel.size
            fix = "or use a smaller or quantised target"
            host_memory(self.ranks.world).require(needed, f"loading {self.source.spec.name}", fix)
        return self.source.load(self.ranks.tensor_parallel)

    @cached_property
    def write_batch(self) -> WriteBatch:
        """It loads the target, if that runs. Every rank must ask for it at the same point."""
        if not self._runs_target:
            return WriteBatch(size=1, max_tokens=None, token_bytes=0)
        batch = choose_write_batch(
            self.target, self.options, len(self.aux_layers), self.ranks.world
        )
        if batch.lacks_memory:
            log.info("Memory is short, so fewer answers are written together, which is slower.")
        return batch

    @cached_property
    def manifest(self) -> Manifest:
        """What a new feature set of these settings starts with."""
        options = self.options
        spec = self.source.spec
        # The manifest has a field of its own for the storage.
        settings = options.model_dump(mode="json", exclude={*_MAY_CHANGE, "storage"})
        named = self.data if isinstance(self.data, str) else options.data
        settings["data"] = None if is_url(named) else located(named)
        settings["answers"] = SERVER if self.server else options.answers
        if spec.sees_images:
            settings["processor_kwargs"] = self.source.processor_options
        if self.local:
            settings["dtype"] = str(self.source.dtype).removeprefix("torch.")
        return Manifest(
            target=spec.name,
            target_fingerprint=self.source.fingerprint if self.local else None,
            taps=self.aux_layers,
            widths=(spec.shape.width, spec.end_widths[1]),
            storage=self._storage,
            own_held_out=self._can_answer,
            settings=settings,
        )

    @property
    def limit(self) -> int | None:
        """The most records to use, or None for all."""
        if self.options.limit:
            return self.options.limit
        return _WRITTEN_PROMPTS if self.data is None else None

    def size(self, limit: int | None, counting: bool, least: int) -> SizeEstimate:
        """See `size.estimate`. Every rank must call it."""
        return self.ranks.run_on_first_rank(lambda: self.size_alone(limit, counting, least))

    def size_alone(self, limit: int | None, counting: bool, least: int) -> SizeEstimate:
        """The same with no collective, so that one rank may ask while the others wait."""
        if self.data is None and self.options.answers == "data":
            raise ForedraftError("--answers data needs rows; give them, or drop it")
        return estimate(self.tasks(SINGLE_RANK), limit, counting, least)

    def disk_bytes(self, size: SizeEstimate, num_records: int | None = None) -> int:
        """The space for a feature set of that size, or for `num_records` of it."""
        row_width = self.source.spec.state_width(len(self.aux_layers))
        return size.bytes(row_width, self._storage, num_records)

    def tasks(self, group: Group) -> Tasks:
        """A new pass over the data, which the ranks of `group` divide."""
        chat = Chat(self.source)
        return Tasks(self.data, chat, self.source.spec, self.options, group, self._can_answer)

    def inputs(self, out: Path) -> dict[str, str]:
        """Digests of the target and the records. It reads all of the data, so call it once."""
        source = self.source
        inputs = target_digests(source, with_weights=self.local or source.has_weights)
        if self.data is not None:
            digest = data_digest(self.data, self.options.columns, source.spec.sees_images, out)
            if digest is not None:
                inputs["data"] = digest
        return inputs

    def resume(
        self, folder: Path, inputs: Mapping[str, str], limit: int | None, overwrite: bool
    ) -> OpenFeatureSet:
        """Keep what the folder holds if this command would write it. If not, refuse or clear it."""
        found = Manifest.read(folder)
        kept = None
        if found and shard_files(folder):
            kept = self._kept_records(folder, found, inputs, limit, overwrite)
        remove_partial_files(folder)
        if found and kept:
            manifest = found.model_copy()
            if kept.reread and not found.inputs:
                manifest.released_data = found.settings.get("data")
            manifest.target = self.manifest.target
            manifest.settings = self.manifest.settings
            manifest.inputs = dict(inputs)
            return OpenFeatureSet(manifest, kept.done, self._partial_answers(folder, manifest))
        if shard_files(folder):  # they are being overwritten
            remove_partial_answers(folder)
        remove_shards(folder)
        manifest = self.manifest.model_copy(update={"inputs": dict(inputs)})
        partial_answers = self._partial_answers(folder, manifest)
        if found and partial_answers:  # it was stopped before its first record was complete
            manifest.seconds = found.seconds
        manifest.write(folder)
        return OpenFeatureSet(manifest, StoredRecords().done, partial_answers)

    def fill(
        self,
        folder: Path,
        opened: OpenFeatureSet,
        clock: Clock,
        limit: int | None,
        expected: int | None,
        until: Callable[[], float | None] = lambda: None,
    ) -> None:
        """Write the records that are not stored yet. `until` is asked once the target is loaded."""
        target = self.target if self._runs_target else None
        if target and self.stores:
            opened.manifest.ends_fingerprint = embedding_fingerprint(target)
        writer = FeatureSetWriter(
            folder=folder,
            manifest=opened.manifest,
            tasks=self.tasks(self.ranks.data_parallel),
            target=target,
            server=self.server,
            batch=self.write_batch,
            ranks=self.ranks,
            clock=clock,
        )
        writer.run(opened.done, opened.partial_answers, limit, expected, until())

    def record_difference(
        self, stored: FeatureSet, inputs: Mapping[str, str]
    ) -> tuple[str | None, StoredRecords]:
        """How the stored records differ from the data's, in words that follow "made with"."""
        found = stored.manifest
        if found.inputs:
            unchanged = found.inputs.get("data") == inputs.get("data")
        else:
            unchanged = self.is_untouched(stored)
        records = find_stored_records(stored, self.tasks(SINGLE_RANK))
        dumps_changed = isinstance(self.data, Dumps) and bool(found.inputs) and not unchanged
        if records.missing and not unchanged:
            count = f"{len(records.missing)} of the {len(stored.origins)} stored rows"
            return f"other data ({count} are no longer in it)", records
        if dumps_changed:
            return "other data", records
        if records.encoded_otherwise and not released.has_dated_template(self.source):
            return "another tokenizer or chat template", records
        return None, records

    def is_untouched(self, stored: FeatureSet) -> bool:
        """Whether the data's files have stayed as they are since the first shard was written."""
        if not isinstance(self.data, str):
            return False
        first = min(shard_files(stored.folder), key=lambda path: path.stat().st_mtime)
        return released.untouched_since(first, self.data, stored.manifest.settings.get("data"))

    def _partial_answers(self, folder: Path, manifest: Manifest) -> PartialAnswers:
        return read_partial_answers(folder, manifest, self.source.spec.vocabulary)

    def _kept_records(
        self,
        folder: Path,
        found: Manifest,
        inputs: Mapping[str, str],
        limit: int | None,
        overwrite: bool,
    ) -> StoredRecords | None:
        """The records to go on from, or None to start again.

        Records may have been added or reordered. With `overwrite`, the data must be as it was.
        """
        if difference := self._manifest_difference(found, inputs):
            _refuse_unless(overwrite, folder, difference)
            return None
        try:
            stored = _open_to_refill(folder, found)
        except ForedraftError:
            if overwrite:
                return None
            raise
        difference, records = self.record_difference(stored, inputs)
        over_limit = limit is not None and len(stored.origins) > limit
        if over_limit and self.options.limit and not difference:
            difference = f"--limit {len(stored.origins)}"
        if difference:
            _refuse_unless(overwrite, folder, difference)
            return None
        read_otherwise = len(records.reread) + len(records.missing)
        data_changed = bool(found.inputs) and found.inputs.get("data") != inputs.get("data")
        if overwrite and (over_limit or read_otherwise or data_changed):
            return None
        if read_otherwise:
            log.warning(
                "%d rows are kept as an earlier release read them; --overwrite writes them anew.",
                read_otherwise,
            )
        return records

    def _manifest_difference(self, found: Manifest, inputs: Mapping[str, str]) -> str | None:
        """How the stored set differs in anything but its records, which are compared one by one."""
        ours = self.manifest
        if found.target_fingerprint != ours.target_fingerprint:
            return "other target weights, or another adapter"
        asked = Identity(_deciding_settings(ours), inputs)
        stored_as = Identity(_deciding_settings(found), found.inputs)
        if (found.settings.get("data") is None) != (ours.settings["data"] is None):
            return "other data"
        return stored_as.difference(asked, ignored=["data"])

    @property
    def _storage(self) -> Storage | None:
        if not self.stores:
            return None
        if self.options.storage != "auto":
            return self.options.storage
        # bf16 rather than fp16, which some models' residual streams overflow.
        return "float32" if self.source.expected_dtype == torch.float32 else "bfloat16"

    @property
    def _runs_target(self) -> bool:
        return self.local and (self.stores or self.server is None)

    @property
    def _can_answer(self) -> bool:
        return self.local or self.server is not None


def _deciding_settings(manifest: Manifest) -> dict[str, Any]:
    return {"taps": list(manifest.taps), "storage": manifest.storage} | manifest.settings


def _open_to_refill(folder: Path, manifest: Manifest) -> FeatureSet:
    """Open a stored set. A deleted shard is no fault, since its records are written again."""
    stored = FeatureSet(folder, manifest.model_copy(update={"complete": False}))
    if manifest.complete and len(stored.lengths) >= manifest.conversations:
        return FeatureSet(folder, manifest)
    return stored


def _refuse_unless(overwrite: bool, folder: Path, difference: str) -> None:
    if not overwrite:
        raise ForedraftError(
            f"{folder} holds features that were made with {difference}; "
            "match that, give another folder, or pass --overwrite"
        )
