"""Finding a model's files, and reading and writing them safely."""

import json
import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from foredraft.core import hub
from foredraft.core.errors import ForedraftError, first_line

_PARTIAL = re.compile(r"\.(.+)\.partial")  # the name under which `atomic` has a file written
# The name under which safetensors writes a file before it renames it.
_SAFETENSORS_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}")


def user_path(name: str | Path) -> Path:
    """With ~ expanded. Unlike `Path.expanduser`, an unknown user is left for `open` to report."""
    return Path(os.path.expanduser(name))


def located(name: str | None) -> str | None:
    """The absolute path of a local file or folder. Any other name is returned unchanged."""
    if not name:
        return name
    path = user_path(name)
    if path.is_file() and path.suffix.lower() == ".gguf":
        # In the hub's cache it is a link, and its other shards are found by the link's name.
        return str(path.parent.resolve() / path.name)
    if path.exists():
        return str(path.resolve())
    folder, _, tag = name.rpartition(":")  # a folder of GGUF files, and the type of one
    if folder and user_path(folder).is_dir():
        return f"{user_path(folder).resolve()}:{tag}"
    return name


def locate(
    name: str | Path, patterns: Sequence[str], what: str, revision: str | None = None
) -> Path:
    """The folder `name`, or a local copy of those of its files on the hub that match `patterns`.

    `what` names it in errors, as "target" does.
    """
    path = user_path(name)
    if str(name) and path.is_dir():
        return path
    if path.is_file():
        raise ForedraftError(f"{what} {name} is a file; give the folder that holds config.json")
    on_hub = hub.parse_or_refuse(name, what)
    return hub.download(on_hub.at(revision or on_hub.revision), patterns, what)


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Anything else there is a `ForedraftError`."""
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
    """Parse a file if `source` is a `Path`, and otherwise the string itself."""
    try:
        return yaml.safe_load(source.read_bytes() if isinstance(source, Path) else source)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ForedraftError(f"cannot read {what} ({cause:.200}); mend it") from None


def write_json(path: Path, value: Any) -> None:
    """Write atomically, making the folder if it is missing."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise ForedraftError(
            f"cannot write {path} ({error.strerror}); check the folder and its free space"
        ) from None


def check_new_folder(folder: Path, option: str, originals: Iterable[str | Path] = ()) -> None:
    """Refuse an output folder that is not new or empty, or that lies inside one of `originals`.

    `option` is the flag that gave it.
    """
    if folder.exists() and not _is_empty_folder(folder):
        held = f" (it has {min(folder.iterdir()).name})" if folder.is_dir() else ""
        raise ForedraftError(f"{option} {folder} is not empty{held}; give a new or empty folder")
    for name in originals:
        if folder.resolve().is_relative_to(user_path(name).resolve()):
            raise ForedraftError(f"{option} {folder} lies inside {name}; give another folder")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. If all goes well, its files appear in the new or empty `folder`.

    A folder that exists is kept, since it may be a shell's working folder or a mount point.
    """
    folder = folder.resolve()
    partial = _staging_place(folder) / f".{folder.name}.{os.getpid()}.partial"
    try:
        partial.mkdir(parents=True)
        try:
            yield partial
            if folder.exists():
                _move_files(partial, folder)
            else:
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise ForedraftError(
            f"cannot write {folder} ({error.strerror}); check the folder and its free space"
        ) from None


def _staging_place(folder: Path) -> Path:
    """Where to build a folder's files: beside it, so that a kill leaves it empty.

    They are built inside it if it is a mount point, or if its parent cannot be written.
    """
    if folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK)):
        return folder
    return folder.parent


def _move_files(source: Path, folder: Path) -> None:
    # A model's config goes last, so that nothing loads the folder before it is whole.
    files = sorted(source.iterdir(), key=lambda path: path.name == "config.json")
    for path in files:
        if os.path.lexists(folder / path.name):
            raise ForedraftError(f"{folder} now holds a {path.name}; give a new or empty folder")
    for path in files:
        shutil.move(path, folder / path.name)


def final_name(path: Path) -> str:
    """The name that one of `atomic`'s partial files was to get. Any other file keeps its own."""
    match = _PARTIAL.fullmatch(path.name)
    return match[1] if match else path.name


def is_leftover(path: Path, names: Container[str]) -> bool:
    """Whether a kill may have left this file, while one of `names` was being written beside it."""
    is_partial = path.name != final_name(path) and final_name(path) in names
    return path.is_file() and (is_partial or bool(_SAFETENSORS_TEMPORARY.fullmatch(path.name)))


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the closest of its parents that exists."""
    absolute = path.absolute()
    return next(each for each in (absolute, *absolute.parents) if each.exists())


def remove_if_empty(folder: Path) -> None:
    """Remove an empty folder. A symbolic link to one is kept."""
    if not folder.is_symlink() and _is_empty_folder(folder):
        folder.rmdir()


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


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
