"""The prompts that a measurement uses."""

from collections.abc import Sequence
from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.template import Prompt
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import as_examples, read_prompts

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")


def select_prompts(
    prompts: str | Path | Sequence[Prompt] | None, limit: int | None, field: str | None
) -> list[Example]:
    """The first `limit` prompts of a file or a list, or of the built-in ones."""
    if prompts is None or isinstance(prompts, str | Path):
        return read_prompts(_BUILT_IN if prompts is None else prompts, limit, field)
    if not prompts:
        raise ForedraftError("the list of prompts is empty; give at least one")
    return as_examples(prompts[:limit])
