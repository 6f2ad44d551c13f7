"""The user's cache of drafters: `train` writes there without --out, and `--drafter auto` reads."""

import os
from pathlib import Path

from pydantic import ValidationError

from foredraft.core.files import user_path
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.ownership import json_in
from foredraft.targets.source import TargetSource
from foredraft.targets.weight_sample import WeightSample


def cache_folder() -> Path:
    """It holds a folder for each target, named by the fingerprint of its weights."""
    if own := os.environ.get("FOREDRAFT_CACHE"):
        return user_path(own) / "drafters"
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "foredraft" / "drafters"


def cached_drafter(source: TargetSource, method: str) -> Path:
    """Where this method's drafter for this target goes. It is an ordinary training run's folder."""
    return cache_folder() / source.fingerprint / method


def cached_drafters(source: TargetSource) -> list[Path]:
    """The folders of this target's drafters, finished or not, and of its other quantisations'."""
    return sorted(
        folder
        for folder in cache_folder().glob("*/*")
        if folder.is_dir()
        and (folder.parent.name == source.fingerprint or _is_for_requantised(folder, source))
    )


def _is_for_requantised(folder: Path, source: TargetSource) -> bool:
    try:
        sample = WeightSample.model_validate(json_in(folder / CONFIG)["foredraft"]["target_sample"])
    except (KeyError, TypeError, ValidationError):  # nothing says that it is this model's
        return False
    return source.is_requantised(sample)
