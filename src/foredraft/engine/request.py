"""One prompt on its way through the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from foredraft.core.sampling import Sampler
from foredraft.core.span import Features
from foredraft.data.text import TextStream
from foredraft.engine.relaxed import Relaxed
from foredraft.targets.interface import Media

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    """After prefill, every token is committed but the last: that one is sampled and not yet run."""

    tokens: list[int]  # the prompt, then each new token
    limit: int  # the most that `tokens` may hold
    sampler: Sampler
    end_tokens: frozenset[int]
    text: TextStream | None = None
    features: list[Features] | None = None  # given a list, every committed position's go there
    media: Callable[[], Media] | None = None  # for a prompt with images
    relaxed: Relaxed | None = None

    slot: int = -1
    length: int = 0  # committed positions
    finish_reason: FinishReason | None = None
    prompt_length: int = field(init=False)
    # For each pass after prefill: how deep its tree went, and how many guesses it accepted.
    passes: list[tuple[int, int]] = field(default_factory=list)
    first_token_seconds: float = 0.0  # since it took its slot
    decode_seconds: float = 0.0  # its share of those passes' time

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        assert 0 < self.prompt_length < self.limit
        if self.relaxed:
            self.relaxed.hear(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def room(self) -> int:
        """The deepest guess worth making: a pass always adds one token of the target's own."""
        return self.limit - len(self.tokens) - 1

    def emit(self, token: int) -> None:
        self.tokens.append(token)
        if self.relaxed:
            self.relaxed.hear([token])
        if token in self.end_tokens or (self.text and self.text.push(token)):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.finish_reason = "length"
        if self.finish_reason and self.text:
            self.text.close()
