"""The target's tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.targets.interface import TargetSpec

# One user turn, a conversation of {"role": ..., "content": ...} messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Chat:
    def __init__(self, folder: Path, spec: TargetSpec) -> None:
        from transformers import AutoTokenizer

        # Given no files, transformers quietly builds an empty tokenizer.
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            raise ForedraftError(f"target {spec.name} has no tokenizer; add its tokenizer.json")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the Rust backend raises bare Exceptions
            raise ForedraftError(
                f"cannot load the tokenizer of {spec.name} ({first_line(error):.150}); "
                "restore its tokenizer.json"
            ) from None
        self._spec = spec
        self.has_template = bool(self._tokenizer.chat_template)
        own_end = self._tokenizer.eos_token_id
        self.end_tokens = frozenset(spec.end_tokens or ([] if own_end is None else [own_end]))

    def encode(self, prompt: Prompt, template_options: Mapping[str, Any]) -> list[int]:
        """The ids that the target should continue."""
        if not isinstance(prompt, str | list | tuple):
            raise ForedraftError("a prompt must be a string, a list of messages or a list of ids")
        if not prompt:
            raise ForedraftError("the prompt is empty; give some text")
        if all(isinstance(item, int) for item in prompt):
            ids: list[Any] = list(prompt)
        elif isinstance(prompt, str) and not self.has_template and not template_options:
            ids = self._tokenize(prompt, special=True)
        else:
            ids = self._tokenize(self._render(prompt, template_options), special=False)
        if not ids or not 0 <= min(ids) <= max(ids) < self._spec.vocabulary:
            raise ForedraftError(
                f"the prompt's tokens are not among the {self._spec.vocabulary} of "
                f"{self._spec.name}; use the model's own tokenizer"
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def user_turn(self, template_options: Mapping[str, Any]) -> tuple[list[int], frozenset[int]]:
        """The ids that open a user's turn and those that end it, for the model to fill in."""
        if not self.has_template:
            start = self._tokenizer.bos_token_id
            if start is None and not self.end_tokens:
                raise ForedraftError(f"{self._spec.name} has no token to start from; pass --data")
            return [min(self.end_tokens) if start is None else start], self.end_tokens
        mark = "FOREDRAFTPROMPT"
        before, _, after = self._render(mark, template_options).partition(mark)
        opening = self._tokenize(before.rstrip(" "), special=False)
        if not opening:
            raise ForedraftError(f"{self._spec.name} marks no user turn to continue; pass --data")
        closing = set(self._tokenize(after, special=False)) & {
            *self._tokenizer.added_tokens_decoder
        }
        return opening, self.end_tokens | closing

    def _tokenize(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ForedraftError("the prompt is not valid Unicode; pass it as UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def _render(self, prompt: Prompt, options: Mapping[str, Any]) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise ForedraftError(
                "a list prompt must hold messages with a role, or token ids; "
                "for several prompts use generate_batch"
            )
        if not self.has_template:
            raise ForedraftError(
                f"{self._spec.name} has no chat template; give plain text and no template options"
            )
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ForedraftError(
                f"the chat template failed ({first_line(error):.150}); "
                "check the messages and --chat-template-kwargs"
            ) from None
