"""Reading prompt files: JSON Lines, a JSON array, or text with a prompt on each line."""

import codecs
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path
from foredraft.data.chat import Chat, Encoded, Prompt
from foredraft.data.images import anchored, image_sources, with_images

_FIELDS = ("messages", "prompt", "turns", "instruction", "question")
_EXAMPLE = 'write rows such as {"prompt": "..."}'


@dataclass(frozen=True)
class PromptRow:
    prompt: Prompt
    where: str  # for error messages
    category: str = "uncategorized"

    def encode(self, chat: Chat, template_options: Mapping[str, Any]) -> Encoded:
        try:
            return chat.encode(self.prompt, template_options)
        except ForedraftError as error:
            raise ForedraftError(f"{self.where}: {error}") from None


def as_rows(prompts: Sequence[Prompt]) -> list[PromptRow]:
    return [PromptRow(prompt, f"prompt {number}") for number, prompt in enumerate(prompts, start=1)]


def read_prompts(path: str | Path, limit: int | None = None) -> list[PromptRow]:
    """Every row is checked here, so that no bad one turns up in the middle of a long run."""
    try:
        text = _decode(user_path(path).read_bytes())
    except OSError as error:
        raise ForedraftError(f"cannot read {path} ({error.strerror}); check the path") from None
    except UnicodeError:
        raise ForedraftError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    values = itertools.islice(_values(Path(path), text), limit)
    rows = [_row(value, f"{path}, {where}", user_path(path).parent) for where, value in values]
    if not rows:
        raise ForedraftError(f"{path} holds no prompts; {_EXAMPLE}")
    return rows


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig")
    if "\0" in text:
        raise UnicodeError
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".txt" and not text.lstrip().startswith('{"'):
        lines = enumerate(text.split("\n"), start=1)
        yield from ((f"line {number}", line.strip()) for number, line in lines if line.strip())
        return
    # Reading value after value takes JSON Lines and pretty-printed JSON alike.
    decoder, at, line = json.JSONDecoder(), 0, 1
    while True:
        start = at
        while at < len(text) and (text[at].isspace() or text[at] == "\ufeff"):
            at += 1
        if at == len(text):
            return
        line += text.count("\n", start, at)
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ForedraftError(
                f"{path}, line {line} does not start valid JSON ({first_line(error)}); "
                f"{_EXAMPLE}, or use a .txt file with a prompt on each line"
            ) from None
        if isinstance(value, list) and not (value and _is_message(value[0])):
            yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        line, at = line + text.count("\n", at, end), end


def _row(value: Any, where: str, folder: Path) -> PromptRow:
    fields = _lower(value) if isinstance(value, dict) else {"prompt": value}
    prompt = _prompt(fields, where)
    if images := fields.get("images") or fields.get("image"):
        try:
            prompt = with_images(prompt, images if isinstance(images, list) else [images])
        except ForedraftError as error:
            raise ForedraftError(f"{where}: {error}") from None
    if image_sources(prompt):
        prompt = anchored(prompt, folder)
    return PromptRow(prompt, where, _category(fields))


def _prompt(fields: dict[str, Any], where: str) -> Any:
    field = next((name for name in _FIELDS if fields.get(name) is not None), None)
    if field is None:
        raise ForedraftError(f"{where} has none of the fields {', '.join(_FIELDS)}; {_EXAMPLE}")
    prompt = fields[field]
    if field == "turns" and isinstance(prompt, list) and prompt:
        prompt = prompt[0]
    if field == "instruction" and isinstance(prompt, str):
        if material := fields.get("input") or fields.get("context"):
            prompt += f"\n\n{material}"
    elif isinstance(prompt, list) and all(map(_is_message, prompt)):
        prompt = [{**message, "role": message["role"].lower()} for message in map(_lower, prompt)]
        while prompt and prompt[-1]["role"] == "assistant":  # the target writes its own answer
            prompt.pop()
        if prompt:
            return prompt
    if not isinstance(prompt, str) or not prompt.strip():
        raise ForedraftError(f"{where} has no text in {field!r}; fill it in or remove the row")
    return prompt


def _category(fields: dict[str, Any]) -> str:
    category = fields.get("category")
    return PromptRow.category if category in (None, "") else str(category).strip()


def _lower(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(_lower(value).get("role"), str)
