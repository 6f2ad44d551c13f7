"""The options of decoding, grouped as vLLM groups them."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from foredraft.core.errors import cause_of
from foredraft.core.files import user_path
from foredraft.core.options import Options, flag
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.data.grammar.replies import AnswerFormat
from foredraft.engine.penalties import Penalties

MAX_NODES = 1024
MAX_LOGPROBS = 20
# For the KV cache's budget, where the flags leave the tree's size open.
_ASSUMED_DEPTH = 16
_ASSUMED_WIDTH = 4
_SCRATCH_MARGIN = 32  # room for a drafter that writes a whole block past the text
_FLOAT32_RANGE = 1e30  # the sampler works in fp32, which holds this and its inverse
_SUFFIX = ("suffix_threshold", "suffix_pool")
_RELAXED = ("relaxed_top_k", "relaxed_delta", "think_tokens")
_DRAFTING = ("tree", "depth", "width", "nodes", "draft_schedule", "relaxed_thinking", *_SUFFIX)
_FORMATS: tuple[Any, ...] = ("json_schema", "regex", "choice", "grammar")

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Text = Annotated[str, Field(min_length=1)]


class SamplingParams(Options):
    """Which text is generated."""

    max_new_tokens: int = Field(128, ge=1)
    """Stop after this many new tokens, or at the end of the context."""
    min_tokens: int = Field(0, ge=0)
    """No end token or stop string ends the text before it has this many tokens."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    top_k: int = Field(0, ge=0)
    """Sample from the k likeliest tokens. 0 keeps all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Sample from the tokens that have at least this share of the best one's probability."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Divides the positive logits, and multiplies the negative ones, of tokens in the text."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Taken off the logit of each token that the answer has."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """The same, for each time that it has it."""
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    """JSON such as {"42": -100}: what to add to the logits of these token ids."""
    seed: int = 0
    """The same seed gives the same text, with any drafter or none."""
    stop: tuple[_Text, ...] = ()
    """End the text before the first of these strings."""
    stop_token_ids: tuple[int, ...] = ()
    """End the text at any of these tokens too."""
    ignore_eos: bool = False
    """Go on past the model's end tokens."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Give each new token's log-probability, and those of this many likeliest tokens."""
    prompt_logprobs: bool = False
    """Give them for the prompt's tokens too."""
    system: str | None = Field(None, json_schema_extra={"metavar": "TEXT"})
    """The system message, for each prompt that has none of its own."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template, such as {"enable_thinking": false}."""
    reasoning_effort: ReasoningEffort | None = None
    """For a template that reads it. none turns thinking off, and any other turns it on."""
    continue_final_message: bool = False
    """Go on with the last message, and start no new one."""
    parse_special_tokens: bool = False
    """Take a special token's spelling in a message for that token, so it can forge a turn."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _room_for_min_tokens(self) -> Self:
        if self.min_tokens > self.max_new_tokens:
            raise ValueError(
                f"--min-tokens is over the limit of {self.max_new_tokens} new tokens; lower it"
            )
        return self

    def penalties(self) -> Penalties:
        """The changes to a request's logits."""
        return Penalties(
            self.repetition_penalty, self.presence_penalty, self.frequency_penalty, self.logit_bias
        )

    def sampler(self, index: int) -> Sampler:
        """Each prompt has a seed of its own, so its text does not depend on the batch."""
        temperature = min(self.temperature, _FLOAT32_RANGE)
        top_p = max(self.top_p, 1 / _FLOAT32_RANGE)
        return Sampler(temperature, self.top_k, top_p, derive_seed(self.seed, index), self.min_p)


