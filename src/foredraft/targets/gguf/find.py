"""From a name that a user gives to a GGUF file: a path, a folder, or OWNER/REPO:Q4_K_M."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.core.hub import HubName, cached_files, download, hub_files
from foredraft.targets.gguf.header import MAGIC

SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)

_TAG = re.compile(r":([^@]*)")  # before or after a revision
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
# Files that accompany a model in its repository, and are not it.
_COMPANION = re.compile(r"mmproj|^imatrix|[._-]imatrix\.gguf$|^(mtp|eagle3|dflash)-", re.IGNORECASE)
_TYPE = r"(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*"
_TYPE_IN_NAME = re.compile(rf"(?<![A-Z0-9]){_TYPE}(?![A-Z0-9])")


def find_gguf(name: str | Path, what: str) -> Path | None:
    """The GGUF file that `name` stands for, downloaded if need be. None if it is something else.

    A folder or repository stands for one if it has no other weights. `what` is as in `locate`.
    """
    path = user_path(name)
    if path.is_file():
        return path if _is_gguf_name(path.name) or _has_magic(path) else None
    if path.is_dir():
        return _in_folder(path, None, what) if str(name) else None
    folder, _, tag = str(name).rpartition(":")
    if folder and user_path(folder).is_dir():
        return _in_folder(user_path(folder), tag, what)
    tagged = _TAG.search(str(name))
    on_hub = HubName.parse(_TAG.sub("", str(name), count=1))
    if on_hub and "/" in on_hub.repo and not _is_gguf_name(str(on_hub.at(None))):
        return _on_hub(on_hub, tagged[1] if tagged else None, what)
    if _is_gguf_name(path.name):
        raise ForedraftError(
            f"{what} {name} does not exist; check the path, or name a file on the hub as "
            "OWNER/REPO:Q4_K_M"
        )
    return None


def _is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _has_magic(path: Path) -> bool:
    """For a file with no suffix, as in Ollama's store."""
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _in_folder(folder: Path, tag: str | None, what: str) -> Path | None:
    try:
        files = [path.name for path in folder.iterdir()]
        files += [f"{path.parent.name}/{path.name}" for path in folder.glob("*/*.gguf")]
    except OSError:
        return None
    shards = _choose(files, str(folder), tag, what)
    return folder / shards[0] if shards else None


def _on_hub(repo: HubName, tag: str | None, what: str) -> Path | None:
    if tag is None:
        # Do not ask the hub about an ordinary model. A GGUF repository may have a config too.
        if "config.json" in cached_files(repo) and "gguf" not in str(repo).lower():
            return None
        try:
            files = hub_files(repo, what)
        except ForedraftError:  # `locate` meets the same fault, and reports it
            return None
    else:
        files = hub_files(repo, what)
    shards = _choose(files, str(repo), tag, what)
    if not shards:
        return None
    return download(repo, [glob.escape(shard) for shard in shards], what) / shards[0]


def _choose(files: list[str], place: str, tag: str | None, what: str) -> list[str]:
    """The shards of the one model among `files` that has this tag. Empty if it is no GGUF model."""
    models = _models(files)
    if tag is None:
        if not models or any(file.endswith(_OTHER_WEIGHTS) for file in files):
            return []
        matches = list(models)
    elif not models:
        raise ForedraftError(f"{what} {place} has no GGUF model; drop :{tag}, or name another")
    else:
        matches = _with_tag(models, tag)
    if len(matches) == 1:
        return models[matches[0]]

    choices = _short_names(matches or list(models))
    if not matches:
        problem = f"has no GGUF file of the type {tag!r}"
    else:
        problem = f"has {len(matches)} GGUF models" + (f" of the type {tag}" if tag else "")
    raise ForedraftError(
        f"{what} {place} {problem}; name one as in {place}:{choices[0]}, from {', '.join(choices)}"
    )


def _models(files: Iterable[str]) -> dict[str, list[str]]:
    """The shards of each model, by the name that it would have as one file."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        name = PurePosixPath(file).name
        if _is_gguf_name(name) and not name.startswith(".") and not _COMPANION.search(name):
            shard = SHARD_NAME.fullmatch(file)
            whole = f"{shard['stem']}.gguf" if shard else file
            # Some repositories have a model both whole and split.
            if not shard or whole not in files:
                models.setdefault(whole, []).append(file)
    return models


def _with_tag(models: dict[str, list[str]], tag: str) -> list[str]:
    """The models whose type is `tag`, or which have a file of that name."""
    tag = tag.upper()
    by_name = [
        model
        for model, shards in models.items()
        if tag in [name.upper() for name in (model, *shards)]
    ]
    by_type = [model for model in models if _type_of(model) == tag]
    # Unsloth's UD-Q4_K_XL also answers to Q4_K_XL.
    return by_name or by_type or [model for model in models if _type_of(model) == f"UD-{tag}"]


def _type_of(model: str) -> str | None:
    """The last type that the path names, whole, so that Q4_K is not found in Q4_K_M."""
    found = _TYPE_IN_NAME.findall(model.upper())
    return found[-1] if found else None


def _short_names(models: list[str]) -> list[str]:
    """What to call each model: its type, or its file's name if that is not enough."""
    types = [_type_of(model) for model in models]
    return [
        name if name and types.count(name) == 1 else model
        for model, name in zip(models, types, strict=True)
    ]
