"""From an HTTP body to the engine's requests, or to an error before it has cost the others much."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.python_api import as_python
from foredraft.data.chat.images import image_sources
from foredraft.data.chat.messages import read_messages
from foredraft.data.chat.template import Chat, PromptTooLong
from foredraft.data.chat.tool_calls import with_arguments
from foredraft.data.grammar.compiler import BadGrammar
from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.request_builder import EncodedPrompt, RequestBuilder
from foredraft.engine.setup import Setup
from foredraft.serve import limits
from foredraft.serve.errors import ApiError
from foredraft.serve.protocol import Body, ChatBody, CompletionBody, TokenizeBody
from foredraft.serve.request_options import request_options

# Clients call /tokenize to learn how far over the context a text is, so it takes several.
_TOKENIZE_CONTEXTS = 4


class Intake(NamedTuple):
    """An example and an engine request for each choice: `n` for each prompt, in order."""

    examples: list[Example]
    requests: list[Request]
    builder: RequestBuilder


def make_requests(body: Body, setup: Setup, defaults: DecodingConfig) -> Intake:
    with _as_bad_request(None):
        options = request_options(body, setup, defaults)
        builder = setup.builder(options)
    with _as_bad_request("messages" if isinstance(body, ChatBody) else "prompt"):
        if isinstance(body, ChatBody):
            examples = [_chat_example(body)]
        else:
            assert isinstance(body, CompletionBody)
            examples = _completion_examples(body, setup.chat, setup.context(options))
        prompts = [_with_media_loaded(builder.encode(example)) for example in examples]
    if options.prompt_logprobs:
        _check_prompt_logprobs(prompts, body.n, options.logprobs or 0)
    with _as_bad_request(None):
        requests = setup.requests_for(builder, [each for each in prompts for _ in range(body.n)])
    for request in requests:
        if request.reply:
            request.text = request.reply.stream(options.stop)
    return Intake([each for each in examples for _ in range(body.n)], requests, builder)


def tokenize(body: TokenizeBody, setup: Setup, defaults: DecodingConfig) -> list[int]:
    """The ids that the same prompt or messages would have in a completion."""
    limit = _TOKENIZE_CONTEXTS * setup.source.spec.context
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give either a prompt or messages", "prompt")
    if body.prompt is not None:
        with _as_bad_request("prompt"):
            setup.chat.check_length(body.prompt, limit)
            return setup.chat.tokenize(body.prompt, special=body.add_special_tokens)
    chat_body = ChatBody.read(body.model_dump(exclude={"prompt", "add_special_tokens"}))
    with _as_bad_request("messages"):
        builder = RequestBuilder(setup.replies, request_options(chat_body, setup, defaults), limit)
        return builder.encode(_chat_example(chat_body)).encoded.tokens


def detokenize(tokens: list[int], setup: Setup) -> str:
    chat = setup.chat
    limit = _TOKENIZE_CONTEXTS * chat.context
    if len(tokens) > limit or (tokens and not chat.knows(tokens)):
        raise ApiError(400, f"give at most {limit} ids, from 0 to {chat.vocabulary - 1}", "tokens")
    return chat.spell(tokens)


@contextmanager
def _as_bad_request(param: str | None) -> Iterator[None]:
    try:
        yield
    except PromptTooLong as error:
        raise ApiError(400, str(error), param, "context_length_exceeded") from None
    except ForedraftError as error:
        code = "invalid_grammar" if isinstance(error, BadGrammar) else None
        raise ApiError(400, as_python(str(error)), param, code) from None


def _completion_examples(body: CompletionBody, chat: Chat, context: int) -> list[Example]:
    """No chat template is applied, and a special token's spelling is that token."""
    if len(body.prompts) * body.n > limits.MAX_CHOICES:
        raise ForedraftError(f"a request may ask for {limits.MAX_CHOICES} completions at most")
    examples = []
    for prompt in body.prompts:
        if isinstance(prompt, str):
            chat.check_length(prompt, context)
            prompt = chat.tokenize(prompt, special=True)
        examples.append(Example(prompt, "the prompt"))
        if len(prompt) >= context:  # it will be refused, so the rest need no tokenizing
            break
    return examples


def _chat_example(body: ChatBody) -> Example:
    try:
        with limits.nested_json():
            messages = read_messages(list(map(_refusal_as_text, body.messages)), strict=False)
            for message in messages:
                with_arguments(message, as_object=True)  # so that the arguments count too
    except ValueError as error:
        raise ForedraftError(f"the conversation {error!s:.300}") from None
    except (TypeError, AttributeError, RecursionError) as error:  # a message may be any JSON
        raise ForedraftError(
            f"a message is malformed ({first_line(error):.100}); mend it"
        ) from None
    limits.check_images(image_sources(messages))
    # The example has the template's options too, so that the conversation log keeps them.
    return Example(messages, "the prompt", template_options=body.chat_template_kwargs)


def _refusal_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """To the model, what an assistant said in refusing is an answer like any other."""
    content = message.get("content") or message.get("refusal")
    if isinstance(content, list):
        content = [
            {"type": "text", "text": part.get("refusal", "")}
            if isinstance(part, dict) and part.get("type") == "refusal"
            else part
            for part in content
        ]
    return {**message, "content": content} if content else message


def _with_media_loaded(prompt: EncodedPrompt) -> EncodedPrompt:
    """Images are processed now, so that the engine's thread need not."""
    media = prompt.encoded.media
    if media is None:
        return prompt
    return prompt._replace(encoded=prompt.encoded._replace(media=partial(dict, media())))


def _check_prompt_logprobs(prompts: list[EncodedPrompt], choices: int, num_top: int) -> None:
    num_tokens = choices * sum(len(prompt.encoded.tokens) for prompt in prompts)
    if num_tokens * max(1, num_top) > limits.MAX_PROMPT_LOGPROBS:
        problem = f"echo would give over {limits.MAX_PROMPT_LOGPROBS:,} log-probabilities"
        raise ApiError(400, f"{problem}; send fewer prompts, or lower logprobs", "echo")
