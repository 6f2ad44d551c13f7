"""What makes a feature set: the rows, the target and the settings that must not change."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import located
from foredraft.core.team import SOLO, Team
from foredraft.data.chat import Chat
from foredraft.data.dumps import Dumps
from foredraft.data.features import Manifest, ends_fingerprint, shard_files
from foredraft.data.remote import Server, is_url
from foredraft.targets.interface import Target
from foredraft.targets.source import TargetSource
from foredraft.train.clock import Clock
from foredraft.train.fill import Filling
from foredraft.train.folder import difference
from foredraft.train.options import Data
from foredraft.train.ranks import Ranks
from foredraft.train.size import Size, estimate
from foredraft.train.tasks import Tasks

_WRITTEN_PROMPTS = 1000  # with neither data nor any other limit
_MAY_CHANGE = {"max_bad_share", "write_batch_size", "disk_gb", "limit"}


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
        # The manifest has a field of its own for the storage.
        settings = options.model_dump(mode="json", exclude={*_MAY_CHANGE, "storage"})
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

    @property
    def limit(self) -> int | None:
        return self.options.limit or (_WRITTEN_PROMPTS if self.rows is None else None)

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
