"""The key under which release 0.1.0 stored a record of the data.

A key is a hash of the record as it was read, and that release read many differently: it left
out contexts and histories, and kept tools and calls as they were spelt. This file repeats its
reading only to find its stored records again, so it must not follow changes to `examples.py`.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import anchored, image_sources, with_images
from foredraft.data.features.samples import key_of
from foredraft.datagen.options import DataConfig

Fields = dict[str, Any]

_LISTS = ("messages", "conversations", "conversation", "input_ids", "token_ids", "turns")
_FIELDS = (*_LISTS, "prompt", "instruction", "question", "query", "problem", "text", "input")
_ANSWERS = ("response", "output", "answer", "completion", "solution")
_MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_SPEAKERS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"),
    "tool": ("observation", "function", "function_response", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in (role, *names)}


def released_key(value: Any, folder: Path, options: DataConfig) -> int | None:
    """None for a record that the release rejected. Its images' paths start from `folder`."""
    try:
        prompt, followups, tools, mask, answer = _read(value, folder, options)
    except (LookupError, TypeError, ValueError, ForedraftError):
        return None
    if image_sources(prompt):  # it hashed their paths, where we hash their bytes
        prompt = json.loads(json.dumps(prompt, default=str))
    return key_of(prompt, followups, tools, mask, answer if options.answers == "data" else ())


def _read(value: Any, folder: Path, options: DataConfig) -> tuple[Any, Any, Any, Any, Any]:
    """The prompt, the later user turns, the tools, the loss mask and the answer."""
    names = (options.field.strip().lower(),) if options.field else _FIELDS
    fields = _filled(value) if isinstance(value, dict) else {names[-1]: value}
    name = next((each for each in names if each in fields), names[0])
    content = fields[name]
    if (name in _LISTS or options.field) and isinstance(_unpacked(content), list):
        content = _unpacked(content)
    tools = _unpacked(fields.get("tools")) or None
    images = fields.get("images") or fields.get("image")
    followups = []
    if isinstance(content, str):
        if name == "text" and not options.answer_field and not images:
            return content, (), tools, None, ()
        material = name == "instruction" and (fields.get("input") or fields.get("context"))
        messages = [_turn("user", f"{content}\n\n{material}" if material else content)]
    elif all(isinstance(item, int) for item in content):
        return content, (), tools, _mask(fields), ()
    elif all(isinstance(item, dict) for item in content):
        messages = [_message(item) for item in content]
    else:
        messages = [_turn("user", content[0])]
        followups = content[1:]
    if messages[-1]["role"] != "assistant":
        messages += _answer(fields, options.answer_field)
    if isinstance(fields.get("system"), str) and messages[0]["role"] != "system":
        messages.insert(0, _turn("system", fields["system"]))
    end = 1 + max(at for at, message in enumerate(messages) if message["role"] != "assistant")
    return _prompt(messages[:end], images, folder), followups, tools, None, messages[end:]


def _prompt(messages: Any, images: Any, folder: Path) -> Any:
    if images:
        messages = with_images(messages, images if isinstance(images, list) else [images])
    if image_sources(messages):
        return anchored(messages, folder)
    is_one_text = len(messages) == 1 and isinstance(messages[0]["content"], str)
    return messages[0]["content"] if is_one_text else messages


def _answer(fields: Fields, wanted: str | None) -> list[Fields]:
    for name in (wanted.strip().lower(),) if wanted else _ANSWERS:
        value = fields.get(name)
        if isinstance(value, str | int | float):
            return [_turn("assistant", str(value))]
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            with suppress(KeyError):  # an unknown role
                return [_message(item) for item in value]
    return []


def _message(item: Mapping[str, Any]) -> Fields:
    rest = _filled(item)
    speaker = str(rest.pop("role", None) or rest.pop("from", None)).strip().lower()
    content = rest.pop("content", None) or rest.pop("value", "")
    thought = next(filter(None, (rest.pop(name, None) for name in _REASONING)), "")
    if isinstance(content, list):
        content, thought_in_parts = _content_and_thought(content)
        thought = f"{thought}{thought_in_parts}"
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if speaker == "function_call" and isinstance(call := _unpacked(content), dict):
        content = ""
        rest["tool_calls"] = [{"type": "function", "function": call}]
    if thought:
        rest |= dict.fromkeys(_REASONING, str(thought))
    return _turn(_ROLES[speaker], content) | rest


def _content_and_thought(parts: list[Any]) -> tuple[Any, str]:
    shown, thought = [], ""
    for given in parts:
        part = _filled(given) if isinstance(given, dict) else {"text": given}
        kind = str(part.get("type", "text")).lower()
        if kind in _REASONING:
            thought += str(part.get(kind) or part.get("text", ""))
        elif kind in ("text", "input_text", "output_text"):
            shown.append({"type": "text", "text": str(part.get("text", ""))})
        else:
            shown.append(part | {"type": kind})
    if all(part["type"] == "text" for part in shown):
        return "".join(part["text"] for part in shown), thought
    return shown, thought


def _mask(fields: Fields) -> list[bool] | None:
    for name in _MASKS:
        if (values := _unpacked(fields.get(name))) is not None:
            return [value != -100 if name == "labels" else bool(value) for value in values]
    return None


def _turn(role: str, content: Any) -> Fields:
    return {"role": role, "content": content}


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _filled(fields: Mapping[str, Any]) -> Fields:
    """The fields that are not empty, by their names in lower case."""
    kept = ((name, value) for name, value in fields.items() if value not in (None, "", []))
    return {str(name).strip().lower(): value for name, value in kept}
