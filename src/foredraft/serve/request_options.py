"""What a request's body means, as the engine's options."""

import json
import secrets
from typing import Any

from foredraft.data.chat.turn_format import thinking_switch
from foredraft.data.grammar.compiler import MAX_CHARACTERS
from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import Setup
from foredraft.serve.errors import ApiError
from foredraft.serve.protocol import Body, ChatBody, CompletionBody, Json, StructuredOutputs

# The body's fields that are options of ours with the same name and meaning.
_SAME = {
    *("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("tool_choice", "parallel_tool_calls", "reasoning_effort", "continue_final_message"),
}
_COMPLETION_TOKENS = 16  # OpenAI's default
_ANY_OBJECT = {"type": "object"}


def request_options(body: Body, setup: Setup, defaults: DecodingConfig) -> DecodingConfig:
    """The server's defaults, with the body's settings over them."""
    given = body.model_dump(include=_SAME, exclude_none=True)
    given["seed"] = secrets.randbits(63) if body.seed is None else body.seed
    given["max_new_tokens"] = _max_new_tokens(body, setup, defaults)
    if body.top_k is not None:
        given["top_k"] = max(0, body.top_k)  # vLLM's clients turn it off with -1, and we with 0
    if body.top_p == 0:  # only the likeliest token
        given |= {"top_p": 1, "top_k": 1}
    if body.prediction:
        given["prediction"] = body.prediction.text
    given |= _answer_format(body)
    if isinstance(body, ChatBody):
        given |= _chat_options(body, setup, defaults)
    else:
        assert isinstance(body, CompletionBody)
        given["logprobs"] = body.logprobs
        given["prompt_logprobs"] = body.echo and body.logprobs is not None
    return DecodingConfig.parse(defaults.model_dump(exclude_unset=True) | given)


def _max_new_tokens(body: Body, setup: Setup, defaults: DecodingConfig) -> int:
    """The body's limit, or else the server's flag, or else OpenAI's default for the route."""
    if body.max_tokens == 0:
        if not (isinstance(body, CompletionBody) and body.echo):
            raise ApiError(400, "max_tokens may be 0 only with echo", "max_tokens")
        return 1  # prefill ends by sampling a token, which the reply leaves out
    if limit := body.max_completion_tokens or body.max_tokens:
        return limit
    if "max_new_tokens" in defaults.model_fields_set:
        return defaults.max_new_tokens
    return setup.source.spec.context if isinstance(body, ChatBody) else _COMPLETION_TOKENS


def _chat_options(body: ChatBody, setup: Setup, defaults: DecodingConfig) -> Json:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    # A client may set the template's variables, but never the template.
    refused = body.chat_template_kwargs.keys() & setup.chat.reserved_options
    if refused:
        message = f"chat_template_kwargs cannot set {min(refused)}"
        raise ApiError(400, message, "chat_template_kwargs")
    if body.continue_final_message and body.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt contradict each other; drop one"
        raise ApiError(400, message, "add_generation_prompt")

    variables = dict(defaults.chat_template_kwargs)
    if body.reasoning_effort:  # it outranks the server's flags
        for name in (*thinking_switch(True), "reasoning_effort"):
            variables.pop(name, None)
    if body.add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    return {
        "tools": body.tools,
        "logprobs": body.top_logprobs if body.logprobs else None,
        "chat_template_kwargs": variables | body.chat_template_kwargs,
    }


def _answer_format(body: Body) -> Json:
    """The one option among json_schema, regex, choice and grammar that the body asks for."""
    outputs = body.structured_outputs or StructuredOutputs()
    asked: list[tuple[str, Any]] = [
        ("json_schema", _response_schema(body)),
        ("json_schema", _ANY_OBJECT if outputs.json_object else None),
        ("json_schema", outputs.json_),
        ("regex", outputs.regex),
        ("choice", outputs.choice),
        ("grammar", outputs.grammar),
        ("json_schema", body.guided_json),
        ("regex", body.guided_regex),
        ("choice", body.guided_choice),
        ("grammar", body.guided_grammar),
    ]
    asked = [(name, value) for name, value in asked if value is not None]
    if len(asked) > 1:
        raise ApiError(400, "the body sets the answer's form twice; keep one", "response_format")
    options = dict(asked)
    if "json_schema" in options:
        schema = _as_schema(options["json_schema"])
        if pattern := outputs.whitespace_pattern or body.guided_whitespace_pattern:
            style = {"whitespace_pattern": pattern, "item_separator": ",", "key_separator": ":"}
            schema = {**schema, "x-guidance": style}
        options["json_schema"] = schema
    return options


def _response_schema(body: Body) -> Json | None:
    given = body.response_format
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return _ANY_OBJECT
    if given.json_schema is None or given.json_schema.schema_ is None:
        raise ApiError(400, "response_format has no json_schema.schema; add it", "response_format")
    return given.json_schema.schema_


def _as_schema(given: Json | str) -> Json:
    """Text is parsed here, since the option would take it for the name of a file."""
    if isinstance(given, dict):
        return given
    try:
        schema = json.loads(given) if len(given) <= MAX_CHARACTERS else None
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        message = f"a schema must be a JSON object of at most {MAX_CHARACTERS:,} characters"
        raise ApiError(400, message, "structured_outputs")
    return schema
