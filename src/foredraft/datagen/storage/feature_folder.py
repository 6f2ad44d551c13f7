"""Which files in a feature set's folder are ours, and deleting only those."""

from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.core.files import final_name
from foredraft.data.features.feature_set import MANIFEST, Manifest, shard_files
from foredraft.data.features.shards import SHARD_NAME
from foredraft.datagen.storage import partial_answers
from foredraft.datagen.storage.lock import LOCK, is_lock
from foredraft.methods.checkpoint.ownership import holds_something_else, json_in


def check_feature_folder(folder: Path) -> None:
    """Allow a feature set, or a folder that is new or has only hidden files, such as `.git`."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ForedraftError(f"--out {folder} is a file; give a new or empty folder")
    if (folder / LOCK).exists() and not is_lock(folder / LOCK):
        raise holds_something_else(folder, folder / LOCK)
    visible = sorted(folder.glob("[!.]*"))
    if visible and Manifest.read(folder) is None:
        raise holds_something_else(folder, visible[0])


def own_files(folder: Path) -> list[Path]:
    """The files that we wrote, with the manifest last: without it, no shard is known to be ours."""
    if folder.is_symlink() or not folder.is_dir():
        return []
    files = _partial_files(folder)
    if json_in(folder / MANIFEST).get("format") == "foredraft-features":
        files += [*shard_files(folder), *partial_answers.partial_answer_files(folder)]
        files.append(folder / MANIFEST)
    return files


def remove_partial_files(folder: Path) -> None:
    for path in _partial_files(folder):
        path.unlink()


def remove_shards(folder: Path) -> None:
    for path in shard_files(folder):
        path.unlink()


def _partial_files(folder: Path) -> list[Path]:
    """What a killed write of one of our files leaves."""
    return [
        path
        for path in folder.glob(".*.partial")
        if final_name(path) == MANIFEST
        or SHARD_NAME.fullmatch(final_name(path))
        or partial_answers.FILE_NAME.fullmatch(final_name(path))
    ]
