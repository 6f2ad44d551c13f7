"""A saved assistant of Gemma 4."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from foredraft.methods.checkpoint.drafter_checkpoint import Contents, DrafterCheckpoint, Package
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.gemma_assistant import formats
from foredraft.methods.gemma_assistant.drafter import AssistantDrafter
from foredraft.methods.gemma_assistant.loss import TrainableAssistant
from foredraft.methods.gemma_assistant.model import Assistant, ClusteredHead
from foredraft.methods.gemma_assistant.target_keys import TargetKeys
from foredraft.methods.training.objective import Unrolling
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource

_EXPORT_DEPTH = 3  # the chain length that an export tells engines to draft


@dataclass(frozen=True)
class AssistantCheckpoint(DrafterCheckpoint):
    """Its files, read and checked. Its `config` is an `AssistantConfig`."""

    clusters: Tensor | None = None  # [clusters, tokens in each]: their ids, if its head has them
    objective = Unrolling
    head_tensors = ()  # its head is in the order of the token ids

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _options: object) -> Self:
        config, stored, clusters = formats.read(files, source)
        vocabulary = torch.arange(config.vocabulary)
        return cls(files, source, config, stored, vocabulary, clusters=clusters)

    @property
    def engine_method(self) -> str:
        return "mtp"

    @property
    def reads_final_state(self) -> bool:
        return True

    def skeleton(self) -> Assistant:
        with torch.device("meta"):
            return Assistant(self.config)

    def load(self, target: Target) -> AssistantDrafter:
        return AssistantDrafter(self._with_clusters(self.for_decoding(target), target), target)

    def trainable(self, target: EmbeddingAndHead, objective: Unrolling) -> TrainableAssistant:
        model = self._with_clusters(self.as_module(target), target)
        keys = self._target_keys(target.kernels.device)
        return TrainableAssistant(model, keys, self.files.raw, target, objective)

    def check_trainable(self) -> None:
        self._target_keys(torch.device("cpu"))

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.files.raw, self.tensors(target), self.clusters)

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        if engine == "llamacpp":
            reason = "its converter needs the assistant's tokenizer files"
            fix = "export it for vllm, copy the target's tokenizer files there, and convert that"
            raise self.unserved(engine, reason, fix)
        if engine == "speculators":
            raise self.unserved(engine, "it has no such model", "export it for vllm")
        return Package(self.write(target), _EXPORT_DEPTH)

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        return "it has no such model" if engine == "speculators" else self.config

    def _target_keys(self, device: torch.device) -> list[TargetKeys]:
        return [TargetKeys(self.source, reading, device) for reading in self.config.readings]

    def _with_clusters(self, model: Assistant, target: EmbeddingAndHead) -> Assistant:
        if isinstance(model.lm_head, ClusteredHead):
            assert self.clusters is not None
            model.lm_head.clusters = self.clusters.to(target.kernels.device)
        return model