class AnswerConfig(Options):
    """What the answer must fit, what it may call, and what it is expected to be."""

    json_schema: Any = Field(None, json_schema_extra={"metavar": "FILE"})
    """The answer is JSON that fits this schema: a file, or the schema itself."""
    regex: _Text | None = Field(None, json_schema_extra={"metavar": "TEXT"})
    """The whole answer matches this regular expression."""
    choice: tuple[_Text, ...] | None = Field(None, min_length=1)
    """The answer is one of these."""
    grammar: _Text | None = Field(None, json_schema_extra={"metavar": "TEXT"})
    """The answer fits this grammar, in Lark or GBNF."""
    tools: list[dict[str, Any]] | None = None
    """Functions that the model may call, in OpenAI's format."""
    tool_choice: str | dict[str, Any] = "auto"
    """auto, none, required, or the name of the function to call."""
    parallel_tool_calls: bool = True
    """An answer may have several calls."""
    prediction: str | None = Field(None, json_schema_extra={"metavar": "TEXT"})
    """Text that the answer is expected to repeat. It gives draft tokens, and changes no text."""

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_schema(cls, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, BaseModel):
            return value.model_json_schema()
        try:
            if isinstance(value, str) and value.lstrip().startswith("{"):
                value = json.loads(value)
            elif isinstance(value, str | os.PathLike):
                value = json.loads(user_path(os.fspath(value)).read_bytes())
            elif isinstance(value, Mapping):
                value = json.loads(json.dumps(dict(value)))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            cause = cause_of(error)
            raise ValueError(f"it is no readable JSON ({cause:.100}); give a schema") from None
        if value is not None and not isinstance(value, dict):
            raise ValueError("it should be a JSON object, or a file with one")
        return value

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        given = [flag(name) for name in _FORMATS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both set the answer's form; drop one")
        return self

    @property
    def answer_format(self) -> AnswerFormat | None:
        given = (AnswerFormat(name, getattr(self, name)) for name in _FORMATS)
        return next((each for each in given if each.value is not None), None)

    @property
    def may_give_drafts(self) -> bool:
        """Whether a grammar may force tokens, or a prediction suggest some."""
        return bool(self.answer_format or self.tools or self.prediction)


class SchedulerConfig(Options):
    """How requests share the engine."""

    batch_size: int = Field(1, ge=1)
    """Prompts decoded together."""
    share_prefixes: bool = True
    """Prefix caching: a prefix that prompts share is computed once. Timing can reveal that."""


class SpeculativeConfig(Options):
    """With none of depth, width, nodes and tree, each step's tree is chosen from measured costs."""

    depth: int | None = Field(None, ge=1, le=64)
    """Draft tokens along the tree's longest path."""
    width: int | None = Field(None, ge=1, le=64)
    """Draft tokens expanded at each depth, and children of each. 1 gives a chain."""
    nodes: int | None = Field(None, ge=0, le=MAX_NODES)
    """Draft tokens verified in each step, not counting the root."""
    tree: list[list[NonNegativeInt]] | None = Field(None, min_length=1, max_length=MAX_NODES)
    """A static tree as JSON paths of ranks, such as [[0], [1], [0, 0]]."""
    draft_schedule: dict[PositiveInt, Annotated[int, Field(ge=0, le=64)]] | None = Field(
        None, min_length=1
    )
    """JSON such as {"4": 3, "16": 1}: the depth up to each batch size, and no drafts above."""
    suffix: bool = True
    """Merge the suffix automaton's draft tokens into the drafter's tree."""
    suffix_threshold: int = Field(1, ge=1)
    """The fewest tokens that must match for the automaton to draft."""
    suffix_pool: int | None = Field(None, ge=2)
    """Also match the text of finished requests, keeping at most this many tokens of it."""
    relaxed_thinking: bool = False
    """LOSSY: while the model thinks, also accept draft tokens that are close to its best."""
    relaxed_top_k: int = Field(10, ge=1)
    """Such a token must be among the target's k likeliest tokens."""
    relaxed_delta: float = Field(0.6, ge=0)
    """And its probability within this much of the best."""
    think_tokens: tuple[NonNegativeInt, ...] | None = Field(None, min_length=2, max_length=2)
    """The ids that begin and end thinking. Default: the tokenizer's."""

    @model_validator(mode="after")
    def _one_tree(self) -> Self:
        if self.tree and self.sized:
            raise ValueError("--tree fixes the whole shape; drop --depth, --width and --nodes")
        for path in self.tree or ():
            if not path:
                raise ValueError("--tree has an empty path; leave the root out")
            if path[:-1] and path[:-1] not in (self.tree or ()):
                raise ValueError(f"--tree has {path} but not its parent; add {path[:-1]}")
        return self

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        """An option that another one would make void is refused."""
        if self.draft_schedule and (name := self._first_changed(("tree", "depth"))):
            raise ValueError(f"--draft-schedule sets the depth; drop {flag(name)}")
        others = [name for name in _DRAFTING if name != "nodes"]
        if self.nodes == 0 and (name := self._first_changed(others)):
            raise ValueError(f"--nodes 0 makes no draft tokens; drop it or {flag(name)}")
        if not self.suffix and (name := self._first_changed(_SUFFIX)):
            raise ValueError(f"--no-suffix turns off what {flag(name)} sets; drop one")
        if self.nodes and self.draft_schedule and max(self.draft_schedule.values()) > self.nodes:
            raise ValueError("--draft-schedule goes deeper than --nodes allows; raise --nodes")
        relaxing = sorted(self.model_fields_set.intersection(_RELAXED))
        if relaxing and not self.relaxed_thinking:
            name = relaxing[0]
            raise ValueError(f"{flag(name)} needs --relaxed-thinking, which is lossy; add or drop")
        if self.think_tokens and len(set(self.think_tokens)) < 2:
            raise ValueError("--think-tokens are the same; give the begin and the end token")
        return self

    def _changed(self, names: Iterable[str]) -> list[str]:
        """Those of these options that do not have their default."""
        fields = SpeculativeConfig.model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]

    def _first_changed(self, names: Iterable[str]) -> str | None:
        return next(iter(self._changed(names)), None)

    @property
    def drafting_flags(self) -> list[str]:
        """The flags that were given and mean nothing without a drafter."""
        return [flag(name) for name in self._changed(_DRAFTING) if getattr(self, name)]

    @property
    def sized(self) -> bool:
        """Whether the user fixed the tree's size, so that no policy adapts it."""
        return (self.depth, self.width, self.nodes) != (None, None, None)

    @property
    def scratch(self) -> int:
        """The most KV cache entries past its text that one step gives a request's draft tokens."""
        scheduled = (self.draft_schedule or {}).values()
        depth = max([self.depth or _ASSUMED_DEPTH, *scheduled])
        expanded = depth * (self.width or _ASSUMED_WIDTH)
        # The drafter may expand up to twice the nodes that a tree keeps.
        kept = max(self.nodes or 0, len(self.tree or ()))
        return _SCRATCH_MARGIN + max(expanded, 2 * kept)


class DecodingConfig(SpeculativeConfig, SchedulerConfig, AnswerConfig, SamplingParams):
    """All the options of one call to the engine. They are flat, as flags and stored keys are."""


DECODING_GROUPS = (SamplingParams, AnswerConfig, SpeculativeConfig, SchedulerConfig)
