"""The request bodies of OpenAI's API, as far as we honour them. Any other parameter is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from foredraft.core.options import describe

MAX_CHOICES = 64  # in one reply, over all of its prompts
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class ApiError(Exception):
    """An error for the client: an HTTP status, and a body in OpenAI's format."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        error = {"message": message, "type": _error_type(status), "param": param, "code": code}
        self.body = {"error": error}


def _error_type(status: int) -> str:
    if status == 401:
        return "authentication_error"
    if status == 429:
        return "rate_limit_error"
    return "server_error" if status >= 500 else "invalid_request_error"


class _Strict(BaseModel):
    """A `Literal` field takes only the value that describes what this server does."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _StreamOptions(_Strict):
    """A body's `stream_options`."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    """The fields that both routes have. A setting that is left out takes the server's flag."""

    model: str | None = None
    max_tokens: StrictInt | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    # These say who asks, and change nothing.
    user: str | None = None
    metadata: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: field for name, field in value.items() if field is not None}

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Parse a JSON body. Its first problem is raised as an `ApiError`."""
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            problem = error.errors()[0]
            param = str(problem["loc"][0]) if problem["loc"] else None
            if problem["type"] == "extra_forbidden":
                name = ".".join(map(str, problem["loc"]))
                raise ApiError(400, f"{name:.80} is not supported; leave it out", param) from None
            raise ApiError(400, describe(error), param) from None


class ChatBody(Body):
    """A request to /v1/chat/completions."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    store: Literal[False] = False
    chat_template_kwargs: dict[str, Any] = {}


class CompletionBody(Body):
    """A request to /v1/completions."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1
