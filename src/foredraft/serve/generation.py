"""One call of a completions route, from the worker's updates to the reply."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.template import Chat
from foredraft.serve.conversation_log import ConversationLog
from foredraft.serve.errors import ApiError
from foredraft.serve.intake import Intake
from foredraft.serve.protocol import Body, ChatBody, CompletionBody, Json, StreamOptions
from foredraft.serve.replies import ChatChoice, Choice, TextChoice, token_counts, usage
from foredraft.serve.worker import ChoiceUpdate

log = logging.getLogger(__name__)

# An update of more tokens is formatted on another thread, so that other clients' streams go on.
_MAX_QUICK_TOKENS = 256


class Generation:
    """The reply to one API call, which has an engine request for each of its choices.

    The worker's thread calls `post`. Everything else runs in the event loop that made the object,
    and reads either `chunks` or `whole`.
    """

    def __init__(
        self,
        body: Body,
        intake: Intake,
        *,
        chat: Chat,
        model_name: str,
        lossy: bool,
        conversation_log: ConversationLog | None,
    ) -> None:
        self._body = body
        self._intake = intake
        self._conversation_log = conversation_log
        self._header = _header(body, model_name, lossy)
        self.id: str = self._header["id"]
        self._choices = _new_choices(body, intake, chat)
        self._outcomes: list[str] = []  # of the choices that have ended, or the error that ends all
        self._updates = asyncio.Queue[ChoiceUpdate | ApiError]()
        self._event_loop = asyncio.get_running_loop()

    def post(self, update: ChoiceUpdate | ApiError) -> None:
        """Hand over an update from another thread."""
        with suppress(RuntimeError):  # the server has stopped
            self._event_loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def chunks(self, on_error: Callable[[ApiError], None]) -> AsyncIterator[Json]:
        """A streamed reply. Its status is already sent, so an error becomes the last chunk."""
        options = self._body.stream_options or StreamOptions()
        try:
            async for choice in self._choice_updates():
                chunk = self._header | {"choices": [choice]}
                if options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = token_counts(self._choices, self._body.n)
                yield chunk
        except ApiError as error:
            on_error(error)
            yield error.body
            return
        if options.include_usage:
            yield self._header | {"choices": [], "usage": await self._usage()}

    async def whole(self) -> Json:
        """A reply that is not streamed. The worker then posts each choice once, when it ends."""
        choices = [choice async for choice in self._choice_updates()]
        choices.sort(key=lambda choice: choice["index"])
        return self._header | {"choices": choices, "usage": await self._usage()}

    def summary(self) -> str:
        """For the log."""
        requests = self._intake.requests
        prompt_tokens = sum(request.prompt_length for request in requests[:: self._body.n])
        return (
            f"prompt_tokens={prompt_tokens} "
            f"new_tokens={sum(request.num_new_tokens for request in requests)} "
            f"passes={sum(len(request.passes) for request in requests)} "
            f"end={','.join(dict.fromkeys(self._outcomes)) or 'cancelled'}"
        )

    async def _usage(self) -> Json:
        if self._body.prediction:  # each answer is then followed through it again
            return await asyncio.to_thread(usage, self._choices, self._body.n)
        return usage(self._choices, self._body.n)

    async def _choice_updates(self) -> AsyncIterator[Json]:
        """An entry of `choices` for each update, until all the requests have finished."""
        while len(self._outcomes) < len(self._choices):
            update = await self._updates.get()
            if isinstance(update, ApiError):
                self._outcomes = [f"error_{update.status}"]
                raise update
            choice = self._choices[update.index]
            entry_for = choice.piece if self._body.stream else choice.whole
            is_long = update.tokens.stop - update.tokens.start > _MAX_QUICK_TOKENS
            if is_long or choice.request.prompt_logprobs:
                entry = await asyncio.to_thread(entry_for, update)
            else:
                entry = entry_for(update)
            if update.finish_reason:
                self._outcomes.append(entry["finish_reason"])
                self._log_conversation(update.index, entry["finish_reason"])
            yield entry

    def _log_conversation(self, index: int, finish_reason: str) -> None:
        if self._conversation_log is None:
            return
        choice = self._choices[index]
        example = self._intake.examples[index]
        if isinstance(choice, ChatChoice):
            answered = replace(example, prompt=[*example.messages, choice.message])
            try:
                rendered = self._intake.builder.as_rendered(answered)
            except ForedraftError:  # training would refuse it too
                log.warning("A conversation was not logged, since its tool call nests too deeply.")
                return
            self._conversation_log.add_chat(rendered, choice.request, finish_reason)
        else:
            self._conversation_log.add_completion(choice.request, finish_reason)


def _new_choices(body: Body, intake: Intake, chat: Chat) -> list[Choice]:
    if not isinstance(body, CompletionBody):
        return [ChatChoice(request, chat) for request in intake.requests]
    echoes: list[str | None] = [None] * len(body.prompts)
    if body.echo:
        echoes = [each if isinstance(each, str) else chat.spell(each) for each in body.prompts]
    return [
        TextChoice(request, chat, echoes[index // body.n], has_answer=body.max_tokens != 0)
        for index, request in enumerate(intake.requests)
    ]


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
