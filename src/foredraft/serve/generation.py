"""One call of a completions route, from the worker's updates to the reply."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from foredraft.data.chat.template import Chat
from foredraft.data.readers.examples import Example
from foredraft.engine.request import Request
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.protocol import ApiError, Body, ChatBody
from foredraft.serve.replies import ChatChoice, Json, TextChoice, usage
from foredraft.serve.worker import ChoiceUpdate


class Generation:
    """The reply to one API call, which has an engine request for each of its choices.

    The worker's thread calls `post`. Everything else runs in the event loop that made the object,
    and reads either `chunks` or `whole`.
    """

    def __init__(
        self,
        body: Body,
        examples: list[Example],
        requests: list[Request],
        *,
        chat: Chat,
        model_name: str,
        lossy: bool,
        conversation_log: ConversationLog | None,
    ) -> None:
        self._body = body
        self._examples = examples
        self._requests = requests
        self._conversation_log = conversation_log
        self._header = _header(body, model_name, lossy)
        self._choices: list[ChatChoice | TextChoice] = []
        for example, request in zip(examples, requests, strict=True):
            if isinstance(body, ChatBody):
                self._choices.append(ChatChoice(request, chat, example.tools))
            else:
                self._choices.append(TextChoice(request, chat))
        self._updates = asyncio.Queue[ChoiceUpdate | ApiError]()
        self._event_loop = asyncio.get_running_loop()

    def post(self, update: ChoiceUpdate | ApiError) -> None:
        """Hand over an update from another thread."""
        with suppress(RuntimeError):  # the server has stopped
            self._event_loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def chunks(self) -> AsyncIterator[Json]:
        """A streamed reply. Its status is already sent, so an error becomes the last chunk."""
        try:
            async for choice in self._choice_updates():
                yield self._header | {"choices": [choice]}
        except ApiError as error:
            yield error.body
            return
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._header | {"choices": [], "usage": usage(self._requests, self._body.n)}

    async def whole(self) -> Json:
        """A reply that is not streamed. The worker then posts each choice once, when it ends."""
        choices = [choice async for choice in self._choice_updates()]
        choices.sort(key=lambda choice: choice["index"])
        return self._header | {"choices": choices, "usage": usage(self._requests, self._body.n)}

    async def _choice_updates(self) -> AsyncIterator[Json]:
        """An entry of `choices` for each update, until all the requests have finished."""
        unfinished = len(self._requests)
        while unfinished:
            update = await self._updates.get()
            if isinstance(update, ApiError):
                raise update
            choice = self._choices[update.index]
            entry = choice.piece(update) if self._body.stream else choice.whole(update)
            if update.finish_reason:
                unfinished -= 1
                self._log_conversation(update.index)
            yield entry

    def _log_conversation(self, index: int) -> None:
        if self._conversation_log is None:
            return
        choice = self._choices[index]
        answer = choice.message if isinstance(choice, ChatChoice) else None
        self._conversation_log.add(self._examples[index], self._requests[index], answer)


def _header(body: Body, model_name: str, lossy: bool) -> Json:
    """The fields that a reply, and each of its chunks, starts with."""
    if isinstance(body, ChatBody):
        id_prefix = "chatcmpl"
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
    else:
        id_prefix = "cmpl"
        kind = "text_completion"
    header: Json = {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": model_name,
    }
    if lossy:
        header["lossy"] = True
    return header
