"""The folder of `--learn`: the best drafter so far, and what learning keeps beside it."""

import secrets
import shutil
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from foredraft.core.errors import ForedraftError
from foredraft.core.files import atomic, is_leftover, user_path
from foredraft.methods.checkpoint.cache import cache_folder
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.learning_record import LEARNING_RECORD, LearningRecord
from foredraft.nn.weights import SINGLE
from foredraft.targets.source import TargetSource

_DRAFTER_FILES = (SINGLE, CONFIG)  # the config last, so that nothing opens half of a first drafter
_NO_DRAFTER = "no-drafter"  # a staged version with this file removes the folder's drafter


def default_folder(source: TargetSource) -> Path:
    """Where a chat learns for this target if no folder is given: in the user's cache."""
    return cache_folder().with_name("learnt") / source.fingerprint


def holds_drafter(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _DRAFTER_FILES)


class LearnFolder:
    """The paths, and the moves of drafters between them.

    config.json, model.safetensors   the best drafter so far
    learning.json                    its version, and the curve
    private/                         readable only by its owner
        store/                       the conversations
        versions/N/                  copies of the last few, to go back to. Empty for no drafter
        next-N/                      version N on its way into the folder
        candidate/                   one that is not known to be better yet, to train on
        round-*/                     the files of the round under way, or of the last one

    All learnt versions have the same architecture and size of vocabulary, whose tokens are in the
    weights' file. So a kill between the two renames of `switch_to` still leaves a whole drafter.
    """

    def __init__(self, path: Path) -> None:
        """Refuse a folder in which learning would replace a file of the user's."""
        self.path = user_path(path)
        self._private = self.path / "private"
        self.store = self._private / "store"
        self.candidate = self._private / "candidate"
        self.round = self._private / "round"  # `new_round` names it
        self._versions = self._private / "versions"
        with self.reporting_os_errors():
            self._check_ownership()
            if any(self._private.glob("next-*")):
                with self.claimed():  # it finishes the switch, before the drafter is opened
                    pass

    @property
    def has_drafter(self) -> bool:
        return holds_drafter(self.path)

    def starting_drafter(self, given: str | Path | None) -> str | Path | None:
        """What to load in place of `--drafter`. Once the folder has a drafter, it is that one."""
        return self.path if self.has_drafter else given

    @contextmanager
    def claimed(self) -> Iterator[LearningRecord]:
        """Make the folder and keep other processes out of it. Yields its record."""
        with ExitStack() as stack:
            with self.reporting_os_errors():
                if LearningRecord.read(self.path) is None:
                    self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                    LearningRecord().write(self.path)  # first, since it marks the folder as ours
                self._private.mkdir(mode=0o700, exist_ok=True)
                self._private.chmod(0o700)  # a copy of the folder may have lost its mode
                stack.enter_context(FileLock(self._private / ".lock", timeout=0))
                record = LearningRecord.read(self.path)
                assert record
                self._finish_switch(record.version)  # a kill may have cut one short
            yield record

    @property
    def signature(self) -> list[tuple[int, int, int]]:
        """It changes whenever one of the drafter's files is written or replaced."""
        stats = [(self.path / name).stat() for name in _DRAFTER_FILES if self.has_drafter]
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    def new_round(self) -> Path:
        """An empty folder, with a name that no trainer of an earlier server can still write to."""
        for earlier in self._private.glob("round-*"):
            _remove(earlier)
        self.round = self._private / f"round-{secrets.token_hex(4)}"
        self.round.mkdir()
        return self.round

    def keep_version(self, version: int, drafter: Path) -> None:
        """Copy what a folder holds, which may be no drafter, as that version."""
        self._versions.mkdir(exist_ok=True)
        self._copy_whole(drafter, self._versions / str(version))

    def drop_versions(self, but: Container[int]) -> None:
        for kept in self._versions.iterdir():
            if kept.name.isdigit() and int(kept.name) not in but:
                _remove(kept)

    def switch_to(self, record: LearningRecord) -> None:
        """Put the kept version that `record` names in the folder, together with the record.

        Writing the record is the commit. Before it nothing has changed, and after it only renames
        are left, which the next start would finish.
        """
        kept = self._versions / str(record.version)
        if not kept.is_dir():
            raise ForedraftError(f"no copy of version {record.version} is left in {self._versions}")
        staged = self._private / f"next-{record.version}"
        self._copy_whole(kept, staged)
        if not holds_drafter(kept):
            (staged / _NO_DRAFTER).touch()
        record.write(self.path)
        self._finish_switch(record.version)

    def keep_candidate(self, drafter: Path) -> None:
        self.candidate.mkdir(exist_ok=True)
        for name in _DRAFTER_FILES:
            (drafter / name).replace(self.candidate / name)

    def drop_candidate(self) -> None:
        _remove(self.candidate)

    def _copy_whole(self, drafter: Path, destination: Path) -> None:
        """`destination` never exists in part."""
        partial = self._private / "copy.partial"
        _remove(partial)
        partial.mkdir()
        for name in _DRAFTER_FILES if holds_drafter(drafter) else ():
            with atomic(partial / name) as path:
                shutil.copyfile(drafter / name, path)
        _remove(destination)
        partial.rename(destination)

    def _finish_switch(self, version: int) -> None:
        staged = self._private / f"next-{version}"
        if (staged / _NO_DRAFTER).exists():
            for name in reversed(_DRAFTER_FILES):
                (self.path / name).unlink(missing_ok=True)
        for name in _DRAFTER_FILES:
            if (staged / name).exists():
                (staged / name).replace(self.path / name)
        for folder in self._private.glob("next-*"):
            _remove(folder)

    def _check_ownership(self) -> None:
        if not self.path.exists() or LearningRecord.read(self.path):
            return
        if not self.path.is_dir():
            raise ForedraftError(f"--learn {self.path} is a file; give a new or empty folder")
        others = [each for each in self.path.iterdir() if not is_leftover(each, [LEARNING_RECORD])]
        if others:
            raise ForedraftError(
                f"--learn {self.path} holds something else ({min(others).name}); give a new or "
                "empty folder, and name any drafter to start from with --drafter"
            )

    @contextmanager
    def reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise ForedraftError(
                f"another process is learning in {self.path}; stop it, or give another folder"
            ) from None
        except OSError as error:
            raise ForedraftError(
                f"cannot use --learn {self.path} ({error.strerror}); give another folder"
            ) from None


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
