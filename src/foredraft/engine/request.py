"""A request: its tokens, how the next one is chosen, and what the engine records about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from foredraft.core.sampling import Sampler, SamplingOps
from foredraft.core.span import HiddenStates
from foredraft.data.chat.reply_format import ReplyFormat
from foredraft.data.chat.text import TextStream
from foredraft.data.grammar.constraint import Constraint, Rules
from foredraft.engine.penalties import Penalties
from foredraft.engine.spec.relaxed_acceptance import RelaxedAcceptance
from foredraft.methods.suffix.prediction import Place
from foredraft.targets.interface import Media

FinishReason = Literal["stop", "length"]

NO_SLOT = -1


class Pass(NamedTuple):
    """What one target pass after prefill verified for a request."""

    depth: int  # of the draft tree
    accepted: int  # draft tokens that became output
    draft_tokens: int  # nodes of the tree, without its root


class Logprobs(NamedTuple):
    """The target's log-probabilities at one token, before temperature, penalties and grammar."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, log-probability), the likeliest first


class Choice(NamedTuple):
    """A token from one row of logits, found for the whole batch at once, unadjusted."""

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
    min_tokens: int = 0  # before a stop string counts. `constraint` bars the end tokens as long
    constraint: Constraint | None = None  # the tokens that may follow `tokens`
    prediction: Place | None = None  # where `tokens` have got to in the text that is expected
    may_draft: bool = True
    reply: ReplyFormat | None = None  # for a chat: how its new tokens become a message
    # For KV transfer. A `prefill_only` request leaves the engine after its first token, with a
    # `kv_snapshot` of its slot. A request that arrives with one skips prefill.
    prefill_only: bool = False
    kv_snapshot: dict[str, Tensor] | None = None

    # The engine fills in the rest.
    slot: int = NO_SLOT  # its block table in the KV caches
    num_computed_tokens: int = 0  # the tokens whose keys and values the target's cache holds
    finish_reason: FinishReason | None = None
    failure: str | None = None  # why its grammar could not go on. It then ends for "length"
    rules: Rules | None = field(init=False)  # that its first `constraint` was made from
    prompt_length: int = field(init=False)
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    from_draft: list[bool] = field(default_factory=list)  # for each new token: was it drafted?
    logprobs: list[Logprobs] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    first_token_seconds: float = 0.0  # from admission to the first new token
    decode_seconds: float = 0.0  # its share of the time of the steps in which it decoded

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.rules = self.constraint.rules if self.constraint else None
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
        return self.max_length - len(self.tokens) - 1 if self.may_draft else 0

    @property
    def has_own_drafts(self) -> bool:
        """Whether it gives draft tokens with no drafter: from a grammar, or from a prediction."""
        return bool(self.prediction or (self.rules and self.rules.grammar))

    @property
    def text_tokens(self) -> list[int]:
        """The new tokens, without an end token."""
        tokens = self.new_tokens
        return tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens

    def prediction_counts(self) -> tuple[int, int] | None:
        """How many tokens of its prediction the answer has, and how many it lacks."""
        if self.prediction is None:
            return None
        prediction = self.prediction.prediction
        accepted = prediction.count_accepted(self.new_tokens)
        return accepted, len(prediction.tokens) - accepted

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
        relaxes = self.relaxed is not None and bool(draft_tokens)
        if self.constraint and self.constraint.forced is not None:
            token = self.constraint.forced
        elif relaxes or not self._can_take(choice):
            adjusted = self.adjust(logits)
            if not self._can_take(choice):
                token = self.sampler.sample(adjusted, len(self.tokens), ops)
            if self.relaxed and draft_tokens:
                token = self.relaxed.choose(token, adjusted, draft_tokens, self.end_tokens)
        if self.top_logprobs is not None:
            self.logprobs += logprobs_of(logits[None], [token], self.top_logprobs)
        self.emit(token, from_draft=token in draft_tokens)
        return token

    def adjust(self, logits: Tensor) -> Tensor:
        """The next token's `logits` [vocabulary] under the penalties and the constraint."""
        if self.penalties:
            logits = self.penalties.apply(logits, self.tokens, self.prompt_length)
        return self.constraint.apply(logits) if self.constraint else logits

    def _can_take(self, choice: Choice) -> bool:
        """Whether sampling from the adjusted logits would give the same token."""
        if self.penalties or not (choice.is_sample or self.sampler.greedy):
            return False
        # The winner among all tokens is the winner among those allowed, if it is one of them.
        constraint = self.constraint
        return not constraint or (constraint.allows(choice.token) and not self.sampler.filters)

    def emit(self, token: int, from_draft: bool) -> None:
        """Append an output token, and set `finish_reason` if it ends the request."""
        self.tokens.append(token)
        self.from_draft.append(from_draft)
        if self.relaxed:
            self.relaxed.track_thinking([token])
        stops = token in self.end_tokens
        if self.text and not stops:  # an end token is no part of the text
            stops = self.text.push(token, may_stop=self.num_new_tokens >= self.min_tokens)
        if self.prediction:
            self.prediction = self.prediction.after(token)
        if stops:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"
        elif self.constraint:
            self.constraint = self.constraint.after(token)
            if self.constraint and self.constraint.error:
                self.fail(self.constraint.error)
        if self.finish_reason:
            self.constraint = None  # a finished request may stay long in the prefix cache
            if self.text:
                self.text.close()

    def fail(self, reason: str) -> None:
        self.failure = reason
        self.finish_reason = "length"


class RequestOutput(NamedTuple):
    """What one step of the engine generated for one request."""

    request: Request
    new_tokens: list[int]  # at least one; more if draft tokens were accepted
    finish_reason: FinishReason | None  # None while it goes on


def logprobs_of(logits: Tensor, tokens: Sequence[int], num_top: int) -> list[Logprobs]:
    """For each row of `logits` [tokens, vocabulary], the entry of the token that followed it."""
    logprobs = logits.float().log_softmax(-1)
    top_values, top_ids = logprobs.topk(num_top)
    # The id of an image's placeholder token may lie past the vocabulary.
    columns = [min(token, logits.shape[1] - 1) for token in tokens]
    chosen = logprobs[range(len(tokens)), columns].tolist()
    tops = zip(top_ids.tolist(), top_values.tolist(), strict=True)
    return [
        Logprobs(value, list(zip(ids, values, strict=True)))
        for value, (ids, values) in zip(chosen, tops, strict=True)
    ]
