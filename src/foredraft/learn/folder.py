"""The folder of `--learn`: the best drafter so far, and what learning keeps beside it."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from foredraft.core.errors import ForedraftError
from foredraft.core.files import is_leftover, user_path
from foredraft.methods.checkpoint.cache import cache_folder
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.learning_record import LEARNING_RECORD, LearningRecord
from foredraft.nn.weights import SINGLE
from foredraft.targets.source import TargetSource

_DRAFTER_FILES = (SINGLE, CONFIG)  # the config last, so that nothing opens half of a first drafter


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
        previous/                    the drafter that it replaced, to go back to
        candidate/                   one that is not known to be better yet, to train on
        round/                       the files of the round under way, or of the last one

    All versions have the same architecture and the same size of vocabulary, whose tokens are in the
    weights' file. So a kill between the two renames of `publish` still leaves a whole drafter.
    """

    def __init__(self, path: Path) -> None:
        """Refuse a folder in which learning would replace a file of the user's."""
        self.path = user_path(path)
        self._private = self.path / "private"
        self.store = self._private / "store"
        self.candidate = self._private / "candidate"
        self.round = self._private / "round"
        self._previous = self._private / "previous"
        with self.reporting_os_errors():
            self._check_ownership()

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
                    LearningRecord().write(self.path)  # first, since it marks the folder as ours
                self._private.mkdir(mode=0o700, exist_ok=True)
                self._private.chmod(0o700)  # a copy of the folder may have lost its mode
                stack.enter_context(FileLock(self._private / ".lock", timeout=0))
            record = LearningRecord.read(self.path)
            assert record
            yield record

    def empty_round(self) -> Path:
        _remove(self.round)
        self.round.mkdir()
        return self.round

    def publish(self, drafter: Path) -> None:
        """Move a drafter's files here, and keep a copy of those that they replace."""
        _remove(self._previous)
        if self.has_drafter:
            self._previous.mkdir()
            for name in _DRAFTER_FILES:
                shutil.copyfile(self.path / name, self._previous / name)
        _move_drafter(drafter, self.path)
        _remove(self.candidate)

    def restore_previous(self) -> None:
        """Undo the last `publish`. After the first of a new drafter, that leaves none."""
        _remove(self.candidate)  # it descends from the drafter that is withdrawn
        if holds_drafter(self._previous):
            _move_drafter(self._previous, self.path)
        else:
            for name in reversed(_DRAFTER_FILES):
                (self.path / name).unlink(missing_ok=True)

    def keep_candidate(self, drafter: Path) -> None:
        self.candidate.mkdir(exist_ok=True)
        _move_drafter(drafter, self.candidate)

    def drop_candidate(self) -> None:
        _remove(self.candidate)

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


def _move_drafter(source: Path, destination: Path) -> None:
    for name in _DRAFTER_FILES:
        (source / name).replace(destination / name)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
