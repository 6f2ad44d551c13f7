"""A conversation on one engine core, whose KV caches last from turn to turn."""

import logging
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from foredraft.data.chat.images import Message
from foredraft.data.chat.reply_parser import Part
from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.engine import check_not_failed
from foredraft.engine.request import Request
from foredraft.engine.request_builder import RequestBuilder
from foredraft.engine.runner import Runner
from foredraft.engine.setup import Setup

log = logging.getLogger(__name__)

# Old turns are dropped once an answer would have less than this share of the context.
_MIN_ANSWER_SHARE = 0.25
# Then the prompt is cut to this share. What remains has new positions and is prefilled again, so
# dropping only what is needed would cost a whole prefill at every later turn.
_SHARE_AFTER_DROPPING = 0.5


class Observer(Protocol):
    """Sees each request, and may swap the core's drafter between two. Learning has one."""

    def between_steps(self, core: EngineCore) -> None: ...

    def begin(self, request: Request) -> None: ...

    def end(self, request: Request) -> None: ...


class ChatSession:
    """The messages so far, and the engine core that answers the next one.

    Each turn renders and tokenizes the whole conversation, so the model always sees what its chat
    template gives. The prefix cache then finds the tokens that the last turn has computed.
    """

    def __init__(
        self, runner: Runner, options: DecodingConfig, observer: Observer | None = None
    ) -> None:
        self._observer = observer
        self.messages: list[Message] = []  # a user's and an assistant's, in turn
        self._setup = runner.setup
        self._options = options
        self._core = runner.new_local_core(options, max_cached_prefixes=1, for_chat=True)

    def clear(self) -> None:
        self.messages = []

    def close(self) -> None:
        self._core.close()

    def answer(
        self, text: str, show: Callable[[Part], None], should_stop: Callable[[], bool]
    ) -> Request:
        """Answer a user's message, and `show` the thought and the content as they are written.

        `should_stop` is asked before each step, so the engine is never left in the middle of one.
        A stopped answer is kept as far as it got. If it has no content yet, the turn is forgotten.
        """
        messages = self._fit([*self.messages, {"role": "user", "content": text}])
        request = _new_request(self._setup, messages, self._options)
        fields = {"content": ""}
        for part in self._parts(request, should_stop):
            assert isinstance(part.value, str)
            fields[part.field] = fields.get(part.field, "") + part.value
            show(part)
        check_not_failed(request)
        if request.finish_reason or fields["content"]:
            self.messages = [*messages, {"role": "assistant", **fields}]
        return request

    def _parts(self, request: Request, should_stop: Callable[[], bool]) -> Iterator[Part]:
        """Decode the request, and tell its thought from its content."""
        assert request.reply
        parser = request.reply.parser(list(request.tokens))
        stream = request.text = request.reply.stream(self._options.stop)
        if self._observer:
            self._observer.between_steps(self._core)
            self._observer.begin(request)
        self._core.add_request(request)
        try:
            is_last = False
            while not is_last:
                if should_stop():
                    stream.close()
                    is_last = True
                else:
                    self._core.step()
                    is_last = request.finish_reason is not None
                text = stream.take()
                parts = parser.feed(text, is_last)
                yield from (_as_text(part) for part in parts if part.value)
        finally:
            self._core.abort(request)  # what it has computed stays in the prefix cache
            if self._observer:
                self._observer.end(request)

    def _fit(self, messages: list[Message]) -> list[Message]:
        """The messages without as many of the oldest turns as an answer needs for room."""
        context = self._setup.context(self._options)
        answer_room = min(self._options.max_new_tokens, max(1, _MIN_ANSWER_SHARE * context))
        unbounded = RequestBuilder(self._setup.replies, self._options, context=sys.maxsize)

        def length(kept: Sequence[Message]) -> int:
            return len(unbounded.encode(Example(kept, "the chat")).encoded.tokens)

        if length(messages) + answer_room <= context:
            return messages
        if length(messages[-1:]) >= context:  # it will be refused, so no turn is dropped for it
            return messages[-1:]

        def is_enough(num_turns: int) -> bool:
            return length(messages[2 * num_turns :]) <= _SHARE_AFTER_DROPPING * context

        num_dropped = bisect_left(range(len(messages) // 2), True, key=is_enough)
        if num_dropped:
            turns = "turn" if num_dropped == 1 else f"{num_dropped} turns"
            log.warning("Dropping the oldest %s, to fit the context of %d tokens.", turns, context)
        return messages[2 * num_dropped :]


def check_can_chat(setup: Setup, options: DecodingConfig) -> None:
    """Refuse a system message or options with which no message could be answered."""
    where = "a chat with this --system" if options.system else "the shortest chat"
    _new_request(setup, [{"role": "user", "content": "?"}], options, where)


def _new_request(
    setup: Setup, messages: Sequence[Message], options: DecodingConfig, where: str = "the message"
) -> Request:
    (request,) = setup.requests([Example(messages, where)], options)
    return request


def _as_text(part: Part) -> Part:
    """A chat has no tools, so a call that the model writes all the same is shown as content."""
    if isinstance(part.value, str):
        return part
    functions = [call["function"] for call in part.value]
    return Part("content", "".join(f"{each['name']}({each['arguments']})\n" for each in functions))
