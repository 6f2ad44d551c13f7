"""From an HTTP body to the engine's requests, or to an error before it has cost anything."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.images import image_sources
from foredraft.data.chat.messages import read_messages
from foredraft.data.chat.template import Chat
from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.setup import PromptTooLong, Setup
from foredraft.serve.protocol import MAX_CHOICES, ApiError, Body, ChatBody, CompletionBody

# The body's fields that are options of ours with the same name and meaning.
_SAMPLING = {"temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
_COMPLETION_TOKENS = 16  # OpenAI's default


def make_requests(
    body: Body, setup: Setup, defaults: DecodingConfig, parses: bool
) -> tuple[list[Example], list[Request]]:
    """An example and an engine request for each choice: `body.n` for each prompt, in order.

    `parses` says that this model's replies can be parsed. A chat's text then keeps its special
    tokens, which the parser needs.
    """
    try:
        if isinstance(body, ChatBody):
            prompts = [_chat_example(body, parses)]
        else:
            assert isinstance(body, CompletionBody)
            prompts = _completion_examples(body, setup.chat)
        examples = [example for example in prompts for _ in range(body.n)]
        options = _options(body, setup, defaults)
        requests = setup.requests(examples, options)
    except (ForedraftError, ValueError) as error:
        param = "messages" if isinstance(body, ChatBody) else "prompt"
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), param, code) from None
    vocabulary = setup.source.spec.vocabulary
    if not all(0 <= token < vocabulary for token in body.logit_bias):
        raise ApiError(400, f"logit_bias has a token outside 0 to {vocabulary - 1}", "logit_bias")
    for request in requests:
        request.penalties = options.penalties(body.logit_bias) or None
        if isinstance(body, ChatBody):
            request.top_logprobs = body.top_logprobs if body.logprobs else None
            request.text = setup.chat.stream(options.stop, special=parses)
        else:
            request.top_logprobs = body.logprobs
        if request.media:  # images are processed now, so that the engine's thread need not
            request.media = partial(dict, request.media())
    return examples, requests


def _completion_examples(body: CompletionBody, chat: Chat) -> list[Example]:
    """`prompt` is a text or token ids, or a list of either. No chat template is applied."""
    given: Any = body.prompt
    is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = [given] if is_one_prompt else given
    if len(prompts) * body.n > MAX_CHOICES:
        raise ValueError(f"a request may ask for {MAX_CHOICES} completions at most")
    examples = []
    for prompt in prompts:
        ids = chat.tokenize(prompt, special=True) if isinstance(prompt, str) else prompt
        examples.append(Example(ids, "the prompt"))
    return examples


def _chat_example(body: ChatBody, parses: bool) -> Example:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    tools = body.tools if body.tools and body.tool_choice == "auto" else None
    if tools and not parses:
        raise ApiError(400, "transformers cannot parse this model's tool calls", "tools")
    try:
        messages = read_messages(body.messages, strict=False)
    except ValueError as error:
        raise ValueError(f"the conversation {error}") from None
    for source in image_sources(messages):
        if not isinstance(source, str) or not source.startswith("data:"):
            raise ValueError(
                "an image must be a data: URL, since the server opens no file or address"
            )
    # The example has the template's options too, so that the conversation log keeps them.
    return Example(messages, "the prompt", tools=tools, template_options=body.chat_template_kwargs)


def _options(body: Body, setup: Setup, defaults: DecodingConfig) -> DecodingConfig:
    """The server's defaults, with the body's settings over them."""
    given = body.model_dump(include=_SAMPLING, exclude_none=True)
    given["seed"] = secrets.randbits(63) if body.seed is None else body.seed
    if body.top_k is not None:
        given["top_k"] = max(0, body.top_k)  # vLLM's clients turn it off with -1, and we with 0
    if body.stop is not None:
        given["stop"] = (body.stop,) if isinstance(body.stop, str) else tuple(body.stop)
    if isinstance(body, ChatBody):
        given["chat_template_kwargs"] = _template_options(
            body.chat_template_kwargs, setup.chat, defaults
        )
    given["max_new_tokens"] = _max_new_tokens(body, setup, defaults)
    return defaults.model_copy(update=given)


def _max_new_tokens(body: Body, setup: Setup, defaults: DecodingConfig) -> int:
    """The body's limit, or else the server's flag, or else OpenAI's default for the route."""
    if isinstance(body, ChatBody) and body.max_completion_tokens:
        return body.max_completion_tokens
    if body.max_tokens:
        return body.max_tokens
    if "max_new_tokens" in defaults.model_fields_set:
        return defaults.max_new_tokens
    return setup.source.spec.context if isinstance(body, ChatBody) else _COMPLETION_TOKENS


def _template_options(
    given: Mapping[str, Any], chat: Chat, defaults: DecodingConfig
) -> dict[str, Any]:
    """A client may set the template's variables, but never the template."""
    refused = given.keys() & chat.reserved_options
    if refused:
        message = f"chat_template_kwargs cannot set {min(refused)}"
        raise ApiError(400, message, "chat_template_kwargs")
    return {**defaults.chat_template_kwargs, **given}
