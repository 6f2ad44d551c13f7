"""The options of decoding, grouped as vLLM groups them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from foredraft.core.options import Options, flag
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.engine.penalties import Penalties

MAX_NODES = 1024
# For the KV cache's budget, where the flags leave the tree's size open.
_ASSUMED_DEPTH = 16
_ASSUMED_WIDTH = 4
_SCRATCH_MARGIN = 32  # room for a drafter that writes a whole block past the text
_FLOAT32_RANGE = 1e30  # the sampler works in fp32, which holds this and its inverse
_SUFFIX = ("suffix_threshold", "suffix_pool")
_RELAXED = ("relaxed_top_k", "relaxed_delta", "think_tokens")
_DRAFTING = ("tree", "depth", "width", "nodes", "draft_schedule", "relaxed_thinking", *_SUFFIX)


class SamplingParams(Options):
    """Which text is generated."""

    max_new_tokens: int = Field(128, ge=1)
    """Stop after this many new tokens, or at the end of the context."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    top_k: int = Field(0, ge=0)
    """Sample from the k likeliest tokens. 0 keeps all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Divides the positive logits, and multiplies the negative ones, of tokens in the text."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Taken off the logit of each token that the answer has."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """The same, for each time that it has it."""
    seed: int = 0
    """The same seed gives the same text, with any drafter or none."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """End the text before the first of these strings."""
    system: str | None = Field(None, json_schema_extra={"metavar": "TEXT"})
    """The system message, for each prompt that has none of its own."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template, such as {"enable_thinking": false}."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    def penalties(self, bias: Mapping[int, float] | None = None) -> Penalties:
        """The changes to a request's logits. `bias` is OpenAI's `logit_bias`."""
        return Penalties(
            self.repetition_penalty, self.presence_penalty, self.frequency_penalty, bias or {}
        )

    def sampler(self, index: int) -> Sampler:
        """Each prompt has a seed of its own, so its text does not depend on the batch."""
        temperature = min(self.temperature, _FLOAT32_RANGE)
        top_p = max(self.top_p, 1 / _FLOAT32_RANGE)
        return Sampler(temperature, self.top_k, top_p, derive_seed(self.seed, index))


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


class DecodingConfig(SpeculativeConfig, SchedulerConfig, SamplingParams):
    """All the options of one call to the engine. They are flat, as flags and stored keys are."""


DECODING_GROUPS = (SamplingParams, SpeculativeConfig, SchedulerConfig)
