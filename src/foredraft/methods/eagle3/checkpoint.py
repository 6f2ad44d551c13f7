"""A saved EAGLE-3 drafter."""

from typing import Any, Self

import torch

from foredraft.methods.checkpoint import fields, hypotheses
from foredraft.methods.checkpoint.drafter_checkpoint import (
    Contents,
    DrafterCheckpoint,
    Hypothesis,
    Package,
)
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.eagle3 import engines, formats
from foredraft.methods.eagle3.config import engine_aux_layers
from foredraft.methods.eagle3.drafter import Eagle3Drafter
from foredraft.methods.eagle3.formats import AUX_LAYERS_KEY, FLAGS
from foredraft.methods.eagle3.loss import Eagle3Objective, TrainableEagle3
from foredraft.methods.eagle3.model import Eagle3
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource

_DEPTH = 3


class Eagle3Checkpoint(DrafterCheckpoint):
    objective, engine_method = Eagle3Objective, "eagle3"

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _: object) -> Self:
        return cls(files, source, *formats.read(files, source.spec))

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
        whole = self.with_embedding(target) if engine == "speculators" else self
        config, tensors = whole.write(target)
        left = config["eagle_config"][AUX_LAYERS_KEY]
        if (
            engine == "sglang"
            and engines.sglang_aux_layers(left, target.spec) != config[AUX_LAYERS_KEY]
        ):
            config["eagle_config"][AUX_LAYERS_KEY] = config[AUX_LAYERS_KEY]
        if engine != "sglang" and not self.config.eh_proj_before_attn:
            later = [f"layers.{n}.hidden_norm.weight" for n in range(1, self.config.layers)]
            unread = [name.replace("hidden_norm", "input_layernorm") for name in later]
            for name in unread if engine == "trtllm" else later:
                del tensors[name]
        if engine == "speculators":
            ours = self.config
            if ours.latent or ours.eh_proj_before_attn or ours.shape.width != ours.target_width:
                raise self.unserved(engine, "it has no latent, eh_proj or narrow drafters")
            own = {key: config[key] for key in (*FLAGS, AUX_LAYERS_KEY)}
            own["architectures"] = ["Eagle3DraftModel"]
            config = fields.as_speculator(config, "eagle3", _DEPTH, self.source, **own)
            tensors = {key.replace("midlayer.", "layers.0."): t for key, t in tensors.items()}
        return Package((config, tensors), _DEPTH, {"eagle3_layers_to_capture": left})

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        same = self.embedding_scale(target) == 1
        return engines.as_read_by(engine, self.files, self.config, target.spec, same)

    def standalone(self, target: EmbeddingAndHead) -> Eagle3:
        return self.with_embedding(target).as_module(target)

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        left = (self.files.config.get("eagle_config") or {}).get(AUX_LAYERS_KEY) or []
        listed = [layer + 1 for layer in left], left, engine_aux_layers(target.spec.layers)
        if self.embedding_scale(target) not in (1, None):  # a norm follows, which hides it
            self.files.complaints["embedding"] = "its embedding is the target's, scaled"
        flags = [hypotheses.flag(self, name) for name in FLAGS]
        return [*flags, *hypotheses.shared_hypotheses(self, target, listed)]
