"""Saved MTP modules: a drafter's, or a target's own."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.options import Options
from foredraft.methods.base import Drafter
from foredraft.methods.checkpoint import hypotheses
from foredraft.methods.checkpoint.drafter_checkpoint import (
    Contents,
    DrafterCheckpoint,
    Hypothesis,
    Package,
)
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.mtp import formats
from foredraft.methods.mtp.drafter import EagleModeDrafter, Stage, VanillaDrafter
from foredraft.methods.mtp.loss import TrainableMtp
from foredraft.methods.mtp.model import Mtp
from foredraft.methods.mtp.native import find_native, skeleton
from foredraft.methods.training.objective import Unrolling
from foredraft.nn.rope import Rope
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource


class MtpOptions(Options):
    mtp_mode: Literal["auto", "vanilla", "eagle"] = "auto"
    """vanilla runs module j at depth j; eagle reuses the first. auto is eagle for one module."""


@dataclass(frozen=True)
class MtpCheckpoint(DrafterCheckpoint):
    mode: str = "auto"
    objective = Unrolling

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, options: Any) -> Self:
        if files.speculator:
            return cls.of_target(files, source, options, formats.from_speculator(files))
        return cls(files, source, *formats.read(files, source), mode=options.mtp_mode)

    @classmethod
    def of_target(
        cls, files: DrafterFiles, source: TargetSource, options: Any, stored: Any = None
    ) -> Self:
        native, size = find_native(source, stored), source.spec.vocabulary
        if native is None:
            raise ForedraftError(
                f"{source.spec.name} has no MTP weights of its own; "
                "train some with `foredraft train --method mtp`"
            )
        config = native.config(size, 1 if options.mtp_mode == "eagle" else None)
        tensors = native.tensors(config.modules)
        return cls(files, source, config, tensors, torch.arange(size), mode=options.mtp_mode)

    @property
    def engine_method(self) -> str | None:
        return None if self.config.like_layer is None else "mtp"

    @property
    def rope(self) -> Rope | None:
        return self.config.rope if self.config.like_layer is None else None

    @property
    def trained_depth(self) -> int:
        return self.config.modules

    def skeleton(self) -> Mtp:
        return skeleton(self.config, self.source)

    def load(self, target: Target) -> Drafter:
        model, count = self.for_decoding(target), self.config.modules
        ids = self.vocabulary.to(target.kernels.device, torch.int32)
        project = target.logits if model.lm_head is None else model.lm_head
        if self.mode == "eagle" or (self.mode == "auto" and count == 1):
            return EagleModeDrafter(Stage(model, 0, target), ids, project)
        return VanillaDrafter([Stage(model, index, target) for index in range(count)], ids, project)

    def trainable(self, target: EmbeddingAndHead, objective: Unrolling) -> TrainableMtp:
        return TrainableMtp(self.as_module(target), self.vocabulary, target, objective).resumed()

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.config, self.tensors(target), self.vocabulary, target)

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        native = None if self.config.like_layer is None else find_native(self.source)
        if native is None:
            raise self.unserved(engine, "engines run only the MTP modules that a family comes with")
        if engine == "speculators":
            raise self.unserved(engine, "MTP goes back into its target", "export it for vllm")
        if len(self.vocabulary) < target.spec.vocabulary:
            reason = "engines use the target's whole head"
            raise self.unserved(engine, reason, "train it without a draft vocabulary")
        depth = self.config.modules if self.config.modules > 1 or native.count > 1 else 3
        return Package(({}, native.restored(self.tensors(target))), depth, in_target=True)

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        inside = self.files.name == self.source.spec.name and engine != "speculators"
        return self.config if inside else "it reads MTP modules only from a target's shards"

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        own = [hypotheses.rope_hypothesis(self)] if self.rope else []
        mapped = "d2t" in self.stored or len(self.vocabulary) < target.spec.vocabulary
        return [*own, hypotheses.vocabulary_hypothesis(self)] if mapped else own


def open_native(source: TargetSource, options: Any, overrides: Collection[str]) -> MtpCheckpoint:
    if overrides:
        raise ForedraftError("--set does not apply to a target's own modules; drop it")
    return MtpCheckpoint.of_target(DrafterFiles(source.spec.name, raw={}), source, options)
