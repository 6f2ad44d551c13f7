"""The user's cache of drafters: `train` writes there without --out, and `--drafter auto` reads."""

import os
from pathlib import Path

from foredraft.core.files import user_path
from foredraft.targets.source import TargetSource


def cache_folder() -> Path:
    """It holds a folder for each target, named by the fingerprint of its weights."""
    if own := os.environ.get("FOREDRAFT_CACHE"):
        return user_path(own) / "drafters"
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "foredraft" / "drafters"


def cached_drafter(source: TargetSource, method: str) -> Path:
    """Where this method's drafter for this target goes. It is an ordinary training run's folder."""
    return cache_folder() / source.fingerprint / method


def cached_drafters(source: TargetSource) -> list[Path]:
    """The folders of this target's drafters, finished or not."""
    folders = (cache_folder() / source.fingerprint).glob("*")
    return sorted(folder for folder in folders if folder.is_dir())
