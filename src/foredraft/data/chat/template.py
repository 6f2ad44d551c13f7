"""The target's tokenizer and chat template."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.chat.images import Processor, as_parts, as_text, check_parts, image_sources
from foredraft.data.chat.literal import Disguise, Marks, any_of
from foredraft.data.chat.text import TextStream
from foredraft.data.chat.tool_calls import with_arguments
from foredraft.data.schema import check_depth, levels
from foredraft.targets.interface import Media
from foredraft.targets.source import TargetSource
from foredraft.targets.tokenizer import first_with

# One user turn, a conversation of {"role": ..., "content": ...} messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_PROBE = "FOREDRAFTPROMPT"  # rendered in place of a message, to see what a template does with it
_TAG = re.compile(r"<\S+>|\[\S+\]")
# A text that may be far too long is counted in pieces, as tokenizing takes 150 bytes a character.
_PIECE_CHARACTERS = 1 << 14
_TOKENS_PER_CUT = 16  # more than a cut between two pieces adds
_USUAL_TOKEN_CHARACTERS = 4


class PromptTooLong(ForedraftError):
    """A prompt leaves no room for an answer in the model's context, or in the KV cache."""


class Encoded(NamedTuple):
    """A prompt as the target takes it: token ids, and the inputs for its images if it has any."""

    tokens: list[int]
    # Pixels outweigh everything else that a waiting prompt holds, so they are made again for use.
    media: Callable[[], Media] | None = None


