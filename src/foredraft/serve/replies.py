"""A request's news in OpenAI's shapes. A whole reply is its streamed pieces, joined."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from foredraft.data.chat.template import Chat
from foredraft.data.schema import REASONING
from foredraft.engine.request import Request
from foredraft.serve.worker import ChoiceUpdate

Json = dict[str, Any]


def usage(requests: Sequence[Request], choices: int) -> Json:
    """A prompt counts once, however many `choices` it has."""
    prompts, completion = requests[::choices], sum(len(r.from_draft) for r in requests)
    prompt = sum(request.prompt_length for request in prompts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {
            "cached_tokens": sum(request.num_cached_tokens for request in prompts)
        },
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(request.accepted for request in requests),
            "rejected_prediction_tokens": sum(request.rejected for request in requests),
        },
    }


class TextChoice:
    def __init__(self, request: Request, chat: Chat) -> None:
        self._request, self._chat, self._offset = request, chat, 0

    def piece(self, news: ChoiceUpdate) -> Json:
        choice = {"index": news.index, "text": news.text, "finish_reason": news.finish_reason}
        if self._request.top_logprobs is None:
            return choice | {"logprobs": None}
        rows, offsets = _logprobs(self._request, news, self._chat), []
        for row in rows:
            offsets.append(self._offset)
            self._offset += len(bytes(row["bytes"]).decode(errors="ignore"))
        logprobs = {
            "tokens": [row["token"] for row in rows],
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": [
                {t["token"]: t["logprob"] for t in row["top_logprobs"]} for row in rows
            ],
            "text_offset": offsets,
        }
        return choice | {"logprobs": logprobs}

    whole = piece


class ChatChoice:
    def __init__(self, request: Request, chat: Chat, tools: list[Any] | None) -> None:
        self.message: Json = {"role": "assistant", "content": ""}
        self._request, self._chat, self._started, self._parser = request, chat, False, None
        self._unparsed = ""  # the open region's text, in case it turns out to be malformed
        if request.text and request.text.special:
            self._parser = chat.reply_parser(request.tokens[: request.prompt_length], tools)

    def piece(self, news: ChoiceUpdate) -> Json:
        delta: Json = {} if self._started else {"role": "assistant", "content": ""}
        self._started = True
        for key, value in self._parts(news):
            delta[key] = delta.get(key, value[:0]) + value
            self.message[key] = self.message.get(key, value[:0]) + value
        reason: str | None = news.finish_reason
        reason = "tool_calls" if reason == "stop" and "tool_calls" in self.message else reason
        logprobs = None
        if self._request.top_logprobs is not None:
            logprobs = {"content": _logprobs(self._request, news, self._chat)}
        return {"index": news.index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def whole(self, news: ChoiceUpdate) -> Json:
        choice = self.piece(news)
        del choice["delta"]
        only_calls = "tool_calls" in self.message and not self.message["content"]
        return choice | {"message": self.message | ({"content": None} if only_calls else {})}

    def _parts(self, news: ChoiceUpdate) -> list[tuple[str, Any]]:
        if self._parser is None:
            return [("content", news.text)]
        parts: list[tuple[str, Any]] = []
        # By characters, so that a failure loses nothing that came before it.
        for at, piece in enumerate([*news.text, *[None] * bool(news.finish_reason)]):
            self._unparsed += piece or ""
            try:
                events = self._parser.feed(piece) if piece else self._parser.finalize()[1]
                for event in events:
                    parts += self._part(event, parts)
            except (
                ValueError,
                KeyError,
                TypeError,
                AttributeError,
            ):  # the model wrote a call that is none
                self._parser = None
                return [*parts, ("content", self._unparsed + news.text[at + 1 :])]
        return parts

    def _part(self, event: Json, before: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        field, kind = event["field"], event["type"]
        if field == "tool_calls":
            if kind != "region_close":
                return []
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            made = sum(
                len(value) for key, value in [*self.message.items(), *before] if key == field
            )
            listed, self._unparsed = [_call(made + n, call) for n, call in enumerate(calls)], ""
            return [(field, listed)]
        if kind != "region_chunk":
            return []
        self._unparsed = self._unparsed.partition(event["text"])[2] if event["text"] else ""
        key = "reasoning_content" if field in REASONING else "content"
        said = {
            name for name, value in [*self.message.items(), *before] if value and name != "role"
        }
        # What parts a thought from the answer belongs to neither.
        opening = key not in said and (said or key != "content")
        text = event["text"].lstrip() if opening else event["text"]
        return [(key, text)] if text else []


def _call(index: int, call: Json) -> Json:
    function = call.get("function", call)
    arguments = function.get("arguments", function.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "index": index,
        "id": f"call{secrets.token_hex(3)[:5]}",  # Mistral's templates want nine characters
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }


def _logprobs(request: Request, news: ChoiceUpdate, chat: Chat) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = chat.token_bytes(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(data)}

    rows = zip(request.new_tokens[news.tokens], request.logprobs[news.tokens], strict=True)
    return [
        entry(token, row.chosen) | {"top_logprobs": [entry(*pair) for pair in row.top]}
        for token, row in rows
    ]
