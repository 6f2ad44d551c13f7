"""A run's folder: who may write in it, and whether what it holds is this run's."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from foredraft.core.errors import ForedraftError
from foredraft.core.files import is_leftover, read_json, write_json
from foredraft.core.options import flag
from foredraft.methods.store import UNFINISHED, check_output
from foredraft.train.ranks import Ranks


class RunFolder:
    """`unfinished/` has the conversations and the checkpoint, and goes when the run ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / UNFINISHED
        self.data, self.checkpoint = self.work / "data", self.work / "checkpoint.safetensors"
        self._record, self._trash = path / "run.json", path / ".unfinished.partial"

    def check(self, settings: Mapping[str, Any], overwrite: bool) -> dict[str, Any] | None:
        """The result, if this very run has finished here."""
        if self.work.is_dir():
            ours = (self.data, self.checkpoint, self.work / ".lock")
            for path in self.work.iterdir():
                if path not in ours and not is_leftover(path):
                    raise ForedraftError(
                        f"--out {self.path} holds something else ({path.relative_to(self.path)}); "
                        "give a new or empty folder"
                    )
            if self.data.is_dir():
                return None
        record = read_json(self._record) if self._record.is_file() else {}
        if record.get("settings") == settings and not overwrite:
            shutil.rmtree(self._trash, ignore_errors=True)
            return dict(record["result"])
        check_output(self.path, overwrite)
        return None

    def begin(self) -> None:
        self._record.unlink(missing_ok=True)
        self.data.mkdir(exist_ok=True)

    def finish(self, settings: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        write_json(self._record, {"settings": settings, "result": result})
        shutil.rmtree(self._trash, ignore_errors=True)
        shutil.rmtree(self.work.rename(self._trash))  # half of it must never look like a run


@contextmanager
def claimed(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""

    def claim() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise ForedraftError(f"another run is using {folder}; wait, or stop it") from None
        except OSError as error:
            raise ForedraftError(
                f"cannot write in --out {folder} ({error.strerror}); give another folder"
            ) from None

    with ExitStack() as stack:
        ranks.lead(claim)
        if not all(ranks.world.everyones(folder.is_dir())):
            raise ForedraftError(f"some ranks cannot see {folder}; put --out on shared storage")
        yield


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The first setting that has changed, as it was. One that `old` predates has not."""
    for name in (name for name in new if name in old and old[name] != new[name]):
        return f"other {name[4:]}" if name.startswith("the ") else f"{flag(name)} {old[name]}"
    return ""
