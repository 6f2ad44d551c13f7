"""From what a request asks of its reply to a compiled grammar. Only this needs llguidance."""

import importlib.util
import json
import queue
import re
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.chat.reply_format import ReplyFormat
from foredraft.data.chat.template import Chat
from foredraft.data.chat.tool_use import Function
from foredraft.data.grammar import trial
from foredraft.data.grammar.lark import LarkWriter
from foredraft.data.grammar.replies import USERS_GRAMMAR, AnswerFormat, reply_grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CHARACTERS = 1 << 18  # of a request's schema or grammar and its tools' schemas, as JSON
_ANY_ARGUMENTS = Function({"type": "object"}, strict=False)
_TOO_COSTLY = (
    f"the grammar nests too deeply, or takes over {trial.MAX_SECONDS} s to compile; simplify it"
)


class BadGrammar(ForedraftError):
    """A schema, a regular expression or a grammar cannot be enforced."""


class GrammarCompiler:
    """Compiles grammars for one tokenizer, on any number of threads. Making one takes a second."""

    def __init__(self, chat: Chat) -> None:
        if importlib.util.find_spec("llguidance") is None:
            raise ForedraftError("a grammar needs llguidance; run `pip install llguidance`")
        self._tokenizer = _llguidance_tokenizer(chat)
        self._special_tokens = {
            spelling: token
            for spelling, token in chat.added_tokens.items()
            if self._tokenizer.is_special_token(token)
        }
        self._idle_trials: queue.SimpleQueue[trial.Trial] = queue.SimpleQueue()
        weakref.finalize(self, _close_all, self._idle_trials)

    def compile(
        self, answer: AnswerFormat | None, reply: ReplyFormat | None
    ) -> "tuple[str, LLMatcher]":
        """The grammar in llguidance's own format, and a matcher at its start."""
        functions = reply.tools.functions if reply and reply.tools else {}
        if len(json.dumps([answer, functions], ensure_ascii=False)) > MAX_CHARACTERS:
            raise BadGrammar(
                f"the schemas or the grammar have over {MAX_CHARACTERS:,} characters; send less"
            )
        try:
            return self._compile(answer, reply)
        except _Rejected:
            if reply is None or reply.tools is None:
                raise
        # A tool that is not strict promises nothing of its arguments, so its schema may not stand
        # in the way of the request.
        deadline = time.monotonic() + trial.MAX_SECONDS
        functions = dict(functions)
        for name, function in functions.items():
            if time.monotonic() > deadline:
                raise BadGrammar(_TOO_COSTLY)
            if not function.strict and not self._takes(function):
                functions[name] = _ANY_ARGUMENTS
        return self._compile(
            answer, replace(reply, tools=replace(reply.tools, functions=functions))
        )

    def matcher(self, grammar: str) -> "LLMatcher":
        """For a grammar that `compile` has returned."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def _compile(
        self, answer: AnswerFormat | None, reply: ReplyFormat | None
    ) -> "tuple[str, LLMatcher]":
        try:
            whole = reply_grammar(LarkWriter(self._special_tokens), answer, reply)
        except (RecursionError, TypeError, ValueError) as error:
            raise BadGrammar(f"a schema is malformed ({first_line(error):.100}); mend it") from None
        grammars = [{"lark_grammar": whole}]
        if answer and answer.kind == "grammar":
            grammars.append({"name": USERS_GRAMMAR, "lark_grammar": answer.value})
        grammar = self._after_trial(grammars)
        matcher = self.matcher(grammar)
        matcher.compute_bitmask()  # only this finds a grammar that nothing fits
        if matcher.is_error():
            raise _Rejected(_refusal(matcher.get_error()))
        return grammar, matcher

    def _takes(self, function: Function) -> bool:
        lenient = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
        schema = {"type": "object", **function.parameters, **lenient}
        with suppress(_Rejected):
            self._compile(AnswerFormat("json_schema", schema), None)
            return True
        return False

    def _after_trial(self, grammars: list[dict[str, str]]) -> str:
        try:
            process = self._idle_trials.get_nowait()
        except queue.Empty:
            process = trial.Trial(self._special_tokens, self._tokenizer.vocab_size)
        if not process.is_ready:
            process.close()
            raise ForedraftError("llguidance does not start in a new process; install it again")
        outcome = process.ask(grammars)
        if outcome is None:
            process.close()
            raise BadGrammar(_TOO_COSTLY)
        self._idle_trials.put(process)
        if "error" in outcome:
            raise BadGrammar(_refusal(outcome["error"]))
        return outcome["grammar"]


class _Rejected(BadGrammar):
    """llguidance has said why, and quickly."""


def _refusal(error: str) -> str:
    # The place and the lines that it quotes are those of our own grammar, which no user has seen.
    cause = re.split(r"\n\s*\d+ \||<non-verbose/>", re.sub(r"^at \d+\(\d+\): ", "", error))[0]
    cause = " ".join(cause.split()).replace("NoExtensionBias", "no text fits it")
    return f"the schema or grammar cannot be enforced ({cause:.300}); change that part"


def _close_all(trials: "queue.SimpleQueue[trial.Trial]") -> None:
    while not trials.empty():
        trials.get().close()


def _llguidance_tokenizer(chat: Chat) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    end_tokens = sorted(token for token in chat.end_tokens if token < chat.vocabulary)
    if not end_tokens:
        raise ForedraftError(
            "the model has no end token for a grammar to end with; drop the grammar"
        )
    size = max(chat.vocabulary, chat.num_tokens)
    described: Any = chat.tokenizer_json()
    if described is None:
        described = TokenizerWrapper(_PythonTokenizer(chat, end_tokens[0], size))
    else:
        described = json.dumps(json.loads(described) | {"padding": None, "truncation": None})
    try:
        return LLTokenizer(described, n_vocab=size, eos_token=end_tokens)
    except ValueError as error:
        raise ForedraftError(
            f"llguidance cannot read this model's tokenizer ({first_line(error):.150}); "
            "drop the grammar"
        ) from None


class _PythonTokenizer:
    """What llguidance needs of a tokenizer that has no tokenizer.json."""

    bos_token_id = None

    def __init__(self, chat: Chat, end_token: int, size: int) -> None:
        self.eos_token_id = end_token
        self.special_token_ids = sorted(chat.special_tokens)
        self.tokens = [chat.token_bytes(token) for token in range(chat.num_tokens)]
        self.tokens += [b""] * (size - chat.num_tokens)
        self._chat = chat

    def __call__(self, text: bytes) -> list[int]:
        return self._chat.continuation(text.decode(), literal=True)
