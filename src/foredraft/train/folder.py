"""A run's folder: which files in it are ours, and writing and deleting only those."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.core.files import is_leftover, remove_if_empty, write_json
from foredraft.data.features.feature_set import MANIFEST, FeatureSet, Manifest
from foredraft.datagen.storage import feature_folder
from foredraft.datagen.storage.lock import is_lock
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.ownership import (
    RUN_RECORD,
    has_our_config,
    holds_something_else,
    is_run_record,
    json_in,
)
from foredraft.nn.weights import SINGLE
from foredraft.train.checkpoint import Progress, is_checkpoint
from foredraft.train.held_out_prompts import (
    HELD_OUT_FILE,
    is_held_out_prompts,
    write_held_out_prompts,
)
from foredraft.train.metrics import METRICS_FILE, PLOT_FILE
from foredraft.train.record import FORMAT_VERSION, Figures, RunRecord, check_version
from foredraft.train.sanity.check import REPORT_FILE

log = logging.getLogger(__name__)

_WORK = "unfinished"
_DATA = "data"
_CHECKPOINT = "checkpoint.safetensors"
_DRAFTER_NOTE = "drafter.json"  # which weights the run may replace: see `replacing_drafter`
_RELEASED_TRASH = ".unfinished.partial"  # release 0.1.0 renamed `unfinished` to delete it
_HEAD_BYTES = 4096  # enough for a first line of metrics, and for a PNG's text chunks


class RunFolder:
    """The output folder of a training run.

    config.json, model.safetensors   the best drafter so far
    metrics.jsonl, training.png      its metrics
    hidden_state_sanity.json         the report on hidden states that were made elsewhere
    held_out_prompts.jsonl           the user's prompts that it was not trained on
    run.json                         the record, written when the run ends
    unfinished/                      deleted when the run ends
        data/                        the conversations, as a feature set
        checkpoint.safetensors
        drafter.json                 the digest of the weights that the run last saved
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / RUN_RECORD
        self.work = path / _WORK
        self.data = self.work / _DATA
        self.checkpoint = self.work / _CHECKPOINT
        self._weights = path / SINGLE
        self._note = self.work / _DRAFTER_NOTE

    def check_ownership(self) -> None:
        """Refuse a folder in which a run would replace or delete a file that we did not write.

        Other files may lie beside a drafter or a run of ours, and are left alone.
        """
        if not os.path.lexists(self.path):
            return
        if not self.path.is_dir():
            raise ForedraftError(f"--out {self.path} is a file; give a new or empty folder")
        Progress.read(self.checkpoint)  # raises if it is damaged, or from a later release
        self._check_work()
        self._check_top_level()
        for path in (self.record, self._note):
            check_version(path, json_in(path))

    @property
    def has_drafter(self) -> bool:
        """Whether it has any part of one. Ask after `check_ownership`."""
        return (self.path / CONFIG).exists() or self._weights.exists()

    @property
    def has_begun(self) -> bool:
        """Whether a run has stored anything in `unfinished/`. Ask after `check_ownership`."""
        if self._note.exists() or self.checkpoint.exists() or (self.data / MANIFEST).exists():
            return True
        # Before its first checkpoint, a run of release 0.1.0 on a feature set left only these.
        has_metrics = (self.path / METRICS_FILE).exists() or (self.path / REPORT_FILE).exists()
        return self.data.is_dir() and has_metrics and not self.record.exists()

    def weights_were_swapped(self) -> bool:
        """Whether the drafter's weights are others than the unfinished run left here."""
        note = json_in(self._note)
        if not note or note.get("saving") or not self._weights.exists():
            return False
        return note.get("weights") != digest_file(self._weights)

    def conversations(self) -> FeatureSet:
        """The conversations that the run has finished writing."""
        manifest = Manifest.read(self.data)
        if manifest is None or not manifest.complete:
            raise ForedraftError(
                f"{self.data} lacks the conversations that the checkpoint was trained on; "
                "restore them, or pass --overwrite"
            )
        return FeatureSet(self.data, manifest)

    def begin(self) -> None:
        """Start from step 0. A drafter that is here stays until the run saves its own."""
        with self._reporting_os_errors():
            self.checkpoint.unlink(missing_ok=True)
            if self.record.exists():  # any work here is that of a run that has finished
                _remove_conversations(self.data)
            self._write_note(saving=False)
            for name in (RUN_RECORD, PLOT_FILE, REPORT_FILE, HELD_OUT_FILE):
                (self.path / name).unlink(missing_ok=True)
            self.data.mkdir(exist_ok=True)

    @contextmanager
    def replacing_drafter(self) -> Iterator[None]:
        """Save the drafter within this, so that a resumed run knows the weights for its own.

        Their digest is noted afterwards. A kill in between leaves a note that allows any weights.
        """
        self._write_note(saving=True)
        yield
        self._write_note(saving=False)

    @property
    def held_out_prompts(self) -> Path | None:
        path = self.path / HELD_OUT_FILE
        return path if path.is_file() else None

    def save_held_out_prompts(self, conversations: FeatureSet, image_token: int | None) -> None:
        with self._reporting_os_errors():
            write_held_out_prompts(self.path / HELD_OUT_FILE, conversations, image_token)

    def finish(
        self,
        settings: dict[str, Any],
        inputs: dict[str, str],
        commits: dict[str, str],
        result: Figures,
    ) -> None:
        """Write the record. From then on, what is left in `unfinished/` counts for nothing."""
        files = {name: digest_file(self.path / name) for name in (CONFIG, SINGLE)}
        record = RunRecord(
            settings=settings, inputs=inputs, commits=commits, files=files, result=result
        )
        record.write(self.record)

    def remove_work(self) -> None:
        """Delete our files in `unfinished/`, and the folder if it then has no others."""
        for work in (self.work, self.path / _RELEASED_TRASH):
            if work.is_symlink() or not work.is_dir():
                continue
            with self._reporting_os_errors():
                _remove_conversations(work / _DATA)
                for path in filter(_is_work_file, sorted(work.iterdir())):
                    path.unlink(missing_ok=True)
                remove_if_empty(work)
            if work.exists():
                log.warning("%s is kept, since it has files that the run did not write.", work)

    def _check_top_level(self) -> None:
        """Files with our names must be ours. Others may only lie beside work of ours."""
        is_ours: dict[str, Callable[[Path], bool]] = {
            CONFIG: lambda _: has_our_config(self.path),
            SINGLE: lambda _: has_our_config(self.path) or self._weights_are_recorded(),
            RUN_RECORD: is_run_record,
            METRICS_FILE: _is_metrics,
            HELD_OUT_FILE: lambda path: is_held_out_prompts(_first_bytes(path)),
            PLOT_FILE: self._is_plot,
            REPORT_FILE: lambda path: {"fault", "top1_agreement"} <= json_in(path).keys(),
        }
        others = []
        for path in sorted(self.path.iterdir()):
            if path.name in is_ours:
                if not path.is_file() or not is_ours[path.name](path):
                    raise holds_something_else(self.path, path)
            elif path.name not in (_WORK, _RELEASED_TRASH) and not is_leftover(path, is_ours):
                others.append(path)
        if others and not (self.has_drafter or self.has_begun or self.record.exists()):
            raise holds_something_else(self.path, others[0])

    def _check_work(self) -> None:
        """Everything in `unfinished/` must be ours."""
        for folder in (self.work, self.data):
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                raise holds_something_else(self.path, folder)
        Manifest.read(self.data)  # raises if it is damaged
        ours = {self.data, *feature_folder.own_files(self.data)}
        for path in sorted([*self.work.glob("*"), *self.data.glob("*")]):
            is_work_file = path.parent == self.work and _is_work_file(path)
            if path not in ours and not is_work_file:
                raise holds_something_else(self.path, path)

    def _is_plot(self, path: Path) -> bool:
        beside_a_run = self.has_begun or self.record.exists() or (self.path / METRICS_FILE).exists()
        return beside_a_run and b"Matplotlib" in _first_bytes(path)

    def _weights_are_recorded(self) -> bool:
        recorded = [json_in(self._note).get("weights")]
        files = json_in(self.record).get("files")
        if isinstance(files, dict):
            recorded.append(files.get(SINGLE))
        return any(recorded) and digest_file(self._weights) in recorded

    def _write_note(self, saving: bool) -> None:
        digest = None
        if not saving and self._weights.exists():
            digest = digest_file(self._weights)
        note = {"format_version": FORMAT_VERSION, "saving": saving, "weights": digest}
        write_json(self._note, note)

    @contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ForedraftError(
                f"cannot change {error.filename or self.path} ({error.strerror}); "
                "check the folder's permissions, and run the same command again"
            ) from None


def _remove_conversations(folder: Path) -> None:
    for path in feature_folder.own_files(folder):
        path.unlink(missing_ok=True)
    remove_if_empty(folder)


def _is_work_file(path: Path) -> bool:
    """Whether this file directly in `unfinished/` is ours."""
    if path.name == _CHECKPOINT:
        return is_checkpoint(path)
    if path.name == _DRAFTER_NOTE:
        return {"format_version", "saving"} <= json_in(path).keys()
    return is_lock(path) or is_leftover(path, (_CHECKPOINT, _DRAFTER_NOTE))


def _is_metrics(path: Path) -> bool:
    """Whether the file's first line is one that a run logs."""
    line, newline, _ = _first_bytes(path).partition(b"\n")
    if not newline:  # it is empty, or a kill cut its first line
        return not line or line.startswith(b'{"step": ')
    try:
        metrics = json.loads(line)
    except ValueError:
        return False
    if not isinstance(metrics, dict) or not {"step", "seconds"} <= metrics.keys():
        return False
    return "tokens_per_second" in metrics or "acceptance_length" in metrics


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError as error:
        raise ForedraftError(f"cannot read {path} ({error.strerror}); allow it") from None
