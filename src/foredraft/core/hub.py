"""Models on the Hugging Face Hub, which are named OWNER/REPO[/SUBFOLDER][@REVISION]."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from glob import escape
from pathlib import Path
from typing import Any, Self

from foredraft.core.errors import ForedraftError, first_line

_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?P<repo>{_PART}(/{_PART})?)(/(?P<subfolder>[^@:]+?))?/?(@(?P<revision>.+))?")
_SNAPSHOT = re.compile(
    r".*/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/(?P<subfolder>.+))?"
)


@dataclass(frozen=True)
class HubName:
    """A folder of a repository. `revision` is a branch, a tag or a commit."""

    repo: str
    subfolder: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, name: str | Path) -> Self | None:
        """None if it cannot be a hub id, or is more likely a mistyped path."""
        match = _NAME.fullmatch(str(name))
        if match is None:
            return None
        subfolder = match["subfolder"]
        if subfolder and (".." in subfolder.split("/") or Path(match["repo"]).is_dir()):
            return None
        return cls(match["repo"], subfolder, match["revision"])

    @classmethod
    def of_snapshot(cls, folder: Path) -> Self | None:
        """What a folder of the hub's cache is a copy of, at which commit. None for any other."""
        match = _SNAPSHOT.fullmatch(folder.absolute().as_posix())
        if match is None:
            return None
        return cls(match["repo"].replace("--", "/"), match["subfolder"], match["commit"])

    def at(self, revision: str | None) -> Self:
        return replace(self, revision=revision)

    def __str__(self) -> str:
        folder = f"{self.repo}/{self.subfolder}" if self.subfolder else self.repo
        return f"{folder}@{self.revision}" if self.revision else folder


def parse_or_refuse(name: str | Path, what: str) -> HubName:
    """For a name that is no local folder. `what` names it in errors, as "target" does."""
    parsed = HubName.parse(name)
    if parsed is None:
        raise _no_hub_id(name, what)
    return parsed


def download(name: HubName, patterns: Sequence[str], what: str) -> Path:
    """The folder in the hub's cache that has those of the files which match `patterns`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, tqdm

    class SlowDownloadsOnly(tqdm):
        """A progress bar that appears only on a terminal, after two seconds."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            hidden = are_progress_bars_disabled() or not sys.stderr.isatty()
            kwargs.update(delay=2, leave=False, disable=hidden)
            super().__init__(*args, **kwargs)

    prefix = f"{escape(name.subfolder)}/" if name.subfolder else ""
    with _hub_errors(name, what):
        snapshot = snapshot_download(
            name.repo,
            revision=name.revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            tqdm_class=SlowDownloadsOnly,
        )
    folder = Path(snapshot, name.subfolder or "")
    if name.subfolder and not folder.is_dir():
        raise ForedraftError(
            f"{what} {name} is not a folder, and {name.repo} on the hub has no model in "
            f"{name.subfolder}; check the name"
        )
    return folder


def hub_files(name: HubName, what: str) -> list[str]:
    """The names of the folder's files, or of those in the cache if the hub does not answer."""
    from huggingface_hub import list_repo_files

    try:
        with _hub_errors(name, what):
            files = list_repo_files(name.repo, revision=name.revision)
    except ForedraftError:
        if cached := cached_files(name):
            return cached
        raise
    prefix = f"{name.subfolder}/" if name.subfolder else ""
    return [file.removeprefix(prefix) for file in files if file.startswith(prefix)]


def cached_files(name: HubName | None) -> list[str]:
    """The names of the folder's files that the hub's cache has."""
    from huggingface_hub import constants, errors
    from huggingface_hub.file_download import repo_folder_name

    if name is None:
        return []
    revision = name.revision or "main"
    try:
        repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name.repo, repo_type="model"))
        ref = repo / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
    except (OSError, errors.HFValidationError):
        return []
    folder = repo / "snapshots" / commit / (name.subfolder or "")
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _no_hub_id(name: object, what: str) -> ForedraftError:
    return ForedraftError(f"{what} {str(name)!r} is not a folder or a hub id; check the path")


@contextmanager
def _hub_errors(name: HubName, what: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ForedraftError(
            f"{what} {name} is gated; accept its terms on the hub and run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise ForedraftError(
            f"{what} {name.repo} has no revision {name.revision}; give a branch, a tag or a commit"
        ) from None
    except errors.HFValidationError:
        raise _no_hub_id(name, what) from None
    except Exception as error:  # the hub client's transport errors share no base class
        raise ForedraftError(
            f"{what} {name} is not a folder, and the hub did not serve it "
            f"({first_line(error):.80}); check the name, your login and the connection"
        ) from None
