"""What a user can ask of decoding."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from foredraft.core.options import Options
from foredraft.core.sampling import Sampler, derive_seed

MAX_NODES = 1024


class Decoding(Options):
    """With none of depth, width, nodes and tree, each step's tree is chosen from measured costs."""

    max_new_tokens: int = Field(128, ge=1)
    """Stop after this many new tokens, or at the end of the context."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    top_k: int = Field(0, ge=0)
    """Sample from the k likeliest tokens. 0 keeps all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    seed: int = 0
    """The same seed gives the same text, with any drafter or none."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """End the text before the first of these strings."""
    batch_size: int = Field(1, ge=1)
    """Prompts decoded together."""
    depth: int | None = Field(None, ge=1, le=64)
    """Guesses along the tree's longest path."""
    width: int | None = Field(None, ge=1, le=64)
    """Guesses expanded at each depth, and children of each. 1 gives a chain."""
    nodes: int | None = Field(None, ge=0, le=MAX_NODES)
    """Guesses verified in each step, not counting the root."""
    tree: list[list[NonNegativeInt]] | None = Field(None, min_length=1, max_length=MAX_NODES)
    """A static tree as JSON paths of ranks, such as [[0], [1], [0, 0]]."""
    suffix: bool = True
    """Merge the suffix automaton's guesses into the drafter's tree."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template, such as {"enable_thinking": false}."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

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

    @property
    def sized(self) -> bool:
        return (self.depth, self.width, self.nodes) != (None, None, None)

    def sampler(self, index: int) -> Sampler:
        """Each prompt has a seed of its own, so its text does not depend on the batch."""
        return Sampler(self.temperature, self.top_k, self.top_p, derive_seed(self.seed, index))
