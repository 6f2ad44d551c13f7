"""One prompt on its way through the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from foredraft.core.sampling import Sampler, SamplingOps
from foredraft.core.span import HiddenStates
from foredraft.data.chat.text import TextStream
from foredraft.engine.penalties import Penalties
from foredraft.engine.spec.relaxed_acceptance import RelaxedAcceptance
from foredraft.targets.interface import Media

FinishReason = Literal["stop", "length"]


class Pass(NamedTuple):
    depth: int  # of its tree
    accepted: int
    guesses: int


class Logprobs(NamedTuple):
    """The target's own, before temperature and penalties."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Request:
    """After prefill, every token is committed but the last: that one is sampled and not yet run."""

    tokens: list[int]  # the prompt, then each new token
    limit: int  # the most that `tokens` may hold
    sampler: Sampler
    end_tokens: frozenset[int]
    text: TextStream | None = None
    features: list[HiddenStates] | None = None  # given a list, every committed position's go there
    media: Callable[[], Media] | None = None  # for a prompt with images
    relaxed: RelaxedAcceptance | None = None
    penalties: Penalties | None = None
    lossy: bool = False
    top_logprobs: int | None = None  # given a number, each new token's go to `logprobs`

    slot: int = -1
    length: int = 0  # committed positions
    finish_reason: FinishReason | None = None
    prompt_length: int = field(init=False)
    cached: int = 0  # positions of its prompt that another request had computed
    guessed: list[bool] = field(default_factory=list)  # for each new token
    logprobs: list[Logprobs] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)  # after prefill
    first_token_seconds: float = 0.0  # since it took its slot
    decode_seconds: float = 0.0  # its share of those passes' time

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        assert 0 < self.prompt_length < self.limit
        if self.relaxed:
            self.relaxed.track_thinking(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def decoding(self) -> bool:
        """Rather than in prefill, which it repeats for its whole text if it lost its slot."""
        return self.length + 1 == len(self.tokens) > self.prompt_length

    @property
    def room(self) -> int:
        """The deepest guess worth making: a pass always adds one token of the target's own."""
        return self.limit - len(self.tokens) - 1

    @property
    def accepted(self) -> int:
        return sum(each.accepted for each in self.passes)

    @property
    def rejected(self) -> int:
        return sum(each.guesses - each.accepted for each in self.passes)

    def pieces(self, start: int = 0, end: int | None = None) -> list[tuple[str, bool]]:
        """Those characters of its text, in runs, with whether each was an accepted guess."""
        assert self.text
        text, runs = self.text.text[:end], []
        for until, guessed in zip(
            [*self.text.ends, len(text)], [*self.guessed, False], strict=False
        ):
            if text[start:until]:
                runs.append((text[start:until], guessed))
                start = until
        return runs

    def choose(self, logits: Tensor, best: int, guesses: Sequence[int], ops: SamplingOps) -> int:
        """Emit the next token, given its logits [V], their argmax and the tree's guesses at it."""
        token, adjusted = best, logits
        if self.penalties:
            adjusted = self.penalties.apply(logits, self.tokens, self.prompt_length)
        if self.penalties or not self.sampler.greedy:
            token = self.sampler.sample(adjusted, len(self.tokens), ops)
        if self.relaxed and guesses:
            token = self.relaxed.choose(token, adjusted, guesses, self.end_tokens)
        if self.top_logprobs is not None:
            scores = logits.float().log_softmax(-1)
            values, ids = (each.tolist() for each in scores.topk(self.top_logprobs))
            self.logprobs.append(Logprobs(float(scores[token]), [*zip(ids, values, strict=True)]))
        self.emit(token, token in guesses)
        return token

    def emit(self, token: int, guessed: bool) -> None:
        self.tokens.append(token)
        self.guessed.append(guessed)
        if self.relaxed:
            self.relaxed.track_thinking([token])
        if token in self.end_tokens or (self.text and self.text.push(token)):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.finish_reason = "length"
        if self.finish_reason and self.text:
            self.text.close()
