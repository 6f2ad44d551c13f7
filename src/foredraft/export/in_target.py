"""Copying a target with some tensors replaced, since engines read MTP modules only from there."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import read_json
from foredraft.targets.source import TargetSource

# What an engine or a licence needs. A trainer's state and the user's other files stay behind.
_PART_OF_A_MODEL = re.compile(
    r"(\w+_)?config\.json|.*\.index\.json|(tokenizer|vocab|merges|tekken|chat_template)\..*"
    r"|(added_tokens|special_tokens_map)\.json|.*\.(model|tiktoken|safetensors)"
    r"|(configuration|modeling|processing|tokenization|image_processing|tool_declaration)_\w+\.py"
    r"|README\.md|(LICEN[CS]E|NOTICE|USE_POLICY).*"
)


def write_target(source: TargetSource, replacements: Mapping[str, Tensor], out: Path) -> None:
    """Copy the target's files into `out`, with `replacements` for the tensors of those names.

    Shards that do not change become hard links where that is possible, since they may be huge.
    """
    if source.is_gguf:
        raise ForedraftError(
            f"engines read MTP modules from the target's safetensors, and {source.spec.name} is a "
            "GGUF file; name those with --target"
        )
    stored = source.checkpoint.stored
    shards = {tensor.file for tensor in stored.values()}
    changed_shards = {stored[name].file for name in replacements}
    has_adapter = len(source.folders) > 1
    if has_adapter or any(shard.suffix != ".safetensors" for shard in changed_shards):
        raise ForedraftError(f"{source.spec.name} is not plain safetensors; merge or convert it")

    for file in sorted(filter(Path.is_file, source.folders[0].iterdir())):
        destination = out / file.name
        if file in changed_shards:
            _rewrite_shard(file, destination, replacements)
        elif file in shards:
            _link_or_copy(file, destination)
        elif _PART_OF_A_MODEL.fullmatch(file.name):
            _copy_without_paths(file, destination)

    # Our model card takes this name. The target's is kept, since it may hold its licence.
    if (out / "README.md").exists():
        (out / "README.md").rename(out / "README.target.md")


def _copy_without_paths(file: Path, destination: Path) -> None:
    """transformers notes in a config where the model and its tokenizer's files were loaded from."""
    if not file.name.endswith("config.json"):
        shutil.copyfile(file, destination)
        return
    config = read_json(file)
    cleaned = _without_paths(config)
    if cleaned == config:
        shutil.copyfile(file, destination)
    else:
        destination.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str) and "/" in value)
    }


def _rewrite_shard(shard: Path, destination: Path, replacements: Mapping[str, Tensor]) -> None:
    tensors = load_file(shard)
    for name in tensors.keys() & replacements.keys():
        tensors[name] = replacements[name]
    try:
        save_file(tensors, destination, metadata={"format": "pt"})
    except SafetensorError as error:
        # `atomic_folder` turns an OSError into the message about free space.
        raise OSError(None, first_line(error)) from None
    shutil.copymode(shard, destination)


def _link_or_copy(file: Path, destination: Path) -> None:
    try:
        os.link(file.resolve(), destination)
    except OSError:
        shutil.copyfile(file, destination)
