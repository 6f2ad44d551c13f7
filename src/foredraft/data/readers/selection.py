"""The prompts that a measurement uses."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from foredraft.core.errors import ForedraftError
from foredraft.core.options import Options
from foredraft.data.chat.template import Prompt
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import as_rows, read_prompts

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")


class Selection(Options):
    """The prompts."""

    limit: int | None = Field(None, ge=1)
    """Use only the first so many."""
    field: str | None = None
    """The field that holds the prompt, messages or token ids. Default: detected."""


def select_prompts(
    prompts: str | Path | Sequence[Prompt] | None, chosen: Selection
) -> list[Example]:
    if prompts is None or isinstance(prompts, str | Path):
        return read_prompts(_BUILT_IN if prompts is None else prompts, chosen.limit, chosen.field)
    if not prompts:
        raise ForedraftError("the list of prompts is empty; give at least one")
    return as_rows(prompts[: chosen.limit])
