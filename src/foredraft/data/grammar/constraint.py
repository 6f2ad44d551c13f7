"""The tokens that may come next in one text: what its grammar allows, and no end that is early."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from llguidance import LLMatcher

# All requests wait while a mask is computed. So a grammar earns this much processor time with each
# token, can save up to that much, and fails when it has none left. A usual mask takes 0.02 ms.
SECONDS_PER_TOKEN = 0.01
_MAX_SAVED_SECONDS = 0.5


class Rules(NamedTuple):
    """All that a constraint is made from. Unlike a constraint, it can be pickled."""

    grammar: str | None  # in llguidance's format
    min_tokens: int
    end_tokens: frozenset[int]
    vocabulary: int


class Constraint:
    """The state after some tokens. It never changes, so each node of a draft tree can have one."""

    __slots__ = ("_matcher", "_num_tokens", "_seconds_left", "error", "forced", "mask", "rules")

    def __init__(
        self,
        rules: Rules,
        matcher: "LLMatcher | None",
        num_tokens: int = 0,
        seconds_left: float = _MAX_SAVED_SECONDS,
    ) -> None:
        self.rules = rules
        self.error: str | None = None  # why the text cannot go on
        self.forced: int | None = None  # the next token, if only one is allowed
        self._matcher = matcher
        self._num_tokens = num_tokens

        start = time.thread_time()
        # A bit for each token, the lowest first, in whole 64-bit words.
        self.mask: NDArray[np.uint8] = self._grammar_mask()
        self._seconds_left = seconds_left - (time.thread_time() - start)
        if num_tokens < rules.min_tokens:
            self._bar_end_tokens()
        words = self.mask.view("<u8")
        used = words.nonzero()[0]
        if len(used) == 1 and (word := int(words[used[0]])).bit_count() == 1:
            self.forced = 64 * int(used[0]) + word.bit_length() - 1

        if matcher and matcher.is_error():
            cause = matcher.get_error().partition("\n")[0].removesuffix("<non-verbose/>").strip()
            self.error = f"the grammar is too complex to follow ({cause:.100}); simplify it"
        elif not len(used):
            self.error = "the grammar needs a token that the model lacks; change it"
        elif self._seconds_left < 0:
            milliseconds = round(1000 * SECONDS_PER_TOKEN)
            self.error = f"the grammar takes over {milliseconds} ms a token; simplify it"

    def after(self, token: int) -> "Constraint | None":
        """The state after an allowed token. None once nothing is barred any more."""
        num_tokens = self._num_tokens + 1
        if self._matcher is None:
            return Constraint(self.rules, None, num_tokens) if self._is_early(num_tokens) else None
        start = time.thread_time()
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)
        seconds_left = self._seconds_left + SECONDS_PER_TOKEN - (time.thread_time() - start)
        return Constraint(self.rules, matcher, num_tokens, min(seconds_left, _MAX_SAVED_SECONDS))

    def allows(self, token: int) -> bool:
        return token < self.rules.vocabulary and bool(self.mask[token >> 3] >> (token & 7) & 1)

    def barred(self) -> NDArray[np.bool_]:
        """[V]: true for each token that may not come next."""
        return np.unpackbits(~self.mask, count=self.rules.vocabulary, bitorder="little").view(bool)

    def apply(self, logits: Tensor) -> Tensor:
        """A copy of `logits` [V] in which barred tokens cannot be sampled."""
        return logits.masked_fill(torch.from_numpy(self.barred()).to(logits.device), -torch.inf)

    def _is_early(self, num_tokens: int) -> bool:
        return num_tokens < self.rules.min_tokens

    def _grammar_mask(self) -> NDArray[Any]:
        num_bytes, num_more_bits = divmod(self.rules.vocabulary, 8)
        mask = np.zeros(mask_bytes(self.rules.vocabulary), np.uint8)
        used = mask[: num_bytes + bool(num_more_bits)]
        if self._matcher is None:
            used[:] = 0xFF
        else:
            used[:] = np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(used))
        if num_more_bits:  # the tokenizer may have more tokens than the model
            used[-1] &= (1 << num_more_bits) - 1
        return mask

    def _bar_end_tokens(self) -> None:
        """A grammar that allows nothing else still ends."""
        mask = self.mask.copy()
        for token in self.rules.end_tokens:
            if token < self.rules.vocabulary:
                mask[token >> 3] &= 0xFF ^ (1 << (token & 7))
        if mask.any():
            self.mask = mask


def mask_bytes(vocabulary: int) -> int:
    return 8 * -(-vocabulary // 64)
