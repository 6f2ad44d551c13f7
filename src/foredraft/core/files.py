"""Finding a model's files, and reading and writing them safely."""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from foredraft.core.errors import ForedraftError, first_line


def user_path(name: str | Path) -> Path:
    """With ~ expanded. Unlike `Path.expanduser`, an unknown user is left for `open` to report."""
    return Path(os.path.expanduser(name))


def located(name: str | None) -> str | None:
    """The same for one file, from whichever folder it is named."""
    return str(user_path(name).resolve()) if name and user_path(name).exists() else name


def locate(
    name: str | Path, patterns: Sequence[str], what: str, revision: str | None = None
) -> Path:
    """The folder `name`, or a local copy of the hub repository's files that match `patterns`."""
    path = user_path(name)
    if str(name) and path.is_dir():
        return path
    if path.is_file():
        raise ForedraftError(f"{what} {name} is a file; give the folder that holds config.json")

    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, tqdm

    class SlowDownloadsOnly(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            hidden = are_progress_bars_disabled() or not sys.stderr.isatty()
            super().__init__(*args, **kwargs | {"delay": 2, "leave": False, "disable": hidden})

    try:
        return Path(
            snapshot_download(
                str(name),
                revision=revision,
                allow_patterns=[*patterns],
                tqdm_class=SlowDownloadsOnly,
            )
        )
    except errors.GatedRepoError:
        raise ForedraftError(
            f"{what} {name} is gated; accept its terms on the hub and run `hf auth login`"
        ) from None
    except errors.HFValidationError:
        raise ForedraftError(
            f"{what} {str(name)!r} is not a folder or a hub id; check the path"
        ) from None
    except Exception as error:  # the hub client's transport errors share no base class
        raise ForedraftError(
            f"{what} {name} is not a folder, and the hub did not serve it "
            f"({first_line(error):.80}); check the name, your login and the connection"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ForedraftError(
            f"{path.parent} has no {path.name}; give a folder in Hugging Face's layout"
        ) from None
    except (OSError, ValueError) as error:
        raise ForedraftError(f"cannot read {path} ({first_line(error)}); restore it") from None
    if not isinstance(value, dict):
        raise ForedraftError(f"{path} does not hold a JSON object; restore it")
    return value


def read_yaml(source: Path | str, what: str) -> Any:
    """From a file, or from the text itself."""
    try:
        return yaml.safe_load(source.read_bytes() if isinstance(source, Path) else source)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ForedraftError(f"cannot read {what} ({cause:.200}); mend it") from None


def write_json(path: Path, value: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise ForedraftError(
            f"cannot write {path} ({error.strerror}); check the folder and its free space"
        ) from None


def check_new_folder(folder: Path, option: str, originals: Iterable[str | Path] = ()) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ForedraftError(f"{option} {folder} is not empty; give a new or empty folder")
    for name in originals:
        if folder.resolve().is_relative_to(user_path(name).resolve()):
            raise ForedraftError(f"{option} {folder} lies inside {name}; give another folder")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes the new or empty `folder` if all goes well."""
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(folder)
    except OSError as error:
        raise ForedraftError(
            f"cannot write {folder} ({error.strerror}); check the folder and its free space"
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_leftover(path: Path) -> bool:
    """Of a write that was killed: ours, or the safetensors library's own temporary file."""
    return path.suffix == ".partial" or path.name.startswith(".tmp")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write to. `path` is replaced only once all of it is on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
