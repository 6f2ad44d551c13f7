"""A saved Mistral EAGLE drafter."""

from typing import Self

import torch

from foredraft.methods.checkpoint.drafter_checkpoint import Contents, DrafterCheckpoint, Package
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.mistral_eagle import formats
from foredraft.methods.mistral_eagle.drafter import MistralEagleDrafter
from foredraft.methods.mistral_eagle.loss import TrainableMistralEagle
from foredraft.methods.mistral_eagle.model import MistralEagle
from foredraft.methods.training.objective import Unrolling
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource


class MistralEagleCheckpoint(DrafterCheckpoint):
    """Its files, read and checked. Its `config` is a `MistralEagleConfig`."""

    objective = Unrolling
    head_tensors = ()

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _options: object) -> Self:
        config, stored = formats.read(files, source)
        return cls(files, source, config, stored, torch.arange(source.spec.vocabulary))

    def skeleton(self) -> MistralEagle:
        with torch.device("meta"):
            return MistralEagle(self.config)

    def load(self, target: Target) -> MistralEagleDrafter:
        return MistralEagleDrafter(self.for_decoding(target), target)

    def trainable(self, target: EmbeddingAndHead, objective: Unrolling) -> TrainableMistralEagle:
        model = self.as_module(target)
        return TrainableMistralEagle(model, self.vocabulary, target, objective).resumed()

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.config, self.tensors(target), target.spec)

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        reason = "foredraft does not write Mistral's own files"
        raise self.unserved(engine, reason, "serve the published ones, or use it in foredraft")

    def differences(self, engine: str, target: EmbeddingAndHead) -> list[str]:
        if engine in ("speculators", "llamacpp"):
            return super().differences(engine, target)
        is_ours = "foredraft" in self.files.raw
        return ["it reads this drafter only from Mistral's own files"] if is_ours else []
