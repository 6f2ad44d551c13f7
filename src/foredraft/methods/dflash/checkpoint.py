"""A saved DFlash or DSpark drafter."""

from dataclasses import replace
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
from foredraft.methods.dflash import engines, formats
from foredraft.methods.dflash.config import spread_aux_layers
from foredraft.methods.dflash.drafter import DFlashDrafter
from foredraft.methods.dflash.loss import BlockObjective, TrainableDFlash
from foredraft.methods.dflash.model import DFlash
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource

_SPECULATOR = ("block_size", "mask_token_id", "sample_from_anchor", "markov_rank")
_SPECULATOR_HEADS = ("markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


class DFlashCheckpoint(DrafterCheckpoint):
    objective = BlockObjective
    head_tensors = ("lm_head.weight", "markov_head.markov_w2.weight")

    @classmethod
    def open(cls, files: DrafterFiles, source: TargetSource, _: object) -> Self:
        return cls(files, source, *formats.read(files, source.spec))

    @property
    def reads_final_state(self) -> bool:
        return self.config.confidence

    @property
    def engine_method(self) -> str:
        return "dspark" if self.config.markov_rank or self.config.confidence else "dflash"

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
        (config, tensors), depth = self.write(target), self.config.depth
        kind = self.engine_method
        if engine == "speculators":
            if self.config.embedding_scale != 1:
                raise self.unserved(engine, "it has no input_embedding_scale")
            own = {key: config[key] for key in (*_SPECULATOR, *_SPECULATOR_HEADS) if key in config}
            own["architectures"] = ["DSparkDraftModel" if kind == "dspark" else formats.DFLASH]
            own["aux_hidden_state_layer_ids"] = list(self.aux_layers)
            own["sliding_window_non_causal"] = not self.config.causal
            config = fields.as_speculator(config, kind, depth, self.source, **own)
        return Package((config, tensors), depth)

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        same = self.embedding_scale(target) == 1
        return engines.as_read_by(engine, self.files, self.config, target.spec.family, same)

    def standalone(self, target: EmbeddingAndHead) -> DFlash:
        borrowed = () if "lm_head.weight" in self.stored else ("lm_head.weight",)
        if borrowed and not target.head(self.vocabulary[:1]).plain:
            reason = "it borrows a head with a bias or a cap, which a matrix cannot hold"
            raise self.unserved("PyTorch", reason, "train it with a draft vocabulary")
        whole = replace(self.with_embedding(target), borrowed=borrowed).changed(own_head=True)
        return whole.as_module(target)

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        config, top = self.config, self.files.config.get("target_layer_ids") or ()
        listed = (
            [layer + 1 for layer in top],
            self.files.config.get("eagle_aux_hidden_state_layer_ids") or (),
            spread_aux_layers(len(config.taps), target.spec.layers),
        )
        root = config.shape.width**0.5
        scales = {
            f"the embedding is scaled by {scale:.4g}": hypotheses.setting(embedding_scale=scale)
            for scale in (1.0, target.spec.embedding_scale, root, 1 / root)
            if scale != config.embedding_scale
        }
        every = tuple(range(len(config.windows)))
        masks = {"a block sees itself both ways": (), "a block is causal": every}
        causal = {
            text: hypotheses.setting(causal=c) for text, c in masks.items() if c != config.causal
        }
        return [
            hypotheses.flag(self, "sample_from_anchor"),
            *hypotheses.shared_hypotheses(self, target, listed),
            Hypothesis("embedding_scale", scales),
            Hypothesis("is_causal", causal),
        ]
