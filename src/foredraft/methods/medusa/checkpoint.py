"""A saved Medusa drafter."""

from typing import Self

import torch

from foredraft.methods.checkpoint.drafter_checkpoint import Contents, DrafterCheckpoint
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.medusa import formats
from foredraft.methods.medusa.drafter import MedusaDrafter
from foredraft.methods.medusa.loss import TrainableMedusa
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.training.objective import Objective
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource


class MedusaCheckpoint(DrafterCheckpoint):
    """A Medusa drafter's files, read and checked. Its `config` is a `MedusaConfig`."""

    head_tensors = ()  # its token_map may be in any order, so export has no rows to sort

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _options: object) -> Self:
        config, stored, vocabulary, borrowed = formats.read(files, source.spec)
        return cls(files, source, config, stored, vocabulary, borrowed)

    @property
    def trained_depth(self) -> int:
        return self.config.heads

    def skeleton(self) -> Medusa:
        with torch.device("meta"):
            return Medusa(self.config)

    def load(self, target: Target) -> MedusaDrafter:
        return MedusaDrafter(self.for_decoding(target), self.vocabulary, target)

    def trainable(self, target: EmbeddingAndHead, objective: Objective) -> TrainableMedusa:
        return TrainableMedusa(self.as_module(target), self.vocabulary, target, objective).resumed()

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.config, self.tensors(target), self.vocabulary, target)
