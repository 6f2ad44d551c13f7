"""Saved MTP modules: a drafter's files, or the native modules in a target's."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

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
from foredraft.methods.mtp.drafter import (
    EagleModeDrafter,
    Head,
    ModuleRunner,
    Runner,
    VanillaDrafter,
)
from foredraft.methods.mtp.loss import TrainableMtp
from foredraft.methods.mtp.model import refusing_unsupported, skeleton
from foredraft.methods.mtp.native import find_native, only_decodes
from foredraft.methods.mtp.whole import WholeModel, WholeModuleRunner
from foredraft.methods.training.objective import Unrolling
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource

_SINGLE_MODULE_DEPTH = 3  # the chain that an engine is told to draft with one module


class MtpOptions(Options):
    """How MTP modules draft."""

    mtp_mode: Literal["auto", "vanilla", "eagle"] = "auto"
    """vanilla runs module j at depth j; eagle reuses the first. auto is eagle for one module."""


@dataclass(frozen=True)
class MtpCheckpoint(DrafterCheckpoint):
    """MTP modules, read and checked. Its `config` is an `MtpConfig`."""

    mode: str = "auto"  # the value of --mtp-mode
    objective = Unrolling

    @classmethod
    def open(
        cls, files: DrafterFiles, source: TargetSource, options: MtpOptions
    ) -> "MtpCheckpoint":
        if files.speculator:  # these are a target's native modules, fine-tuned and saved apart
            return cls.from_native(files, source, options, formats.from_speculator(files))
        config, stored, vocabulary = formats.read(files, source)
        return cls(files, source, config, stored, vocabulary, mode=options.mtp_mode)

    @classmethod
    def from_native(
        cls,
        files: DrafterFiles,
        source: TargetSource,
        options: MtpOptions,
        stored: Mapping[str, Stored] | None = None,
    ) -> "MtpCheckpoint":
        """From tensors in a target's layout, which by default are the target's own."""
        native = find_native(source, stored)
        if native is None:
            raise ForedraftError(
                f"{source.spec.name} has no MTP weights of its own; "
                "train some with `foredraft train --method mtp`"
            )
        modules = 1 if options.mtp_mode == "eagle" else native.count
        config = native.config(source.spec.vocabulary, modules)
        vocabulary = torch.arange(source.spec.vocabulary)
        if native.is_whole_model:
            whole = WholeMtpCheckpoint(files, source, config, {}, vocabulary, mode=options.mtp_mode)
            return replace(whole, stored=native.tensors_of_whole_model(whole.skeleton(), modules))
        tensors = native.tensors(modules)
        return cls(files, source, config, tensors, vocabulary, mode=options.mtp_mode)

    @property
    def engine_method(self) -> str | None:
        return None if self.config.like_layer is None else "mtp"

    @property
    def rope(self) -> Rope | None:
        return self.config.rope if self.config.like_layer is None else None

    @property
    def trained_depth(self) -> int:
        return self.config.modules

    def skeleton(self) -> Any:
        return skeleton(self.config, self.source)

    def load(self, target: Target) -> Drafter:
        model = self.for_decoding(target)
        head = target.logits if model.lm_head is None else model.lm_head
        with refusing_unsupported(self.source):
            return self._drafter(partial(ModuleRunner, model, target=target), head, target)

    def _drafter(self, make_runner: Callable[[int], Runner], head: Head, target: Target) -> Drafter:
        modules = self.config.modules
        vocabulary = self.vocabulary.to(target.kernels.device, torch.int32)
        if self.mode == "eagle" or (self.mode == "auto" and modules == 1):
            return EagleModeDrafter(make_runner(0), vocabulary, head)
        return VanillaDrafter([make_runner(index) for index in range(modules)], vocabulary, head)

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
        has_one_module = self.config.modules == 1 and native.count == 1
        depth = _SINGLE_MODULE_DEPTH if has_one_module else self.config.modules
        tensors = native.to_target_layout(self.tensors(target))
        return Package(({}, tensors), depth, in_target=True)

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        is_in_target = self.files.name == self.source.spec.name
        if not is_in_target or engine == "speculators":
            return "it reads MTP modules only from a target's shards"
        return self.config

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        applicable = []
        if self.rope is not None:
            applicable.append(hypotheses.rope_hypothesis(self))
        if "d2t" in self.stored or len(self.vocabulary) < target.spec.vocabulary:
            applicable.append(hypotheses.vocabulary_hypothesis(self))
        return applicable


class WholeMtpCheckpoint(MtpCheckpoint):
    """Native modules that only transformers' own `MtpModel` can run. They only decode."""

    def skeleton(self) -> WholeModel:
        with refusing_unsupported(self.source):
            return WholeModel(self.source.config, self.config.modules)

    def load(self, target: Target) -> Drafter:
        model = self.for_decoding(target).whole

        def head(outputs: Tensor) -> Tensor:
            return target.logits(model.head_inputs(outputs))

        return self._drafter(partial(WholeModuleRunner, model, target=target), head, target)

    def trainable(self, target: EmbeddingAndHead, objective: Unrolling) -> NoReturn:
        raise only_decodes(self.source)

    def check_trainable(self) -> NoReturn:
        raise only_decodes(self.source)

    def write(self, target: EmbeddingAndHead) -> NoReturn:
        raise only_decodes(self.source)

    def package(self, engine: str, target: EmbeddingAndHead) -> NoReturn:
        raise only_decodes(self.source)

    def hypotheses(self, target: EmbeddingAndHead) -> NoReturn:
        raise only_decodes(self.source)


def open_native(source: TargetSource, options: Any, overrides: Collection[str]) -> MtpCheckpoint:
    """The target's own modules, for `--drafter native`. `options` are `MtpOptions`."""
    if overrides:
        raise ForedraftError("--set does not apply to a target's own modules; drop it")
    return MtpCheckpoint.from_native(DrafterFiles(source.spec.name, raw={}), source, options)
