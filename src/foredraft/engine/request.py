"""A request: its tokens, how the next one is chosen, and what the engine records about it."""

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

NO_SLOT = -1


class Pass(NamedTuple):
    """What one target pass after prefill verified for a request."""

    depth: int  # of the draft tree
    accepted: int  # draft tokens that became output
    draft_tokens: int  # nodes of the tree, without its root


class Logprobs(NamedTuple):
    """The target's log-probabilities at one new token, before temperature and penalties."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, log-probability), the likeliest first


class Choice(NamedTuple):
    """A token from one row of logits, found for the whole batch at once and with no penalties."""

    token: int
    is_sample: bool  # whether the request's sampler chose it. If not, it is the argmax


@dataclass(eq=False)
class Request:
    """One prompt and the tokens generated for it so far. The object is its own id.

    After prefill, the KV cache holds every token but the last. That one, the pending token, has
    been sampled and is the input of the next pass.
    """

    tokens: list[int]  # the prompt, then each new token
    max_length: int  # the most that `tokens` may hold
    sampler: Sampler
    end_tokens: frozenset[int]
    text: TextStream | None = None  # detokenizes the new tokens, and finds stop strings
    # Pass an empty list to collect the target's hidden states of every computed token.
    hidden_states: list[HiddenStates] | None = None
    media: Callable[[], Media] | None = None  # loads the images of a prompt that has some
    relaxed: RelaxedAcceptance | None = None
    penalties: Penalties | None = None
    lossy: bool = False  # whether the text may differ from the published target's
    top_logprobs: int | None = None  # pass a number to fill `logprobs`
    # Pass an empty list to collect those of each prompt token but the first.
    prompt_logprobs: list[Logprobs] | None = None
    # For KV transfer. A `prefill_only` request leaves the engine after its first token, with a
    # `kv_snapshot` of its slot. A request that arrives with one skips prefill.
    prefill_only: bool = False
    kv_snapshot: dict[str, Tensor] | None = None

    # The engine fills in the rest.
    slot: int = NO_SLOT  # its block table in the KV caches
    num_computed_tokens: int = 0  # the tokens whose keys and values the target's cache holds
    finish_reason: FinishReason | None = None
    prompt_length: int = field(init=False)
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    from_draft: list[bool] = field(default_factory=list)  # for each new token: was it drafted?
    logprobs: list[Logprobs] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    first_token_seconds: float = 0.0  # from admission to the first new token
    decode_seconds: float = 0.0  # its share of the time of the steps in which it decoded

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        assert 0 < self.prompt_length < self.max_length
        if self.relaxed:
            self.relaxed.track_thinking(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def num_new_tokens(self) -> int:
        return len(self.from_draft)

    @property
    def was_admitted(self) -> bool:
        """Whether it has ever left the waiting queue."""
        return self.slot != NO_SLOT

    @property
    def is_decoding(self) -> bool:
        """Whether prefill is over. A preempted request goes back to prefill, for its whole text."""
        length = len(self.tokens)
        return length > self.prompt_length and self.num_computed_tokens == length - 1

    @property
    def max_draft_depth(self) -> int:
        """The deepest draft token worth proposing: a pass always adds one token of the target's."""
        return self.max_length - len(self.tokens) - 1

    @property
    def accepted(self) -> int:
        """The number of draft tokens that became output."""
        return sum(each.accepted for each in self.passes)

    @property
    def rejected(self) -> int:
        """The number of draft tokens that were verified and dropped."""
        return sum(each.draft_tokens - each.accepted for each in self.passes)

    def pieces(self, start: int = 0, end: int | None = None) -> list[tuple[str, bool]]:
        """Characters `start` to `end` of the text, cut by token, as (text, whether drafted)."""
        assert self.text
        text = self.text.text[:end]
        # Text that only closing the stream released counts as the target's.
        piece_ends = [*self.text.ends, len(text)]
        drafted = [*self.from_draft, False]
        pieces = []
        for piece_end, from_draft in zip(piece_ends, drafted, strict=False):
            if text[start:piece_end]:
                pieces.append((text[start:piece_end], from_draft))
                start = piece_end
        return pieces

    def sample_next(
        self, logits: Tensor, choice: Choice, draft_tokens: Sequence[int], ops: SamplingOps
    ) -> int:
        """Sample the next token from the target's `logits` [vocabulary], and emit it.

        `draft_tokens` are those proposed for this position. They affect the result only under
        relaxed acceptance.
        """
        token = choice.token
        penalized = logits
        if self.penalties:
            penalized = self.penalties.apply(logits, self.tokens, self.prompt_length)
        if self.penalties or not (choice.is_sample or self.sampler.greedy):
            token = self.sampler.sample(penalized, len(self.tokens), ops)
        if self.relaxed and draft_tokens:
            token = self.relaxed.choose(token, penalized, draft_tokens, self.end_tokens)
        if self.top_logprobs is not None:
            self.logprobs.append(_logprobs(logits, token, self.top_logprobs))
        self.emit(token, from_draft=token in draft_tokens)
        return token

    def emit(self, token: int, from_draft: bool) -> None:
        """Append an output token, and set `finish_reason` if it ends the request."""
        self.tokens.append(token)
        self.from_draft.append(from_draft)
        if self.relaxed:
            self.relaxed.track_thinking([token])
        stops = token in self.end_tokens
        if self.text and not stops:  # an end token is no part of the text
            stops = self.text.push(token)
        if stops:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"
        if self.finish_reason and self.text:
            self.text.close()


class RequestOutput(NamedTuple):
    """What one step of the engine generated for one request."""

    request: Request
    new_tokens: list[int]  # at least one; more if draft tokens were accepted
    finish_reason: FinishReason | None  # None while it goes on


def _logprobs(logits: Tensor, token: int, num_top: int) -> Logprobs:
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(num_top)
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Logprobs(chosen=float(logprobs[token]), top=top)
