"""Repetition, presence and frequency penalties, and logit bias."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Penalties:
    """Changes to a request's logits that depend on its text so far. False if there are none.

    They need no special care under drafting: a tree's nodes are sampled one by one as the accepted
    path is walked, so the request's text is always the right one for the node.
    """

    repetition: float = 1.0  # counts the prompt too, as in transformers
    presence: float = 0.0  # counts only the answer, as in OpenAI's API
    frequency: float = 0.0  # likewise
    bias: Mapping[int, float] = field(default_factory=dict)  # added to the logits of these ids

    def __bool__(self) -> bool:
        return self != Penalties()

    def apply(self, logits: Tensor, tokens: list[int], prompt_length: int) -> Tensor:
        """A penalized fp32 copy of `logits` [vocabulary], for the token that follows `tokens`."""
        logits = logits.to(torch.float32, copy=True)
        # The id of an image's placeholder token may lie past the vocabulary.
        text = torch.tensor(tokens, device=logits.device).clamp(max=len(logits) - 1)
        if self.repetition != 1:
            seen = logits[text]
            logits[text] = torch.where(seen > 0, seen / self.repetition, seen * self.repetition)
        ids, counts = text[prompt_length:].unique(return_counts=True)
        logits[ids] -= self.presence + self.frequency * counts
        if self.bias:
            logits[list(self.bias)] += logits.new_tensor(list(self.bias.values()))
        return logits