class Chat:
    """Converts between prompts, text and token ids, with one target's tokenizer and template."""

    def __init__(self, source: TargetSource) -> None:
        self._source = source
        self._spec = source.spec
        self._tokenizer = source.tokenizer
        self._token_bytes: dict[int, bytes] = {}
        self.has_template = bool(self._tokenizer.chat_template)
        self.end_tokens = frozenset({*self._spec.end_tokens, self._tokenizer.eos_token_id} - {None})

    # From prompts to tokens

    def encode(self, prompt: Prompt, template_options: Mapping[str, Any]) -> Encoded:
        """The ids that the target should continue. A special token's spelling is that token."""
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
        return self._checked(ids)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        *,
        limit: int | None,
        literal: bool,
        own_tags: str = "",
    ) -> Encoded:
        """As `encode`, or with `literal` as `encode_literally`. See `check_length` for `limit`."""
        check_parts(messages)
        if image_sources(messages):
            messages = as_parts(messages)
            parts = (part for message in messages for part in message["content"])
            self.check_length("".join(str(part.get("text", "")) for part in parts), limit)
            if literal:
                messages = self.disguise.messages(messages, own_tags)
                options = self.disguise.options(options)
            return self.encode_images(messages, options)
        if literal:
            return self._checked(self.encode_literally(messages, options, own_tags, limit))
        text = self.render(messages, options)
        self.check_length(text, limit)
        return self._checked(self.tokenize_rendered(text))

    def check_length(self, text: str, limit: int | None) -> None:
        """Refuse a text that is far over `limit` tokens, at a cost that the limit bounds."""
        if limit is None or _is_short(len(text), limit):
            return
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            at_least += len(self.tokenize(piece, special=False)) - _TOKENS_PER_CUT
            if at_least > limit:
                raise PromptTooLong(
                    f"the text has over {limit} tokens, which is too long for the context; "
                    "shorten it"
                )

    def _checked(self, ids: list[int]) -> Encoded:
        if not ids or not self.knows(ids):
            raise ForedraftError(
                f"the prompt's tokens are not among the {self._spec.vocabulary} of "
                f"{self._spec.name}; use the model's own tokenizer"
            )
        return Encoded(ids)

    def encode_literally(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        own_tags: str = "",
        limit: int | None = None,
    ) -> list[int]:
        """As `encode`, but a control token's spelling in a message or an option is ordinary text.

        So only the template can end a turn or open one. The spellings in `own_tags` keep their
        meaning in the system's and the assistant's messages.
        """
        if limit is not None:
            self._check_raw_length(messages, options, limit)
        marks = self.new_marks()
        rendered = self.render(marks.messages(messages, own_tags), marks.options(options))
        self.check_length(marks.restore(rendered), limit)
        return self.tokenize_marked(rendered, marks)

    def _check_raw_length(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], limit: int
    ) -> None:
        """Refuse a long chat before it is searched. What the template drops does not count."""
        given = [*messages, *options.values()]
        check_depth(given, "a message, a tool or a template's variable")
        texts = (each for level in levels(given) for each in level if isinstance(each, str))
        if _is_short(sum(map(len, texts)), limit):
            return
        try:
            rendered = self.render(messages, options)
        except ForedraftError:  # perhaps for a spelling that is yet to be hidden
            return
        self.check_length(rendered, limit)

    def new_marks(self) -> Marks:
        return Marks(self._control_spellings)

    @cached_property
    def disguise(self) -> Disguise:
        return Disguise(self._control_spellings)

    def tokenize_marked(self, text: str, marks: Marks, continues: bool = False) -> list[int]:
        """Tokenize what the template wrote, with each mark as the ordinary text that it hides.

        With `continues`, the text follows other text, as in `continuation`.
        """
        tokenize_start = self.continuation if continues else self.tokenize_rendered
        if marks.stem not in text:
            return tokenize_start(text)
        tokens: list[int] = []
        unmarked = ""  # the text since the last marked part, to be tokenized as usual
        for part in self._control_spellings.split(text):
            if marks.stem not in part:
                unmarked += part
                continue
            tokens += self.tokenize(unmarked, False) if tokens else tokenize_start(unmarked)
            unmarked = ""
            tokens += self.continuation(marks.restore(part), literal=True)
        return tokens + self.tokenize(unmarked, False)

    def encode_images(self, messages: Any, options: Mapping[str, Any], answer: str = "") -> Encoded:
        """Encode a conversation that has images, through the target's processor.

        `answer` is text that follows the prompt. It goes through the processor too, since some of
        the model's image inputs have an entry for each token.
        """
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
            text_inputs = ("input_ids", "attention_mask")
            return {name: value for name, value in inputs.items() if name not in text_inputs}

        tokens = self._processor(messages, options)["input_ids"][0].tolist()
        return Encoded(tokens, media)

    def render(self, prompt: Prompt, options: Mapping[str, Any], generating: bool = True) -> str:
        """Apply the chat template. With `generating`, the text ends by opening an answer."""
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
        keywords = {"tokenize": False, "add_generation_prompt": generating, **options}
        # Most templates take a tool call's arguments as an object, and a few as JSON text.
        has_calls = any(message.get("tool_calls") for message in messages)
        attempts = (True, False) if has_calls else (True,)
        for as_object in attempts:
            try:
                converted = [with_arguments(message, as_object) for message in messages]
                return self._tokenizer.apply_chat_template(converted, **keywords)
            except Exception as error:  # a template is a program, and may raise anything
                cause = first_line(error)
        raise ForedraftError(
            f"the chat template failed ({cause:.150}); "
            "check the messages and --chat-template-kwargs"
        )

    def tokenize(self, text: str, special: bool, literal: bool = False) -> list[int]:
        """With `special`, the tokenizer adds its own special tokens, such as BOS.

        With `literal`, it adds none, and takes no part of the text for a control token.
        """
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ForedraftError("the prompt is not valid Unicode; pass it as UTF-8") from None
        if not literal:
            return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        if not self._tokenizer.is_fast:
            return self._tokenizer.encode(
                text, add_special_tokens=False, verbose=False, split_special_tokens=True
            )
        tokens = []
        for token in self._plain_tokenizer.encode_batch([text])[0].ids:
            # A vocabulary may have a control token among its ordinary pieces.
            name = self._control_tokens.get(token)
            if name and name in text:
                tokens += [each for character in name for each in self.continuation(character)]
            else:
                tokens.append(token)
        return tokens

    def tokenize_rendered(self, text: str) -> list[int]:
        """Tokenize what the chat template wrote.

        A template writes its own special tokens, but a processor adds any that it left out. So does
        llama.cpp, and some GGUF files' templates rely on that.
        """
        bos = self._tokenizer.bos_token
        has_bos = bool(bos) and text.startswith(bos)
        adds_missing = self._spec.sees_images or self._source.is_gguf
        return self.tokenize(text, special=adds_missing and not has_bos)

    def continuation(self, text: str, literal: bool = False) -> list[int]:
        """The tokens of text that follows other text, so with no space added before it."""
        newline = self.tokenize("\n", special=False)
        after_newline = self.tokenize("\n" + text, special=False, literal=literal)
        if after_newline[: len(newline)] == newline:
            return after_newline[len(newline) :]
        return self.tokenize(text, special=False, literal=literal)

    def token_id(self, token: str) -> int | None:
        """The id of a text that is exactly one token, or None."""
        ids = self.tokenize(token, special=False)
        return ids[0] if len(ids) == 1 else None

    def knows(self, ids: Sequence[int]) -> bool:
        """Whether all of these are in the target's vocabulary."""
        return 0 <= min(ids) <= max(ids) < self._spec.vocabulary

    def offsets(
        self, text: str, tokens: list[int], spans: Sequence[tuple[int, int]]
    ) -> list[tuple[int, int]]:
        """Each token's range of characters in `text`, exactly enough to tell those within `spans`.

        Special tokens that the tokenizer added get an empty range at the start or the end.
        """
        text_tokens = self.tokenize(text, special=False)
        if self._tokenizer.is_fast:
            encoding = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            offsets = list(encoding["offset_mapping"])
        else:
            offsets = self._coarse_offsets(text, spans)
        added = len(tokens) - len(text_tokens)
        added_before = added
        for start in range(added):
            if tokens[start : start + len(text_tokens)] == text_tokens:
                added_before = start
                break
        at_end = (len(text), len(text))
        return [(0, 0)] * added_before + offsets + [at_end] * (added - added_before)

    def _coarse_offsets(self, text: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """For a tokenizer with no offsets: all tokens between two edges of spans share a range."""
        edges = {edge for span in spans for edge in span}
        offsets: list[tuple[int, int]] = []
        start = 0
        for end in sorted(edges | {len(text)}):
            count = len(self.tokenize(text[:end], special=False)) - len(offsets)
            offsets += [(start, end)] * count
            start = end
        return offsets

    def user_turn(self, template_options: Mapping[str, Any]) -> tuple[list[int], frozenset[int]]:
        """The ids that open a user's turn and those that end it, for the model to fill in."""
        if not self.has_template:
            start = self._tokenizer.bos_token_id
            if start is None:
                if not self.end_tokens:
                    raise ForedraftError(
                        f"{self._spec.name} has no token to start from; pass --data"
                    )
                start = min(self.end_tokens)
            return [start], self.end_tokens
        before, _, after = self.render(_PROBE, template_options).partition(_PROBE)
        opening = self.tokenize_rendered(before.rstrip(" "))
        if not opening:
            raise ForedraftError(f"{self._spec.name} marks no user turn to continue; pass --data")
        added_tokens = set(self._tokenizer.added_tokens_decoder)
        closing = added_tokens.intersection(self.tokenize(after, special=False))
        return opening, self.end_tokens | closing

    # From tokens to text

    def decode(self, ids: Sequence[int]) -> str:
        """The text without its special tokens."""
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def spell(self, ids: Sequence[int]) -> str:
        """The text with its special tokens."""
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def stream(self, stops: Sequence[str], kept: frozenset[int] = frozenset()) -> TextStream:
        """A detokenizer for one request. Of the special tokens, its text has only those `kept`."""
        if not kept:
            return TextStream(self.decode, stops)
        dropped = self.special_tokens - kept

        def decode(ids: Sequence[int]) -> str:
            return self.spell([token for token in ids if token not in dropped])

        return TextStream(decode, stops, kept)

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes of a token, which may be only part of a character."""
        if token not in self._token_bytes:
            self._token_bytes[token] = self._find_bytes(token)
        return self._token_bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        text = self.spell([token])
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" not in text:
            # SentencePiece marks a leading space with U+2581, and drops it from a lone token.
            if name.startswith("\u2581") and not text.startswith(" "):
                text = " " + text
            return text.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", name):  # byte fallback
            return bytes.fromhex(name[3:5])
        return _byte_level_bytes(name) or text.encode()

    @property
    def response_template(self) -> dict[str, Any] | None:
        """How transformers parses this model's replies, if its tokenizer says."""
        return getattr(self._tokenizer, "response_template", None) or None

    def reply_parser(self, prompt: Sequence[int], tools: list[Any] | None) -> Any:
        """transformers' streaming parser, which splits a reply into thought, text and calls."""
        return self._tokenizer.get_response_parser(
            self.response_template, prefix=self.spell(prompt), tools=tools
        )

    # The vocabulary

    @property
    def vocabulary(self) -> int:
        return self._spec.vocabulary

    @property
    def context(self) -> int:
        return self._spec.context

    @cached_property
    def num_tokens(self) -> int:
        """In the tokenizer. The model's `vocabulary` is often padded to more."""
        return len(self._tokenizer)

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched before any merge, special or not, by their spelling."""
        added = self._tokenizer.added_tokens_decoder
        special = zip(
            self._tokenizer.all_special_tokens, self._tokenizer.all_special_ids, strict=True
        )
        return {each.content: token for token, each in added.items()} | dict(special)

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        """Those that `decode` leaves out."""
        added = self._tokenizer.added_tokens_decoder
        flagged = (token for token, each in added.items() if each.special)
        return frozenset({*flagged, *self._tokenizer.all_special_ids})

    def special_tokens_in(self, text: str) -> frozenset[int]:
        spelled = (self.added_tokens[each] for each in self._control_spellings.findall(text))
        return self.special_tokens.intersection(spelled)

    def tokenizer_json(self) -> str | None:
        """The contents of a tokenizer.json, or None for a tokenizer that is written in Python."""
        return self._tokenizer.backend_tokenizer.to_str() if self._tokenizer.is_fast else None

    @cached_property
    def _control_tokens(self) -> dict[int, str]:
        """The special tokens, and any other added tag that the template writes, as DeepSeek's."""
        template = self._tokenizer.chat_template or ""
        source = " ".join(template.values()) if isinstance(template, dict) else template
        return {
            token: spelling
            for spelling, token in self.added_tokens.items()
            if token in self.special_tokens or (_TAG.fullmatch(spelling) and spelling in source)
        }

    @cached_property
    def _control_spellings(self) -> re.Pattern[str]:
        return any_of(self._control_tokens.values())

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        """One with no added tokens, on the same vocabulary in memory.

        transformers' `split_special_tokens` is a switch on the shared tokenizer, so it would also
        affect what other threads tokenize meanwhile.
        """
        backend = self._tokenizer.backend_tokenizer
        plain = Tokenizer(backend.model)
        plain.normalizer = backend.normalizer
        plain.pre_tokenizer = backend.pre_tokenizer
        return plain

    # The template and its options

    @cached_property
    def reserved_options(self) -> set[str]:
        """Options that steer the rendering itself, rather than being the template's variables."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*parameters, "messages", "processor_kwargs", "images", "videos", "audio"}

    def options_for_record(
        self, defaults: Mapping[str, Any], own: Mapping[str, Any], tools: list[Any] | None
    ) -> dict[str, Any]:
        """The template's options, with a record's own on top. It may never choose the template."""
        if own:
            refused = own.keys() & (self.reserved_options - {"tools", "documents"})
            if refused:
                raise ForedraftError(
                    f"its chat_template_kwargs cannot set {min(refused)}; remove that"
                )
        options = {**defaults, **own}
        if tools:
            options["tools"] = tools
        return options

    def check_takes_system(self, options: Mapping[str, Any]) -> None:
        """Refuse a template that rejects a system message, or leaves it out."""
        question = {"role": "user", "content": "q"}
        self.render([question], options)  # any other fault of the template keeps its own message
        if not self.takes_system(options):
            raise ForedraftError(
                f"the chat template of {self._spec.name} takes no system message; drop --system"
            )

    def takes_system(self, options: Mapping[str, Any]) -> bool:
        messages = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "q"}]
        with suppress(ForedraftError):
            return _PROBE in self.render(messages, options)
        return False

    def template_source(self, options: Mapping[str, Any]) -> str:
        """The Jinja source of the template that these options select."""
        return self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))

    @cached_property
    def _processor(self) -> Processor:
        source = self._source
        folder = first_with(source.folders, ["*processor_config.json"]) or source.config.folder
        return Processor(self._spec.name, folder, source.trusted, source.processor_options)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template loses a plain string, as some for vision models do."""
        messages = [{"role": "user", "content": _PROBE}]
        try:
            if _PROBE in self._tokenizer.apply_chat_template(messages, tokenize=False):
                return False
            return _PROBE in self._tokenizer.apply_chat_template(as_parts(messages), tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return self._spec.sees_images

    @cached_property
    def _wants_thought_parts(self) -> bool:
        """Whether the template renders a content part of type "thinking"."""
        answer = _thought_as_part({"role": "assistant", "content": "a", "thinking": _PROBE})
        messages = [{"role": "user", "content": "q"}, answer]
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return False
        prints_the_list = "'type'" in text or '"type"' in text
        return _PROBE in text and not prints_the_list


def _is_short(num_characters: int, limit: int) -> bool:
    """Whether such a text is cheap to tokenize whole, beside one of `limit` tokens."""
    return num_characters <= max(_PIECE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * limit)


def _thought_as_part(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The message with its thought moved from its own field to the first part of its content."""
    if not message.get("thinking"):
        return message
    thought = {"type": "thinking", "thinking": message["thinking"]}
    parts = as_parts([message])[0]["content"]
    converted = {"role": message["role"], "content": [thought, *parts]}
    if "tool_calls" in message:
        converted["tool_calls"] = message["tool_calls"]
    return converted


def _byte_level_bytes(name: str) -> bytes | None:
    """The bytes behind the name of a byte-level BPE token. None if it is no such name.

    Printable bytes stand for themselves, and the others for the characters from 256 on, in order.
    """
    unprintable = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    codes = [ord(character) for character in name]
    if max(codes) >= 256 + len(unprintable):
        return None
    return bytes(code if code < 256 else unprintable[code - 256] for code in codes)
