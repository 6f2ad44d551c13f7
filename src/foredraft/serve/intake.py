"""From a request's body to the loop's requests, or to an error before it has cost anything."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import image_sources
from foredraft.data.chat.messages import read_messages
from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.setup import PromptTooLong, Setup
from foredraft.serve.protocol import MOST_CHOICES, ApiError, Body, ChatBody, CompletionBody

_SAMPLING = {"temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
_COMPLETION_TOKENS = 16  # OpenAI's default


def make_requests(
    body: Body, setup: Setup, defaults: DecodingConfig, parses: bool
) -> tuple[list[Example], list[Request]]:
    """`n` of each, for each prompt. With `parses`, a chat's text keeps its special tokens."""
    chat = isinstance(body, ChatBody)
    try:
        rows = [row for row in _rows(body, setup, parses) for _ in range(body.n)]
        options = _options(body, setup, defaults)
        requests = setup.requests(rows, options)
    except (ForedraftError, ValueError) as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), "messages" if chat else "prompt", code) from None
    vocabulary = setup.source.spec.vocabulary
    if not all(0 <= token < vocabulary for token in body.logit_bias):
        raise ApiError(400, f"logit_bias has a token outside 0 to {vocabulary - 1}", "logit_bias")
    for request in requests:
        request.penalties = options.penalties(body.logit_bias) or None
        if isinstance(body, ChatBody):
            request.top_logprobs = body.top_logprobs if body.logprobs else None
            request.text = setup.chat.stream(options.stop, special=parses)
        elif isinstance(body, CompletionBody):
            request.top_logprobs = body.logprobs
        if request.media:  # so that the loop's thread does none of this work
            request.media = partial(dict, request.media())
    return rows, requests


def _rows(body: Body, setup: Setup, parses: bool) -> list[Example]:
    if isinstance(body, CompletionBody):
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
        if len(prompts) * body.n > MOST_CHOICES:
            raise ValueError(f"a request may ask for {MOST_CHOICES} completions at most")
        ids = (setup.chat.tokenize(p, special=True) if isinstance(p, str) else p for p in prompts)
        return [Example(each, "the prompt") for each in ids]
    assert isinstance(body, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    if body.tools and body.tool_choice == "auto" and not parses:
        raise ApiError(400, "transformers cannot parse this model's tool calls", "tools")
    try:
        messages = read_messages(body.messages, strict=False)
    except ValueError as error:
        raise ValueError(f"the conversation {error}") from None
    if not all(isinstance(s, str) and s.startswith("data:") for s in image_sources(messages)):
        raise ValueError("an image must be a data: URL, since the server opens no file or address")
    tools = body.tools if body.tool_choice == "auto" else None
    own = body.chat_template_kwargs  # which the log of conversations keeps with the row
    return [Example(messages, "the prompt", tools=tools or None, template_options=own)]


def _options(body: Body, setup: Setup, defaults: DecodingConfig) -> DecodingConfig:
    given = body.model_dump(include=_SAMPLING, exclude_none=True)
    given["seed"] = secrets.randbits(63) if body.seed is None else body.seed
    given |= {} if body.top_k is None else {"top_k": max(0, body.top_k)}
    if body.stop is not None:
        given["stop"] = (body.stop,) if isinstance(body.stop, str) else tuple(body.stop)
    most, usual = body.max_tokens, _COMPLETION_TOKENS
    if isinstance(body, ChatBody):
        most, usual = body.max_completion_tokens or most, setup.source.spec.context
        given["chat_template_kwargs"] = _template_options(
            body.chat_template_kwargs, setup, defaults
        )
    flagged = "max_new_tokens" in defaults.model_fields_set
    given["max_new_tokens"] = most or (defaults.max_new_tokens if flagged else usual)
    return defaults.model_copy(update=given)


def _template_options(
    given: Mapping[str, Any], setup: Setup, defaults: DecodingConfig
) -> dict[str, Any]:
    """A client may set the template's variables, but never the template."""
    for name in sorted(given.keys() & setup.chat.reserved_options):
        raise ApiError(400, f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    return {**defaults.chat_template_kwargs, **given}
