"""Decoding with Medusa. All guesses of one depth have the same children."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from foredraft.core.guess import Guess
from foredraft.core.span import Span
from foredraft.methods.files import DrafterFiles
from foredraft.methods.interface import Drafter, Growth, Heard
from foredraft.methods.medusa import formats
from foredraft.methods.medusa.loss import MedusaStudent
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.network import Contents, Network
from foredraft.methods.objective import Objective
from foredraft.targets.interface import Ends, Target
from foredraft.targets.source import TargetSource


class MedusaDrafter(Drafter):
    parallel = fixed = True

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

    def begin(self, heard: Heard) -> Growth:
        logits = self._model.logits(self._model(heard.last(heard.features.final)))

        def extend(_: object, depth: int, ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
            return logits[depth].repeat_interleave(len(ids) // logits.shape[1], dim=0), given

        return Growth(logits[0], logits[0, :, :1], extend)


class SavedMedusa(Network):
    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _: object) -> Self:
        return cls(files, source, *formats.read(files, source.spec))

    def skeleton(self) -> Medusa:
        with torch.device("meta"):
            return Medusa(self.config)

    def load(self, target: Target) -> MedusaDrafter:
        return MedusaDrafter(self.for_decoding(target), self.vocabulary, target)

    def student(self, target: Ends, objective: Objective) -> MedusaStudent:
        return MedusaStudent(self.as_module(target), self.vocabulary, target, objective).resumed()

    def write(self, target: Ends) -> Contents:
        return formats.write(self.config, self.tensors(target), self.vocabulary, target)
