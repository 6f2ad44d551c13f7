"""From prompts and one call's options to the engine's requests."""

from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.core.options import flag
from foredraft.data.chat.reply_format import ReplyFormat
from foredraft.data.chat.reply_syntax import ReplyStart, ReplySyntax
from foredraft.data.chat.template import Chat, Encoded, PromptTooLong
from foredraft.data.chat.tool_use import ToolUse
from foredraft.data.chat.turn_format import thinking_switch
from foredraft.data.grammar.compiler import GrammarCompiler
from foredraft.data.grammar.constraint import Constraint, Rules
from foredraft.data.grammar.replies import enforces_calls
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import encode_prompt, is_chat, with_system
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.spec.relaxed_acceptance import RelaxedAcceptance
from foredraft.methods.suffix.prediction import Prediction


class EncodedPrompt(NamedTuple):
    """A prompt that is ready for any number of requests."""

    encoded: Encoded
    reply_start: ReplyStart | None  # None if it is no chat


class ReplySupport:
    """What a model needs for structured replies. Each part is made once, when first needed."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._lock = Lock()
        self._compiler: GrammarCompiler | None = None

    @cached_property
    def syntax(self) -> ReplySyntax:
        return ReplySyntax(self.chat)

    @property
    def compiler(self) -> GrammarCompiler:
        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(self.chat)
            return self._compiler


class RequestBuilder:
    """Holds what the requests of one call share, such as their compiled grammar."""

    def __init__(self, model: ReplySupport, options: DecodingConfig, context: int) -> None:
        self._model = model
        self._chat = chat = model.chat
        self.options = options
        self._context = context
        self._answer = options.answer_format
        self._tools = ToolUse.read(
            options.tools or (), options.tool_choice, options.parallel_tool_calls
        )
        for name in ("logit_bias", "stop_token_ids"):
            tokens = list(getattr(options, name))
            if tokens and not chat.knows(tokens):
                raise ForedraftError(
                    f"{flag(name)} has a token outside 0 to {chat.vocabulary - 1}; "
                    "use the model's own ids"
                )
        has_enforced_calls = bool(self._tools and enforces_calls(self._tools, model.syntax))
        self._has_grammar = has_enforced_calls or self._answer is not None
        if self._tools and self._tools.flaw and self._has_grammar:
            raise ForedraftError(self._tools.flaw)
        if options.ignore_eos and self._has_grammar:
            raise ForedraftError("--ignore-eos would go on past the end of the grammar; drop it")
        self._end_tokens = self._find_end_tokens()
        self._prediction = self._read_prediction()
        self._constraints: dict[ReplyStart | None, Constraint | None] = {}

    def encode(self, example: Example) -> EncodedPrompt:
        prompt = self._encode(example)
        self.check_room(prompt, example.where)
        return prompt

    def check_room(self, prompt: EncodedPrompt, where: str) -> None:
        """Refuse a prompt that leaves no room for an answer."""
        num_tokens = len(prompt.encoded.tokens)
        if num_tokens < self._context:
            return
        owner = "model"
        fix = "shorten it"
        if self._context < self._chat.context:
            owner = "cache"
            fix = "shorten it, or raise --cache-gb"
        raise PromptTooLong(
            f"{where} has {num_tokens} tokens, which leaves no room in the {owner}'s "
            f"context of {max(0, self._context)}; {fix}"
        )

    def _encode(self, example: Example) -> EncodedPrompt:
        options = self.options
        template_options = self._template_options()
        if options.system is not None:
            example = with_system(example, options.system, self._chat, template_options)
        if is_chat(example, self._chat):
            try:
                return self._encode_chat(example, template_options)
            except ForedraftError as error:
                raise type(error)(f"{example.where}: {error}") from None
        if self._tools or options.continue_final_message:
            option = "--tools" if self._tools else "--continue-final-message"
            raise ForedraftError(
                f"{option} needs a chat, and {example.where} is none; give messages to a model "
                "that has a chat template"
            )
        return EncodedPrompt(encode_prompt(example, self._chat, template_options), None)

    def request(
        self, prompt: EncodedPrompt, index: int, relaxed: RelaxedAcceptance | None
    ) -> Request:
        """`index` chooses the request's seed."""
        options = self.options
        tokens, media = prompt.encoded
        reply = self._reply_format(prompt.reply_start)
        if prompt.reply_start not in self._constraints:
            self._constraints[prompt.reply_start] = self._constraint(reply)
        return Request(
            tokens=list(tokens),
            max_length=min(self._context, len(tokens) + options.max_new_tokens),
            sampler=options.sampler(index),
            end_tokens=self._end_tokens,
            text=self._chat.stream(options.stop),
            media=media,
            relaxed=relaxed,
            penalties=options.penalties() or None,
            top_logprobs=options.logprobs,
            prompt_logprobs=[] if options.prompt_logprobs else None,
            min_tokens=options.min_tokens,
            constraint=self._constraints[prompt.reply_start],
            prediction=self._prediction.start() if self._prediction else None,
            reply=reply,
        )

    def _template_options(self) -> dict[str, Any]:
        options = self.options
        implied: dict[str, Any] = {}
        if options.reasoning_effort:
            implied = thinking_switch(options.reasoning_effort != "none")
            implied["reasoning_effort"] = options.reasoning_effort
        if options.continue_final_message:
            implied |= {"continue_final_message": True, "add_generation_prompt": False}
        return implied | options.chat_template_kwargs

    def _encode_chat(self, example: Example, template_options: dict[str, Any]) -> EncodedPrompt:
        options = self.options
        syntax = self._model.syntax
        continued = None
        if options.continue_final_message:
            continued = example.messages[-1].get("content")
            if not continued:
                raise ForedraftError("its last message has no text to continue; add some")
        example = self.as_rendered(example)
        encoded = self._chat.encode_chat(
            example.messages,
            self._chat.options_for_record(
                template_options, example.template_options, example.tools
            ),
            limit=self._context,
            literal=not options.parse_special_tokens,
            own_tags=syntax.own_tags,
        )
        return EncodedPrompt(encoded, syntax.start_after(encoded.tokens, continued))

    def as_rendered(self, example: Example) -> Example:
        """A chat with the call's tools, in the form that the template takes."""
        if self.options.tools is None:  # a record's own go to the template as in training
            return example
        definitions = self._tools.definitions if self._tools else []
        if self._uses_own_parser:
            return replace(example, tools=definitions or None)
        messages, tools = self._model.syntax.with_tools(example.messages, definitions)
        return replace(example, prompt=messages, tools=tools)

    @property
    def _uses_own_parser(self) -> bool:
        return self._model.syntax.has_own_parser and not self._has_grammar

    def _reply_format(self, start: ReplyStart | None) -> ReplyFormat | None:
        if start is None:
            return None
        return ReplyFormat(self._model.syntax, start, self._tools, self._uses_own_parser)

    def _constraint(self, reply: ReplyFormat | None) -> Constraint | None:
        grammar = matcher = None
        if self._has_grammar:
            grammar, matcher = self._model.compiler.compile(self._answer, reply)
        elif not self.options.min_tokens:
            return None
        rules = Rules(grammar, self.options.min_tokens, self._end_tokens, self._chat.vocabulary)
        constraint = Constraint(rules, matcher)
        if constraint.error:
            raise ForedraftError(constraint.error)
        return constraint

    def _find_end_tokens(self) -> frozenset[int]:
        tokens = set(self.options.stop_token_ids)
        if not self.options.ignore_eos:
            tokens |= self._chat.end_tokens
            after_calls = self._model.syntax.calls.end_token if self._tools else ""
            if after_calls in self._chat.added_tokens:
                tokens.add(self._chat.added_tokens[after_calls])
        return frozenset(tokens)

    def _read_prediction(self) -> Prediction | None:
        text = self.options.prediction
        if text is None:
            return None
        try:
            self._chat.check_length(text, self._context)
            tokens = self._chat.continuation(text)
            fits = len(tokens) <= self._context
        except PromptTooLong:
            fits = False
        if not fits:
            raise ForedraftError(
                f"--prediction is longer than the context of {self._context} tokens; shorten it"
            )
        return Prediction([token for token in tokens if token < self._chat.vocabulary])
