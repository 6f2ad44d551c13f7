"""Decoding with Medusa. All guesses of one depth have the same children."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.methods.base import Drafter, PendingStates, RootExpansion
from foredraft.methods.medusa.model import Medusa
from foredraft.targets.interface import Target


class MedusaDrafter(Drafter):
    parallel = fixed = True

    def __init__(self, model: Medusa, vocabulary: Tensor, target: Target) -> None:
        self.aux_layers, self.max_depth = (), model.config.heads
        self.vocabulary = vocabulary.to(target.kernels.device, torch.int32)
        self._model = model
        self._finals: dict[int, Tensor] = {}

    def reset(self, slot: int) -> None:
        self._finals.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        self._finals |= {slot: span.features.final[-1].clone() for slot, span in spans.items()}

    def expand(self, guesses: Sequence[DraftNode]) -> Tensor:
        if guesses[0].depth == 0:
            states = self._model(torch.stack([self._finals[guess.slot] for guess in guesses]))
            for guess, logits in zip(guesses, self._model.logits(states).unbind(1), strict=True):
                guess.given = logits  # [heads, Vd]
        for guess in guesses:
            guess.state = guess.given
        return torch.stack([guess.state[guess.depth] for guess in guesses])

    def begin(self, heard: PendingStates) -> RootExpansion:
        logits = self._model.logits(self._model(heard.last(heard.features.final)))

        def extend(_: object, depth: int, ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
            return logits[depth].repeat_interleave(len(ids) // logits.shape[1], dim=0), given

        return RootExpansion(logits[0], logits[0, :, :1], extend)
