"""Loading a target's tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import read_json
from foredraft.targets.interface import TargetSpec
from foredraft.targets.quiet import fix_for, quiet

_TOKENIZER_FILES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json", "*.tiktoken")


def load_tokenizer(spec: TargetSpec, folders: Sequence[Path], trusted: bool) -> Any:
    """The tokenizer of the first of `folders` that has one."""
    from transformers import AutoTokenizer

    # Given no files, transformers quietly builds an empty tokenizer.
    folder = first_with(folders, _TOKENIZER_FILES)
    if folder is None:
        raise ForedraftError(f"{spec.name} has no tokenizer; add its tokenizer.json")
    try:
        with quiet():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:  # the Rust backend raises bare Exceptions
        raise ForedraftError(
            f"cannot load the tokenizer of {spec.name} ({first_line(error):.150}); "
            + fix_for(error, "restore its tokenizer.json")
        ) from None
    processor_template = folder / "chat_template.json"
    if spec.sees_images and processor_template.exists():
        tokenizer.chat_template = read_json(processor_template).get("chat_template")
    return tokenizer


def first_with(folders: Sequence[Path], patterns: Sequence[str]) -> Path | None:
    """The first folder that holds a file matching one of the glob `patterns`."""
    for folder in folders:
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return folder
    return None
