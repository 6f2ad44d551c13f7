"""A saved DFlash or DSpark drafter."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import torch

from foredraft.methods.checkpoint import fields, hypotheses
from foredraft.methods.checkpoint.drafter_checkpoint import (
    Contents,
    DrafterCheckpoint,
    Hypothesis,
    Package,
)
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.dflash import engines, formats, llama_cpp
from foredraft.methods.dflash.config import spread_aux_layers
from foredraft.methods.dflash.drafter import DFlashDrafter
from foredraft.methods.dflash.loss import BlockObjective, TrainableDFlash
from foredraft.methods.dflash.model import DFlash
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource

# The keys of our config.json that speculators' layout has too, at its top level.
_SPECULATORS_KEYS = (
    "block_size",
    "mask_token_id",
    "sample_from_anchor",
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
)


class DFlashCheckpoint(DrafterCheckpoint):
    """A DFlash or DSpark drafter's files, read and checked. Its `config` is a `DFlashConfig`."""

    objective = BlockObjective
    head_tensors: ClassVar[tuple[str, ...]] = ("lm_head.weight", "markov_head.markov_w2.weight")

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _options: object) -> Self:
        config, stored, vocabulary = formats.read(files, source.spec)
        return cls(files, source, config, stored, vocabulary)

    @property
    def reads_final_state(self) -> bool:
        return self.config.confidence

    @property
    def engine_method(self) -> str:
        return "dspark" if self.config.is_dspark else "dflash"

    @property
    def trained_depth(self) -> int:
        return self.config.depth

    def skeleton(self) -> DFlash:
        with torch.device("meta"):
            return DFlash(self.config)

    def load(self, target: Target) -> DFlashDrafter:
        return DFlashDrafter(self.for_decoding(target), self.vocabulary, target)

    def trainable(self, target: EmbeddingAndHead, objective: BlockObjective) -> TrainableDFlash:
        return TrainableDFlash(self.as_module(target), self.vocabulary, target, objective).resumed()

    def write(self, target: EmbeddingAndHead) -> Contents:
        return formats.write(self.config, self.tensors(target), self.vocabulary, target)

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        if engine == "llamacpp" and llama_cpp.ignores_rope_scaling(self.config, self.source):
            raise self.unserved(engine, llama_cpp.NEEDS_PLAIN_ROPE, "choose another engine")
        config_json, tensors = self.write(target)
        if engine == "speculators":
            config_json = self._in_speculators_layout(config_json)
        return Package((config_json, tensors), self.config.depth)

    def as_gguf(self, target: EmbeddingAndHead) -> GgufContents:
        return llama_cpp.as_gguf(self.config, self.tensors(target), self.vocabulary, self.source)

    def _in_speculators_layout(self, config_json: dict[str, Any]) -> dict[str, Any]:
        if self.config.embedding_scale != 1:
            raise self.unserved("speculators", "it has no input_embedding_scale")
        kind, own_settings = self._speculators_settings()
        settings = {key: config_json[key] for key in _SPECULATORS_KEYS if key in config_json}
        settings |= own_settings
        settings["aux_hidden_state_layer_ids"] = list(self.aux_layers)
        settings["sliding_window_non_causal"] = not self.config.causal
        return fields.as_speculator(config_json, kind, self.config.depth, self.source, **settings)

    def _speculators_settings(self) -> tuple[str, dict[str, Any]]:
        """speculators' name for this variant, and the settings that only this variant has."""
        architecture = formats.SPECULATORS_DSPARK if self.config.is_dspark else formats.DFLASH
        return self.engine_method, {"architectures": [architecture]}

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        return engines.as_read_by(
            engine,
            self.files,
            self.config,
            family=target.spec.family,
            same_embedding=self.embedding_scale(target) == 1,
        )

    def standalone(self, target: EmbeddingAndHead) -> DFlash:
        borrows_head = "lm_head.weight" not in self.stored
        if borrows_head and not target.head(self.vocabulary[:1]).plain:
            reason = "it borrows a head with a bias or a cap, which a matrix cannot hold"
            raise self.unserved("PyTorch", reason, "train it with a draft vocabulary")
        borrowed = ("lm_head.weight",) if borrows_head else ()
        complete = replace(self.with_embedding(target), borrowed=borrowed)
        return complete.changed(own_head=True).as_module(target)

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        top_level_outputs = self.files.config.get("target_layer_ids") or ()
        other_aux_layers = (
            [layer + 1 for layer in top_level_outputs],
            self.files.config.get("eagle_aux_hidden_state_layer_ids") or (),
            spread_aux_layers(len(self.aux_layers), target.spec.layers),
        )
        return [
            hypotheses.flag(self, "sample_from_anchor"),
            *hypotheses.shared_hypotheses(self, target, other_aux_layers),
            self._embedding_scale_hypothesis(target),
            self._block_mask_hypothesis(),
        ]

    def _embedding_scale_hypothesis(self, target: EmbeddingAndHead) -> Hypothesis:
        sqrt_width = self.config.shape.width**0.5
        readings = {
            f"the embedding is scaled by {scale:.4g}": hypotheses.setting(embedding_scale=scale)
            for scale in (1.0, target.spec.embedding_scale, sqrt_width, 1 / sqrt_width)
            if scale != self.config.embedding_scale
        }
        return Hypothesis("embedding_scale", readings)

    def _block_mask_hypothesis(self) -> Hypothesis:
        all_layers = tuple(range(len(self.config.windows)))
        readings = {}
        if self.config.causal:
            readings["a block sees itself both ways"] = hypotheses.setting(causal=())
        if self.config.causal != all_layers:
            readings["a block is causal"] = hypotheses.setting(causal=all_layers)
        return Hypothesis("is_causal", readings)
