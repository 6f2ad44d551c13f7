"""A saved DFlash 2 drafter."""

from typing import Any, Self

import torch

from foredraft.methods.checkpoint import hypotheses
from foredraft.methods.checkpoint.drafter_checkpoint import Contents, Hypothesis
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.dflash.checkpoint import DFlashCheckpoint
from foredraft.methods.dflash.loss import BlockObjective
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.dflash.v2 import engines, formats, llama_cpp
from foredraft.methods.dflash.v2.loss import SelectorObjective, TrainableDFlash2
from foredraft.methods.dflash.v2.model import DFlash2
from foredraft.targets.interface import EmbeddingAndHead, LogitScaling
from foredraft.targets.source import TargetSource


class DFlash2Checkpoint(DFlashCheckpoint):
    """A DFlash 2 drafter's files, read and checked. Its `config` is a `DFlash2Config`."""

    objective = SelectorObjective
    head_tensors = ("lm_head.weight", "candidate_selector.successor_codebook")

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _options: object) -> Self:
        config, stored, vocabulary = formats.read(files, source.spec)
        return cls(files, source, config, stored, vocabulary)

    def skeleton(self) -> DFlash2:
        with torch.device("meta"):
            return DFlash2(self.config)

    def trainable(self, target: EmbeddingAndHead, objective: BlockObjective) -> TrainableDFlash2:
        model = self.as_module(target)
        return TrainableDFlash2(model, self.vocabulary, target, objective).resumed()

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.config, self.tensors(target), self.vocabulary, target)

    def as_gguf(self, target: EmbeddingAndHead) -> GgufContents:
        return llama_cpp.as_gguf(self.config, self.tensors(target), self.vocabulary, self.source)

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        theirs = engines.refusal(engine, self.files, self.config)
        theirs = theirs or super().as_read_by(engine, target)
        if isinstance(theirs, str):
            return theirs
        return engines.with_scales(engine, self.files, theirs)

    def standalone(self, target: EmbeddingAndHead) -> DFlash:
        checkpoint = self
        if "lm_head.weight" not in self.stored:  # its copy of the head has the target's scale in it
            multiplier = self.config.output_multiplier / target.logit_scaling.scale
            checkpoint = self.changed(output_multiplier=multiplier)
        return DFlashCheckpoint.standalone(checkpoint, target)

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        return [*super().hypotheses(target), self._logit_scale_hypothesis(target)]

    def _speculators_settings(self) -> tuple[str, dict[str, Any]]:
        if self.config.output_multiplier != 1 or self.config.final_logit_softcapping:
            raise self.unserved("speculators", "it neither scales nor caps the logits")
        sizes = {key: getattr(self.config, key) for key in formats.SIZE_KEYS}
        return "dflash2", {"architectures": [formats.DFLASH2], **sizes}

    def _logit_scale_hypothesis(self, target: EmbeddingAndHead) -> Hypothesis:
        """Trainers differ on whether the selector adds to the target's scaled and capped logits."""
        options = {
            "its logits are neither scaled nor capped": LogitScaling(),
            "its logits are scaled and capped as the target's": target.logit_scaling,
        }
        readings = {}
        seen = {(self.config.output_multiplier, self.config.final_logit_softcapping)}
        for description, (scale, cap) in options.items():
            if (scale, cap) not in seen:
                seen.add((scale, cap))
                readings[description] = hypotheses.setting(
                    output_multiplier=scale, final_logit_softcapping=cap
                )
        return Hypothesis("output_multiplier", readings)
