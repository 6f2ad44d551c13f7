"""The request bodies of OpenAI's API and vLLM's additions, as far as we honour them.

A hint, which asks nothing of the answer's text, is accepted and unused. Any other field is refused.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from foredraft.core.options import describe
from foredraft.engine.config import MAX_LOGPROBS, ReasoningEffort
from foredraft.serve import limits
from foredraft.serve.errors import ApiError

Json = dict[str, Any]

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
# Without `fail_fast`, a long list of the wrong type would make an error for each of its items.
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
Messages = Annotated[list[Json], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[Json], Field(max_length=limits.MAX_TOOLS)]


class Strict(BaseModel):
    """A `Literal` field takes only the value that describes what this server does."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    max_values: ClassVar[int] = limits.MAX_JSON_VALUES

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: field for name, field in value.items() if field is not None}

    @classmethod
    def read(cls, data: bytes | Json) -> Self:
        """Parse a body. Its first problem is raised as an `ApiError`."""
        try:
            if isinstance(data, dict):
                return cls.model_validate(data)
            limits.check_json(data, cls.max_values)
            return cls.model_validate_json(data)
        except ValidationError as error:
            problem = error.errors()[0]
            param = str(problem["loc"][0])[:80] if problem["loc"] else None
            if problem["type"] == "extra_forbidden":
                name = ".".join(map(str, problem["loc"]))
                raise ApiError(400, f"{name:.80} is not supported; leave it out", param) from None
            raise ApiError(400, f"{describe(error):.400}", param) from None


class Hinted(Strict):
    """The hints that any route may get."""

    model: str | None = None
    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None
    request_id: str | None = None
    priority: int | None = None
    store: bool = True  # false keeps it out of what --learn stores. No route returns it


class StreamOptions(Strict):
    """A body's `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False  # with `include_usage`, in every chunk
    include_obfuscation: bool = False  # a hint


class NamedSchema(Strict):
    """A schema as OpenAI wraps it. It is enforced with or without `strict`."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Json | None = Field(None, alias="schema")


class _ResponseFormat(Strict):
    """A body's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    """vLLM's `structured_outputs`."""

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Texts | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    # Hints. Both are what happens here anyway.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False


class _TextPart(Strict):
    """A part of a prediction."""

    type: Literal["text"]
    text: str


class _Prediction(Strict):
    """A body's `prediction`."""

    type: Literal["content"]
    content: str | Annotated[list[_TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class Body(Hinted):
    """The fields that both routes have. A setting that is left out takes the server's flag."""

    max_tokens: StrictInt | None = Field(None, ge=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    min_tokens: StrictInt | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=limits.MAX_LISTED_TOKENS
    )
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stop_token_ids: _Ids | None = Field(None, max_length=limits.MAX_LISTED_TOKENS)
    ignore_eos: bool | None = None
    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    prediction: _Prediction | None = None
    skip_special_tokens: Literal[True] = True
    include_stop_str_in_output: Literal[False] = False

    response_format: _ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Texts | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None  # a hint

    @property
    def may_need_grammar(self) -> bool:
        asking = ("response_format", "structured_outputs", "guided_", "tools")
        return any(name.startswith(asking) for name in self.model_fields_set)


class ChatBody(Body):
    """A request to /v1/chat/completions."""

    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = ["text"]
    verbosity: str | None = None  # a hint


class CompletionBody(Body):
    """A request to /v1/completions."""

    max_values = limits.MAX_JSON_VALUES_WITH_IDS

    prompt: str | _Ids | _Texts | Annotated[list[_Ids], Field(fail_fast=True)]
    max_tokens: StrictInt | None = Field(None, ge=0)  # 0 goes with `echo`, to score the prompt
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[str | list[int]]:
        """`prompt` is a text or token ids, or a list of either."""
        given: Any = self.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one_prompt else given


class TokenizeBody(Hinted):
    """A request to /tokenize, with a `prompt` or with `messages`."""

    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt. A chat template writes its own
    messages: Messages | None = None
    tools: Tools = []
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}


class DetokenizeBody(Hinted):
    """A request to /detokenize."""

    max_values = limits.MAX_JSON_VALUES_WITH_IDS

    tokens: _Ids
