"""Decoding with Medusa. All guesses of one depth have the same children."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from foredraft.core.guess import Guess
from foredraft.core.span import Span
from foredraft.methods.interface import Drafter
from foredraft.methods.medusa import formats
from foredraft.methods.medusa.loss import MedusaStudent
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.objective import Objective
from foredraft.nn import weights
from foredraft.targets.interface import Ends, Target
from foredraft.targets.source import TargetSource


class MedusaDrafter(Drafter):
    parallel = True

    def __init__(self, model: Medusa, vocabulary: Tensor, target: Target) -> None:
        self.taps, self.max_depth = (), model.config.heads
        self.vocabulary = vocabulary.to(target.kernels.device, torch.int32)
        self._model = model
        self._finals: dict[int, Tensor] = {}

    def reset(self, slot: int) -> None:
        self._finals.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        self._finals |= {slot: span.features.final[-1].clone() for slot, span in spans.items()}

    def expand(self, guesses: Sequence[Guess]) -> Tensor:
        if guesses[0].depth == 0:
            states = self._model(torch.stack([self._finals[guess.slot] for guess in guesses]))
            for guess, logits in zip(guesses, self._model.logits(states).unbind(1), strict=True):
                guess.given = logits  # [heads, Vd]
        for guess in guesses:
            guess.state = guess.given
        return torch.stack([guess.state[guess.depth] for guess in guesses])


class SavedMedusa:
    objective, taps = Objective, ()

    def __init__(self, name: str, raw: Mapping[str, Any], source: TargetSource, _: object) -> None:
        self._config, self._stored, self._vocabulary = formats.read(name, raw, source.spec)

    def student(self, target: Ends, objective: Objective) -> MedusaStudent:
        student = MedusaStudent(self._config, self._vocabulary, target, objective)
        return student.start_from(self._stored)

    def load(self, target: Target) -> MedusaDrafter:
        with torch.device("meta"):
            model = Medusa(self._config)
        weights.load(model, self._stored, target.kernels)
        return MedusaDrafter(model, self._vocabulary, target)
