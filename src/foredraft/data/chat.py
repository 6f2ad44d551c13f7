"""The target's tokenizer and chat template."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.images import Processor, as_parts, as_text, check_parts, image_sources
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
        self.end_tokens = frozenset(self._spec.end_tokens or {own_end} - {None})

    def encode(self, prompt: Prompt, template_options: Mapping[str, Any]) -> Encoded:
        """The ids that the target should continue."""
        if not isinstance(prompt, str | list | tuple):
            raise ForedraftError("a prompt must be a string, a list of messages or a list of ids")
        if not prompt:
            raise ForedraftError("the prompt is empty; give some text")
        if all(isinstance(message, Mapping) for message in prompt):
            check_parts(prompt)  # type: ignore[arg-type]
        if image_sources(prompt):
            return self._encode_images(prompt, template_options)
        if all(isinstance(item, int) for item in prompt):
            ids: list[Any] = list(prompt)
        elif isinstance(prompt, str) and not self.has_template and not template_options:
            ids = self._tokenize(prompt, special=True)
        else:
            ids = self._tokenize_rendered(self._render(prompt, template_options))
        if not ids or not 0 <= min(ids) <= max(ids) < self._spec.vocabulary:
            raise ForedraftError(
                f"the prompt's tokens are not among the {self._spec.vocabulary} of "
                f"{self._spec.name}; use the model's own tokenizer"
            )
        return Encoded(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def token_id(self, token: str) -> int | None:
        ids = self._tokenize(token, special=False)
        return ids[0] if len(ids) == 1 else None

    def user_turn(self, template_options: Mapping[str, Any]) -> tuple[list[int], frozenset[int]]:
        """The ids that open a user's turn and those that end it, for the model to fill in."""
        if not self.has_template:
            start = self._tokenizer.bos_token_id
            if start is None and not self.end_tokens:
                raise ForedraftError(f"{self._spec.name} has no token to start from; pass --data")
            return [min(self.end_tokens) if start is None else start], self.end_tokens
        before, _, after = self._render(_MARK, template_options).partition(_MARK)
        opening = self._tokenize_rendered(before.rstrip(" "))
        if not opening:
            raise ForedraftError(f"{self._spec.name} marks no user turn to continue; pass --data")
        closing = set(self._tokenize(after, special=False)) & {
            *self._tokenizer.added_tokens_decoder
        }
        return opening, self.end_tokens | closing

    def _encode_images(self, messages: Any, options: Mapping[str, Any]) -> Encoded:
        if not self._spec.sees_images:
            raise ForedraftError(f"{self._spec.name} takes no images; use a vision-language model")
        if self.has_template:
            options = {"chat_template": self._tokenizer.get_chat_template(), **options}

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
        try:
            messages = [{"role": "user", "content": _MARK}]
            return _MARK not in self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return self._spec.sees_images

    def _tokenize_rendered(self, text: str) -> list[int]:
        """A template writes its own special tokens, but a processor adds any that it left out."""
        start = self._tokenizer.bos_token
        return self._tokenize(
            text, self._spec.sees_images and not (start and text.startswith(start))
        )

    def _tokenize(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ForedraftError("the prompt is not valid Unicode; pass it as UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def _render(self, prompt: Prompt, options: Mapping[str, Any]) -> str:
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
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ForedraftError(
                f"the chat template failed ({first_line(error):.150}); "
                "check the messages and --chat-template-kwargs"
            ) from None
