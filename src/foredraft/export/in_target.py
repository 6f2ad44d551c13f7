"""A copy of a target with some tensors replaced."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.targets.source import TargetSource


def write_target(source: TargetSource, tensors: Mapping[str, Tensor], out: Path) -> None:
    """Shards that do not change are hard links where that is possible, since they may be huge."""
    stored = source.checkpoint.stored
    shards, changed = {t.file for t in stored.values()}, {stored[name].file for name in tensors}
    if len(source.folders) > 1 or any(file.suffix != ".safetensors" for file in changed):
        raise ForedraftError(f"{source.spec.name} is not plain safetensors; merge or convert it")
    for file in sorted(filter(Path.is_file, source.folders[0].iterdir())):
        if file in changed:
            held = load_file(file)
            held |= {name: tensors[name] for name in held.keys() & tensors.keys()}
            try:
                save_file(held, out / file.name, metadata={"format": "pt"})
            except SafetensorError as error:
                raise OSError(None, first_line(error)) from None
            shutil.copymode(file, out / file.name)
        elif file not in shards or not _linked(file, out / file.name):
            shutil.copyfile(file, out / file.name)
    if (out / "README.md").exists():  # it may hold the target's licence
        (out / "README.md").rename(out / "README.target.md")


def _linked(file: Path, name: Path) -> bool:
    try:
        os.link(file.resolve(), name)
    except OSError:
        return False
    return True
