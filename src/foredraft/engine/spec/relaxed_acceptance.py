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
    top_k: int
    delta: float
    begin: int
    end: int
    thinking: bool = False

    def track_thinking(self, tokens: Sequence[int]) -> None:
        """The last marker decides, so a closed block in the prompt does not count."""
        for token in tokens:
            if token in (self.begin, self.end):
                self.thinking = token == self.begin

    def choose(
        self, own: int, logits: Tensor, guesses: Sequence[int], ends: Collection[int]
    ) -> int:
        """The likeliest guess that is close enough, or else the target's `own` token.

        Only the target ends the phase or the text, and no guess keeps it from that.
        """
        strict = {self.end, *ends}
        loose = [guess for guess in guesses if guess not in strict]
        if not self.thinking or not loose or own in guesses or own in strict:
            return own
        probs = logits.float().softmax(-1)
        best = loose[int(probs[loose].argmax())]
        near = (probs > probs[best]).sum() < self.top_k and probs[best] >= probs.max() - self.delta
        return best if near else own


def think_tokens(options: DecodingConfig, chat: Chat, vocabulary: int) -> tuple[int, int]:
    if options.think_tokens:
        if max(options.think_tokens) >= vocabulary:
            raise ForedraftError(f"--think-tokens are no tokens; give ids below {vocabulary}")
        return options.think_tokens[0], options.think_tokens[1]
    for markers in _MARKERS:
        begin, end = map(chat.token_id, markers)
        if begin is not None and end is not None:
            return begin, end
    raise ForedraftError("the tokenizer has no <think> and </think>; give --think-tokens BEGIN END")
