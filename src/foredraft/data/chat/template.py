"""The target's tokenizer and chat template."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.chat.images import Processor, as_parts, as_text, check_parts, image_sources
from foredraft.data.chat.text import TextStream
from foredraft.data.chat.tool_calls import with_arguments
from foredraft.targets.interface import Media
from foredraft.targets.source import TargetSource
from foredraft.targets.tokenizer import first_with

# One user turn, a conversation of {"role": ..., "content": ...} messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_MARK = "FOREDRAFTPROMPT"


class Encoded(NamedTuple):
    tokens: list[int]
    # Pixels outweigh everything else that a waiting prompt holds, so they are made again for use.
    media: Callable[[], Media] | None = None


class Chat:
    def __init__(self, source: TargetSource) -> None:
        self._source, self._spec, self._tokenizer = source, source.spec, source.tokenizer
        self.has_template = bool(self._tokenizer.chat_template)
        own_end = self._tokenizer.eos_token_id
        self.end_tokens = frozenset({*self._spec.end_tokens, own_end} - {None})

    def encode(self, prompt: Prompt, template_options: Mapping[str, Any]) -> Encoded:
        """The ids that the target should continue."""
        if not isinstance(prompt, str | list | tuple):
            raise ForedraftError("a prompt must be a string, a list of messages or a list of ids")
        if not prompt:
            raise ForedraftError("the prompt is empty; give some text")
        if all(isinstance(message, Mapping) for message in prompt):
            check_parts(prompt)  # type: ignore[arg-type]
        if image_sources(prompt):
            return self.encode_images(prompt, template_options)
        if all(isinstance(item, int) for item in prompt):
            ids: list[Any] = list(prompt)
        elif isinstance(prompt, str) and not self.has_template and not template_options:
            ids = self.tokenize(prompt, special=True)
        else:
            ids = self.tokenize_rendered(self.render(prompt, template_options))
        if not ids or not self.knows(ids):
            raise ForedraftError(
                f"the prompt's tokens are not among the {self._spec.vocabulary} of "
                f"{self._spec.name}; use the model's own tokenizer"
            )
        return Encoded(ids)

    def knows(self, ids: Sequence[int]) -> bool:
        """Whether all of these are in the target's vocabulary."""
        return 0 <= min(ids) <= max(ids) < self._spec.vocabulary

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def stream(self, stops: Sequence[str], special: bool = False) -> TextStream:
        return TextStream(self.spell if special else self.decode, stops, special)

    def continuation(self, text: str) -> list[int]:
        """The tokens of text that follows other text, so with no space added before it."""
        start, both = (self.tokenize("\n" + each, special=False) for each in ("", text))
        return both[len(start) :] if both[: len(start)] == start else self.tokenize(text, False)

    def spell(self, ids: Sequence[int]) -> str:
        """The text with its special tokens."""
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def offsets(
        self, text: str, tokens: list[int], spans: Sequence[tuple[int, int]]
    ) -> list[tuple[int, int]]:
        """Each token's characters in `text`, exactly enough to tell those within `spans`."""
        bare = self.tokenize(text, special=False)
        if self._tokenizer.is_fast:
            settings = {"add_special_tokens": False, "return_offsets_mapping": True}
            found = self._tokenizer(text, verbose=False, **settings)["offset_mapping"]
        else:
            found, start = [], 0
            for end in sorted({len(text), *(edge for span in spans for edge in span)}):
                count = len(self.tokenize(text[:end], special=False)) - len(found)
                found, start = found + [(start, end)] * count, end
        added = len(tokens) - len(bare)
        before = next((n for n in range(added) if tokens[n : n + len(bare)] == bare), added)
        return [(0, 0)] * before + list(found) + [(len(text), len(text))] * (added - before)

    @cached_property
    def reserved_options(self) -> set[str]:
        """Those that steer the rendering itself, rather than being the template's variables."""
        named = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*named, "messages", "processor_kwargs", "images", "videos", "audio"}

    def options_for_record(
        self, defaults: Mapping[str, Any], own: Mapping[str, Any], tools: list[Any] | None
    ) -> dict[str, Any]:
        """The template's options, with a row's own on top. A row never chooses the template."""
        if refused := own and sorted(own.keys() & (self.reserved_options - {"tools", "documents"})):
            raise ForedraftError(f"its chat_template_kwargs cannot set {refused[0]}; remove that")
        options = {**defaults, **own}
        if tools:
            options["tools"] = tools
        return options

    def template_source(self, options: Mapping[str, Any]) -> str:
        return self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))

    def token_bytes(self, token: int) -> bytes:
        """Also for a token that is only part of a character."""
        text, name = self.spell([token]), self._tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" not in text:
            return (" " * (name.startswith("\u2581") and text[:1] != " ") + text).encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        # Byte-level BPE spells each unprintable byte as the next character from 256 on.
        moved = [b for b in range(256) if not chr(b).isprintable() or b == 32]
        codes = [ord(each) for each in name]
        if max(codes) >= 256 + len(moved):
            return text.encode()
        return bytes(code if code < 256 else moved[code - 256] for code in codes)

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """How transformers parses this model's replies, if it can."""
        if own := getattr(self._tokenizer, "response_template", None):
            return own
        try:
            from transformers.cli.serving.utils import get_response_template

            return get_response_template(self._tokenizer, self._source.config.whole)
        except (ImportError, AttributeError):  # older releases have none of their own
            return None

    def reply_parser(self, prompt: Sequence[int], tools: list[Any] | None) -> Any:
        prefix = self.spell(prompt)
        return self._tokenizer.get_response_parser(
            self.response_template, prefix=prefix, tools=tools
        )

    def token_id(self, token: str) -> int | None:
        ids = self.tokenize(token, special=False)
        return ids[0] if len(ids) == 1 else None

    def user_turn(self, template_options: Mapping[str, Any]) -> tuple[list[int], frozenset[int]]:
        """The ids that open a user's turn and those that end it, for the model to fill in."""
        if not self.has_template:
            start = self._tokenizer.bos_token_id
            if start is None and not self.end_tokens:
                raise ForedraftError(f"{self._spec.name} has no token to start from; pass --data")
            return [min(self.end_tokens) if start is None else start], self.end_tokens
        before, _, after = self.render(_MARK, template_options).partition(_MARK)
        opening = self.tokenize_rendered(before.rstrip(" "))
        if not opening:
            raise ForedraftError(f"{self._spec.name} marks no user turn to continue; pass --data")
        closing = set(self.tokenize(after, special=False)) & {*self._tokenizer.added_tokens_decoder}
        return opening, self.end_tokens | closing

    def encode_images(self, messages: Any, options: Mapping[str, Any], answer: str = "") -> Encoded:
        """`answer` is text that follows the prompt. Some of the media's inputs must cover it."""
        if not self._spec.sees_images:
            raise ForedraftError(f"{self._spec.name} takes no images; use a vision-language model")
        if self.has_template:
            options = {"chat_template": self._tokenizer.get_chat_template(), **options}
        if answer:
            # The answer is a variable, so it stays text. Jinja drops a template's last newline.
            source = options["chat_template"].removesuffix("\n") + "{{ foredraft_answer }}"
            options = {**options, "chat_template": source, "foredraft_answer": answer}

        def media() -> Media:
            inputs = self._processor(messages, options)
            return {k: v for k, v in inputs.items() if k not in ("input_ids", "attention_mask")}

        return Encoded(self._processor(messages, options)["input_ids"][0].tolist(), media)

    @cached_property
    def _processor(self) -> Processor:
        source = self._source
        folder = first_with(source.folders, ["*processor_config.json"]) or source.folders[-1]
        return Processor(self._spec.name, folder, source.trusted)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template loses a plain string, as some for vision models do."""
        messages = [{"role": "user", "content": _MARK}]
        try:
            if _MARK in self._tokenizer.apply_chat_template(messages, tokenize=False):
                return False
            return _MARK in self._tokenizer.apply_chat_template(as_parts(messages), tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return self._spec.sees_images

    def tokenize_rendered(self, text: str) -> list[int]:
        """A template writes its own special tokens, but a processor adds any that it left out."""
        start = self._tokenizer.bos_token
        return self.tokenize(
            text, self._spec.sees_images and not (start and text.startswith(start))
        )

    def tokenize(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ForedraftError("the prompt is not valid Unicode; pass it as UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def render(self, prompt: Prompt, options: Mapping[str, Any], generating: bool = True) -> str:
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise ForedraftError(
                "a list prompt must hold messages with a role, or token ids; "
                "for several prompts use generate_batch"
            )
        if not self.has_template:
            raise ForedraftError(
                f"{self._spec.name} has no chat template; give plain text and no template options"
            )
        messages = as_parts(messages) if self._wants_parts else as_text(messages)
        if any(message.get("thinking") for message in messages) and self._wants_thought_parts:
            messages = [_thought_as_part(message) for message in messages]
        # Most templates take a tool call's arguments as an object, and a few as JSON text.
        calls = any(message.get("tool_calls") for message in messages)
        for as_object in (True, False) if calls else (True,):
            try:
                return self._tokenizer.apply_chat_template(
                    [with_arguments(message, as_object) for message in messages],
                    **{"tokenize": False, "add_generation_prompt": generating, **options},
                )
            except Exception as error:  # a template is a program, and may raise anything
                cause = first_line(error)
        raise ForedraftError(
            f"the chat template failed ({cause:.150}); "
            "check the messages and --chat-template-kwargs"
        )

    @cached_property
    def _wants_thought_parts(self) -> bool:
        answer = _thought_as_part({"role": "assistant", "content": "a", "thinking": _MARK})
        try:
            messages = [{"role": "user", "content": "q"}, answer]
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return False
        return _MARK in text and "'type'" not in text and '"type"' not in text


def _thought_as_part(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("thinking"):
        return message
    parts = [{"type": "thinking", "thinking": message["thinking"]}]
    return {"role": message["role"], "content": parts + as_parts([message])[0]["content"]} | {
        key: message[key] for key in ("tool_calls",) if key in message
    }
