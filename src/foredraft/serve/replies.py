"""A request's output in OpenAI's formats. A whole reply is its streamed pieces, joined."""

from bisect import bisect_left
from collections.abc import Sequence

from foredraft.data.chat.reply_format import finished
from foredraft.data.chat.reply_parser import Parser
from foredraft.data.chat.template import Chat
from foredraft.engine.request import Logprobs, Request
from foredraft.serve.protocol import Json
from foredraft.serve.worker import ChoiceUpdate

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf, and OpenAI's API gives this instead


class Choice:
    """Formats one request as an entry of `choices`, and counts what it has sent."""

    def __init__(self, request: Request, chat: Chat) -> None:
        self.request = request
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self._chat = chat

    def piece(self, update: ChoiceUpdate) -> Json:
        """The entry for a streamed chunk."""
        raise NotImplementedError

    def whole(self, update: ChoiceUpdate) -> Json:
        """The entry for a reply that is not streamed."""
        return self.piece(update)

    def _scored_tokens(self, update: ChoiceUpdate) -> list[tuple[int, Logprobs]]:
        request = self.request
        tokens = request.new_tokens[update.tokens]
        return list(zip(tokens, request.logprobs[update.tokens], strict=True))

    def _spelling(self, token: int) -> str:
        return self._chat.token_bytes(token).decode(errors="backslashreplace")


def token_counts(choices: Sequence[Choice], choices_per_prompt: int) -> Json:
    """The totals of `usage`, so far. Each prompt has consecutive choices, and counts once."""
    prompt_tokens = sum(each.request.prompt_length for each in choices[::choices_per_prompt])
    completion_tokens = sum(each.num_tokens for each in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def usage(choices: Sequence[Choice], choices_per_prompt: int) -> Json:
    """That of a finished reply. Without a prediction, its two counts are of draft tokens."""
    requests = [each.request for each in choices]
    cached_tokens = sum(request.num_cached_tokens for request in requests[::choices_per_prompt])
    counts = [each.prediction_counts() or (each.accepted, each.rejected) for each in requests]
    return token_counts(choices, choices_per_prompt) | {
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": sum(each.num_reasoning_tokens for each in choices),
            "accepted_prediction_tokens": sum(accepted for accepted, _ in counts),
            "rejected_prediction_tokens": sum(rejected for _, rejected in counts),
        },
    }


class TextChoice(Choice):
    """For /v1/completions."""

    def __init__(self, request: Request, chat: Chat, echo: str | None, has_answer: bool) -> None:
        """`echo` is the prompt's text, if it is to come first."""
        super().__init__(request, chat)
        self._echo = echo
        self._has_answer = has_answer
        self._text_offset = 0  # characters of the tokens whose logprobs have been sent

    def piece(self, update: ChoiceUpdate) -> Json:
        if not self._has_answer:
            update = update._replace(text="", tokens=slice(0, 0), finish_reason="length")
        self.num_tokens = update.tokens.stop
        entry = {
            "index": update.index,
            "text": (self._echo or "") + update.text,
            "finish_reason": update.finish_reason,
            "logprobs": self._logprobs(update),
        }
        self._echo = None
        return entry

    def _logprobs(self, update: ChoiceUpdate) -> Json | None:
        """This route has a list for each field, where the chat route has an object per token."""
        request = self.request
        if request.top_logprobs is None:
            return None
        scored: list[tuple[int, Logprobs | None]] = []
        if self._echo is not None and request.prompt_logprobs is not None:
            prompt = request.tokens[: request.prompt_length]
            scored += zip(prompt, [None, *request.prompt_logprobs], strict=True)
        scored += self._scored_tokens(update)

        fields: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in scored:
            chosen = top = None  # nothing comes before a prompt's first token
            if logprobs:
                chosen = max(logprobs.chosen, _LOWEST_LOGPROB)
                top = {self._spelling(each): max(p, _LOWEST_LOGPROB) for each, p in logprobs.top}
                top[self._spelling(token)] = chosen
            fields["tokens"].append(self._spelling(token))
            fields["token_logprobs"].append(chosen)
            fields["top_logprobs"].append(top)
            fields["text_offset"].append(self._text_offset)
            self._text_offset += len(self._chat.token_bytes(token).decode(errors="ignore"))
        return fields


class ChatChoice(Choice):
    """For /v1/chat/completions."""

    def __init__(self, request: Request, chat: Chat) -> None:
        super().__init__(request, chat)
        self.message: Json = {"role": "assistant", "content": ""}  # all the deltas so far, joined
        self._parser: Parser | None = None  # made at the first update

    def piece(self, update: ChoiceUpdate) -> Json:
        request = self.request
        delta: Json = {}
        if self._parser is None:
            assert request.reply
            self._parser = request.reply.parser(request.tokens[: request.prompt_length])
            delta = {"role": "assistant", "content": ""}
        for part in self._parser.feed(update.text, is_last=update.finish_reason is not None):
            part.append_to(delta)
            part.append_to(self.message)
        self.num_tokens = update.tokens.stop
        if update.finish_reason:
            self.num_reasoning_tokens = self._count_reasoning_tokens()
        finish_reason: str | None = update.finish_reason
        if finish_reason == "stop" and "tool_calls" in self.message:
            finish_reason = "tool_calls"
        return {
            "index": update.index,
            "delta": delta,
            "logprobs": self._logprobs(update),
            "finish_reason": finish_reason,
        }

    def whole(self, update: ChoiceUpdate) -> Json:
        entry = self.piece(update)
        del entry["delta"]
        return entry | {"message": finished(self.message)}

    def _count_reasoning_tokens(self) -> int:
        """Those up to the end of the thought's text."""
        stream = self.request.text
        thought = self.message.get("reasoning_content")
        if not thought or stream is None or thought not in stream.text:
            return 0
        return bisect_left(stream.ends, stream.text.index(thought) + len(thought)) + 1

    def _logprobs(self, update: ChoiceUpdate) -> Json | None:
        if self.request.top_logprobs is None:
            return None
        entries = []
        for token, logprobs in self._scored_tokens(update):
            if token not in self.request.end_tokens:
                top = [self._token_entry(each, value) for each, value in logprobs.top]
                entries.append(self._token_entry(token, logprobs.chosen) | {"top_logprobs": top})
        return {"content": entries}

    def _token_entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spelling(token),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(self._chat.token_bytes(token)),
        }
