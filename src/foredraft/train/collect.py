"""Storing a target's features, for `collect` and for a training run's own use."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import located, user_path
from foredraft.core.options import Options
from foredraft.core.team import SOLO, Team, everyone
from foredraft.data.chat import Chat
from foredraft.data.dumps import Dumps
from foredraft.data.features import FeatureSet, Manifest, ends_fingerprint, shard_files
from foredraft.data.remote import Connection, Server, is_url
from foredraft.methods.fields import check_given_taps
from foredraft.methods.registry import DEFAULT_METHOD, recipe_of
from foredraft.targets.interface import Target
from foredraft.targets.source import Placement, TargetSource
from foredraft.train.clock import Clock
from foredraft.train.fill import Filling
from foredraft.train.folder import claimed, difference
from foredraft.train.options import Data, Parallelism, with_recipe
from foredraft.train.ranks import Ranks
from foredraft.train.size import Size, check_room, estimate, spelled
from foredraft.train.tasks import Tasks

log = logging.getLogger(__name__)

_WRITTEN_PROMPTS = 1000  # with neither data nor any other limit
_MAY_CHANGE = {
    "max_bad_share",
    "write_batch_size",
    "disk_gb",
    "storage",
    "limit",
    "data",
    "answers",
}


class Collecting(Options):
    """What to store."""

    taps: tuple[int, ...] | None = None
    """Target layers whose inputs are stored. Default: those of --method. Training may use fewer."""
    overwrite: bool = False
    """Replace features with other settings that the output folder holds."""
    dry_run: bool = False
    """Print the size, and write nothing."""


@dataclass(frozen=True)
class CollectResult:
    folder: Path
    conversations: int
    tokens: int
    bytes: int
    skipped: dict[str, int]  # rows, by reason


@dataclass
class Collector:
    source: TargetSource
    rows: str | Dumps | None
    options: Data
    taps: tuple[int, ...]
    stores: bool  # features, and not only tokens
    local: bool  # whether the whole target may be loaded
    server: Server | None  # that answers
    ranks: Ranks

    @cached_property
    def target(self) -> Target:
        return self.source.load(self.ranks.target)

    @cached_property
    def manifest(self) -> Manifest:
        options, spec, storage = self.options, self.source.spec, self.options.storage
        if storage == "auto" and self.stores:
            # bf16 rather than fp16, which some models' residual streams overflow.
            storage = "float32" if self.source.dtype == torch.float32 else "bfloat16"
        settings = options.model_dump(mode="json", exclude=_MAY_CHANGE)
        named = self.rows if isinstance(self.rows, str) else options.data
        settings["data"] = None if is_url(named) else located(named)
        settings["answers"] = "a server" if self.server else options.answers
        return Manifest(
            target=spec.name,
            target_fingerprint=self.source.fingerprint if self.local else None,
            taps=self.taps,
            widths=(spec.shape.width, spec.end_widths[1]),
            storage=storage if self.stores and storage != "auto" else None,
            own_held_out=self._can_answer,
            settings=settings,
        )

    def limit(self, usual: int | None) -> int | None:
        return self.options.limit or usual or (_WRITTEN_PROMPTS if self.rows is None else None)

    def size(self, limit: int | None, counting: bool, least: int) -> Size:
        if self.rows is None and self.options.answers == "data":
            raise ForedraftError("--answers data needs rows; give them, or drop it")
        return self.ranks.lead(lambda: estimate(self.tasks(SOLO), limit, counting, least))

    def tasks(self, team: Team) -> Tasks:
        chat, spec = Chat(self.source), self.source.spec
        return Tasks(self.rows, chat, spec, self.options, team, self._can_answer)

    def resume(self, folder: Path, overwrite: bool) -> Manifest:
        """The manifest to go on with. Shards that were made otherwise are refused or removed."""
        ours, found = self.manifest, Manifest.read(folder)

        def deciding(manifest: Manifest) -> dict[str, Any]:
            weights = {"the target weights": manifest.target_fingerprint}
            return (
                weights | {"taps": manifest.taps, "storage": manifest.storage} | manifest.settings
            )

        changed = found and difference(deciding(found), deciding(ours))
        if changed and shard_files(folder) and not overwrite:
            raise ForedraftError(
                f"{folder} holds features that were made with {changed}; "
                "match that, give another folder, or pass --overwrite"
            )
        for path in [*folder.glob(".*.partial"), *(shard_files(folder) if changed else ())]:
            path.unlink()
        if found and not changed:
            return found
        ours.write(folder)
        return ours

    def fill(
        self,
        folder: Path,
        manifest: Manifest,
        clock: Clock,
        limit: int | None,
        expected: int | None,
        until: Callable[[], float | None] = lambda: None,
    ) -> None:
        """`until` is asked once the target is loaded."""
        target = self.target if self.local and (self.stores or not self.server) else None
        if target and self.stores:
            manifest.ends_fingerprint = ends_fingerprint(target)
        manifest.complete = False
        tasks = self.tasks(self.ranks.writers)
        filling = Filling(folder, manifest, tasks, target, self.server, self.ranks, clock)
        filling.run(limit, expected, until())

    @property
    def _can_answer(self) -> bool:
        return self.local or self.server is not None


def collect_features(
    target: str | Path, out: str | Path, *, method: str | None = None, **options: Any
) -> CollectResult:
    """Store the features of `target` in the folder `out`, for `train_drafter(data=out)`.

    `options` are the flags of `foredraft collect`. Calling it again goes on where it stopped.
    """
    options, folder, clock = with_recipe(options), user_path(out), Clock()
    method = method or options.pop("method", DEFAULT_METHOD)
    placement, data = Placement.take(options), Data.take(options)
    parallelism, connection = Parallelism.take(options), Connection.take(options)
    run = Collecting.parse(options)
    if is_url(data.data):
        raise ForedraftError("collect runs the target itself; give a server's URL to train instead")
    with everyone(placement.device) as world:
        ranks, source = Ranks.of(world, parallelism), TargetSource(target, placement)
        taps = recipe_of(method, {}).default_taps(source) if run.taps is None else run.taps
        taps = taps and check_given_taps(taps, source.spec)
        server = Server(data.answers, str(target), connection) if is_url(data.answers) else None
        collector = Collector(source, data.data, data, taps, True, True, server, ranks)
        limit = collector.limit(None)
        size = collector.size(limit, counting=True, least=1)
        needed = size.bytes(collector.manifest)
        log.info("About %d rows and up to %d tokens: %s.", size.rows, size.tokens, spelled(needed))
        ranks.lead(lambda: _check_folder(folder))
        ranks.lead(lambda: check_room(folder, needed, data.disk_gb, "give a larger disk"))
        if run.dry_run:
            return CollectResult(folder, size.rows or 0, size.tokens, needed, {})
        with claimed(folder, ranks):
            manifest = ranks.lead(lambda: collector.resume(folder, run.overwrite))
            clock.earlier = manifest.seconds
            collector.fill(folder, manifest, clock, limit, size.rows)
    stored = sum(file.stat().st_size for file in shard_files(folder))
    return CollectResult(folder, manifest.conversations, manifest.tokens, stored, manifest.skipped)


def report(stored: FeatureSet, answer_tokens: int) -> None:
    skipped = ", ".join(f"{n} {why}" for why, n in stored.manifest.skipped.items()) or "none"
    log.info(
        "%d conversations (%d answer tokens) to train on and %d held out. Rows skipped: %s.",
        *(len(stored.training), answer_tokens, len(stored.held_out), skipped),
    )


def _check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and Manifest.read(folder)):
        held = [folder] if folder.is_file() else [*folder.glob("[!.]*")]
        for path in held:
            raise ForedraftError(
                f"--out {folder} holds something else ({path.name}); give a new or empty folder"
            )
