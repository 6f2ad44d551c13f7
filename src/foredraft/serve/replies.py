"""A request's output in OpenAI's formats. A whole reply is its streamed pieces, joined."""

from collections.abc import Sequence
from typing import Any

from foredraft.data.chat.reply_parser import Part, ReplyParser
from foredraft.data.chat.template import Chat
from foredraft.engine.request import Request
from foredraft.serve.worker import ChoiceUpdate

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf, and OpenAI's API gives this instead


def usage(requests: Sequence[Request], choices: int) -> Json:
    """The reply's token counts. Each prompt has `choices` consecutive requests, and counts once."""
    one_per_prompt = requests[::choices]
    prompt_tokens = sum(request.prompt_length for request in one_per_prompt)
    cached_tokens = sum(request.num_cached_tokens for request in one_per_prompt)
    completion_tokens = sum(request.num_new_tokens for request in requests)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(request.accepted for request in requests),
            "rejected_prediction_tokens": sum(request.rejected for request in requests),
        },
    }


class TextChoice:
    """Formats one request as an entry of `choices`, for /v1/completions."""

    def __init__(self, request: Request, chat: Chat) -> None:
        self._request = request
        self._chat = chat
        self._text_offset = 0  # characters of the tokens whose logprobs have been sent

    def piece(self, update: ChoiceUpdate) -> Json:
        """The entry for a streamed chunk."""
        return {
            "index": update.index,
            "text": update.text,
            "finish_reason": update.finish_reason,
            "logprobs": self._logprobs(update),
        }

    def whole(self, update: ChoiceUpdate) -> Json:
        """The entry for a reply that is not streamed. On this route it has the same form."""
        return self.piece(update)

    def _logprobs(self, update: ChoiceUpdate) -> Json | None:
        """This route has a list for each field, where the chat route has an object per token."""
        if self._request.top_logprobs is None:
            return None
        entries = _logprob_entries(self._request, update, self._chat)
        offsets = []
        top_logprobs = []
        for entry in entries:
            offsets.append(self._text_offset)
            self._text_offset += len(bytes(entry["bytes"]).decode(errors="ignore"))
            top_logprobs.append({top["token"]: top["logprob"] for top in entry["top_logprobs"]})
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }


class ChatChoice:
    """Formats one request as an entry of `choices`, for /v1/chat/completions."""

    def __init__(self, request: Request, chat: Chat, tools: list[Any] | None) -> None:
        self.message: Json = {"role": "assistant", "content": ""}  # all the deltas so far, joined
        self._request = request
        self._chat = chat
        self._started = False
        self._parser: ReplyParser | None = None
        if request.text and request.text.special:  # special tokens are kept only for a parser
            self._parser = ReplyParser(chat, request.tokens[: request.prompt_length], tools)

    def piece(self, update: ChoiceUpdate) -> Json:
        """The entry for a streamed chunk, with a `delta`."""
        delta: Json = {} if self._started else {"role": "assistant", "content": ""}
        self._started = True
        if self._parser is None:
            parts = [Part("content", update.text)]
        else:
            parts = self._parser.feed(update.text, is_last=update.finish_reason is not None)
        for part in parts:
            _append(delta, part)
            _append(self.message, part)
        finish_reason: str | None = update.finish_reason
        if finish_reason == "stop" and "tool_calls" in self.message:
            finish_reason = "tool_calls"
        logprobs = None
        if self._request.top_logprobs is not None:
            logprobs = {"content": _logprob_entries(self._request, update, self._chat)}
        return {
            "index": update.index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }

    def whole(self, update: ChoiceUpdate) -> Json:
        """The entry for a reply that is not streamed, with a `message`."""
        entry = self.piece(update)
        del entry["delta"]
        message = dict(self.message)
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        entry["message"] = message
        return entry


def _append(message: Json, part: Part) -> None:
    """It makes a new value, since a list of calls may be shared with a delta already made."""
    if part.field in message:
        message[part.field] = message[part.field] + part.value
    else:
        message[part.field] = part.value


def _logprob_entries(request: Request, update: ChoiceUpdate, chat: Chat) -> list[Json]:
    """For each of the update's tokens, an object in the chat route's format."""
    tokens = request.new_tokens[update.tokens]
    entries = []
    for token, logprobs in zip(tokens, request.logprobs[update.tokens], strict=True):
        entry = _token_entry(token, logprobs.chosen, chat)
        entry["top_logprobs"] = [_token_entry(top, value, chat) for top, value in logprobs.top]
        entries.append(entry)
    return entries


def _token_entry(token: int, logprob: float, chat: Chat) -> Json:
    data = chat.token_bytes(token)
    return {
        "token": data.decode(errors="backslashreplace"),
        "logprob": max(logprob, _LOWEST_LOGPROB),
        "bytes": list(data),
    }
