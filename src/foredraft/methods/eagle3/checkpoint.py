"""A saved EAGLE-3 drafter."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from foredraft.methods.checkpoint import fields, hypotheses
from foredraft.methods.checkpoint.drafter_checkpoint import (
    Contents,
    DrafterCheckpoint,
    Hypothesis,
    Package,
)
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.eagle3 import engines, formats, llama_cpp
from foredraft.methods.eagle3.config import engine_aux_layers
from foredraft.methods.eagle3.drafter import Eagle3Drafter
from foredraft.methods.eagle3.formats import AUX_LAYERS_KEY, FLAGS
from foredraft.methods.eagle3.loss import Eagle3Objective, TrainableEagle3
from foredraft.methods.eagle3.model import Eagle3
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource

_EXPORT_DEPTH = 3  # the chain length that an export tells engines to draft


class Eagle3Checkpoint(DrafterCheckpoint):
    """An EAGLE-3 drafter's files, from foredraft or another trainer."""

    objective = Eagle3Objective
    engine_method = "eagle3"

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, options: object) -> Self:
        config, stored, vocabulary, borrowed = formats.read(files, source.spec)
        return cls(files, source, config, stored, vocabulary, borrowed)

    def skeleton(self) -> Eagle3:
        with torch.device("meta"):
            return Eagle3(self.config)

    def load(self, target: Target) -> Eagle3Drafter:
        return Eagle3Drafter(self.for_decoding(target), self.vocabulary, target)

    def trainable(self, target: EmbeddingAndHead, objective: Eagle3Objective) -> TrainableEagle3:
        return TrainableEagle3(self.as_module(target), self.vocabulary, target, objective).resumed()

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.config, self.tensors(target), self.vocabulary, target)

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        # speculators leaves a missing embedding unset, where the others take the target's.
        checkpoint = self.with_embedding(target) if engine == "speculators" else self
        config, tensors = checkpoint.write(target)
        aux_layers = config[AUX_LAYERS_KEY]
        output_layers = config["eagle_config"][AUX_LAYERS_KEY]  # each is one lower
        if engine != "sglang":
            self._drop_unread_norms(engine, tensors)
        elif engines.sglang_aux_layers(output_layers, target.spec) != aux_layers:
            config["eagle_config"][AUX_LAYERS_KEY] = aux_layers  # it adds no 1 for this target
        contents = (config, tensors)
        if engine == "speculators":
            contents = self._in_speculators_layout(config, tensors)
        return Package(contents, _EXPORT_DEPTH, trtllm={"eagle3_layers_to_capture": output_layers})

    def as_gguf(self, target: EmbeddingAndHead) -> GgufContents:
        return llama_cpp.as_gguf(self.config, self.tensors(target), self.vocabulary, target.spec)

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        same_embedding = self.embedding_scale(target) == 1
        unscaled = replace(self.config, query_scaling=None)  # no engine's EAGLE-3 scales queries
        return engines.as_read_by(engine, self.files, unscaled, target.spec, same_embedding)

    def standalone(self, target: EmbeddingAndHead) -> Eagle3:
        return self.with_embedding(target).as_module(target)

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        eagle_config = self.files.config.get("eagle_config") or {}
        listed = eagle_config.get(AUX_LAYERS_KEY) or []
        other_aux_layers = (
            [layer + 1 for layer in listed],
            listed,
            engine_aux_layers(target.spec.layers),
        )
        # A norm follows the embedding, so acceptance would not show a scaled one.
        if self.embedding_scale(target) not in (1, None):
            self.files.complaints["embedding"] = "its embedding is the target's, scaled"
        flags = [hypotheses.flag(self, name) for name in FLAGS]
        return flags + hypotheses.shared_hypotheses(self, target, other_aux_layers)

    def _drop_unread_norms(self, engine: str, tensors: dict[str, Tensor]) -> None:
        """Our files have each later layer's first norm under two names. Keep the engine's."""
        if self.config.eh_proj_before_attn:
            return
        unread = "input_layernorm" if engine == "trtllm" else "hidden_norm"
        for layer in range(1, self.config.layers):
            del tensors[f"layers.{layer}.{unread}.weight"]

    def _in_speculators_layout(
        self, config: dict[str, Any], tensors: dict[str, Tensor]
    ) -> Contents:
        is_narrow = self.config.shape.width != self.config.target_width
        if self.config.latent or self.config.eh_proj_before_attn or is_narrow:
            raise self.unserved("speculators", "it has no latent, eh_proj or narrow drafters")
        settings = {key: config[key] for key in (*FLAGS, AUX_LAYERS_KEY)}
        settings["architectures"] = ["Eagle3DraftModel"]
        config = fields.as_speculator(config, "eagle3", _EXPORT_DEPTH, self.source, **settings)
        # vLLM sizes fc by this key in that layout, and otherwise for three aux layers.
        config["transformer_layer_config"]["num_aux_hidden_states"] = len(self.config.taps)
        tensors = {
            name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()
        }
        return config, tensors
