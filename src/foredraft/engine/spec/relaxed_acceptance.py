"""Relaxed acceptance while a model thinks. It is lossy: the text is no longer the target's own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.template import Chat
from foredraft.engine.config import DecodingConfig

_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass
class RelaxedAcceptance:
    """One request's relaxed acceptance rule, and whether its text is inside a thinking block."""

    top_k: int  # a draft token must be among this many of the target's likeliest
    delta: float  # and its probability at most this far below the best
    begin: int  # the token that opens a thinking block
    end: int  # the token that closes it
    thinking: bool = False

    def track_thinking(self, tokens: Sequence[int]) -> None:
        """Follow the text. The last marker decides, so a prompt's closed block is ignored."""
        for token in tokens:
            if token in (self.begin, self.end):
                self.thinking = token == self.begin

    def choose(
        self, sampled: int, logits: Tensor, draft_tokens: Sequence[int], end_tokens: Collection[int]
    ) -> int:
        """The likeliest draft token if it is close enough, or else the target's `sampled` token.

        `logits` [V] are the target's. Only the target ends the thinking or the text, and no draft
        token keeps it from doing so.
        """
        target_only = {self.end, *end_tokens}
        if not self.thinking or sampled in draft_tokens or sampled in target_only:
            return sampled
        eligible = [token for token in draft_tokens if token not in target_only]
        if not eligible:
            return sampled
        probs = logits.float().softmax(-1)
        best = eligible[int(probs[eligible].argmax())]
        rank = (probs > probs[best]).sum()
        if rank < self.top_k and probs[best] >= probs.max() - self.delta:
            return best
        return sampled


def think_tokens(options: DecodingConfig, chat: Chat, vocabulary: int) -> tuple[int, int]:
    """The ids that open and close a thinking block: those given, or else the tokenizer's."""
    if options.think_tokens:
        if max(options.think_tokens) >= vocabulary:
            raise ForedraftError(f"--think-tokens are no tokens; give ids below {vocabulary}")
        return options.think_tokens[0], options.think_tokens[1]
    for markers in _MARKERS:
        begin, end = map(chat.token_id, markers)
        if begin is not None and end is not None:
            return begin, end
    raise ForedraftError("the tokenizer has no <think> and </think>; give --think-tokens BEGIN END")
