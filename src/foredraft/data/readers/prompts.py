"""Prompts for decoding. They come through the same reader as training data."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.masks import Masker
from foredraft.data.chat.template import Chat, Encoded, Prompt
from foredraft.data.readers.examples import BadRecord, Columns, Example, read_examples


def as_examples(prompts: Sequence[Prompt]) -> list[Example]:
    return [Example(prompt, f"prompt {number}") for number, prompt in enumerate(prompts, start=1)]


def read_prompts(
    source: str | Path, limit: int | None = None, field: str | None = None
) -> list[Example]:
    """A bad record is an error here, since the results must line up with the records."""
    examples = []
    for example in itertools.islice(read_examples(source, Columns(field=field)), limit):
        if isinstance(example, BadRecord):
            raise example
        examples.append(example)
    if not examples:
        raise ForedraftError(f'{source} holds no prompts; write rows such as {{"prompt": "..."}}')
    return examples


def with_system(
    example: Example, text: str, chat: Chat, template_options: Mapping[str, Any]
) -> Example:
    """The example with this system message first, unless it has one of its own."""
    if not chat.has_template:
        raise ForedraftError("the model has no chat template to place --system; drop it")
    if not example.prompt or not isinstance(example.prompt, str | list | tuple):
        return example  # `encode_prompt` says what is wrong with it
    messages = example.messages
    if example.verbatim or not all(isinstance(message, Mapping) for message in messages):
        raise ForedraftError(
            f"{example.where} is raw text or token ids, with no place for --system; "
            "drop it, or give messages"
        )
    if any(message.get("role") in ("system", "developer") for message in messages):
        return example
    chat.check_takes_system(template_options)
    return dataclasses.replace(example, prompt=[{"role": "system", "content": text}, *messages])


def is_chat(example: Example, chat: Chat) -> bool:
    """Any other prompt is raw text or token ids, or has a fault that `encode_prompt` names."""
    prompt = example.prompt
    if not chat.has_template or example.verbatim:
        return False
    if not isinstance(prompt, str | list | tuple) or not prompt:
        return False
    return all(isinstance(each, Mapping) and "role" in each for each in example.messages)


def encode_prompt(
    example: Example, chat: Chat, template_options: Mapping[str, Any], own_tags: str = ""
) -> Encoded:
    """A message's text stays text, as in decoding. See `Chat.encode_literally` for `own_tags`."""
    try:
        options = chat.options_for_record(template_options, example.template_options, example.tools)
        if is_chat(example, chat):
            return chat.encode_chat(
                example.messages, options, limit=None, literal=True, own_tags=own_tags
            )
        opening = example.verbatim and Masker(chat, template_options).opening(str(example.prompt))
        return chat.encode(opening or example.prompt, options)
    except ForedraftError as error:
        raise ForedraftError(f"{example.where}: {error}") from None
