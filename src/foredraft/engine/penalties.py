"""Changes to a request's logits that depend on its text so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Penalties:
    """A tree's nodes are sampled as they are walked, so the text is always that of the path."""

    repetition: float = 1.0  # over the prompt too, as in transformers
    presence: float = 0.0  # this and the next are over the answer alone, as in OpenAI's API
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self != Penalties()

    def apply(self, logits: Tensor, tokens: list[int], prompt_length: int) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        # An image's placeholder may lie past the logits.
        text = torch.tensor(tokens, device=logits.device).clamp(max=len(logits) - 1)
        if self.repetition != 1:
            seen = logits[text]
            logits[text] = torch.where(seen > 0, seen / self.repetition, seen * self.repetition)
        ids, counts = text[prompt_length:].unique(return_counts=True)
        logits[ids] -= self.presence + self.frequency * counts
        if self.bias:
            logits[list(self.bias)] += logits.new_tensor(list(self.bias.values()))
        return logits
