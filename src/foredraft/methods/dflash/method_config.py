"""DFlash's training options, and the new drafter that they describe."""

import logging
from dataclasses import replace
from typing import Any, Self

from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.base import MethodConfig
from foredraft.methods.checkpoint.aux_layers import (
    aux_layers_fit,
    check_given_aux_layers,
    late_aux_layers,
)
from foredraft.methods.checkpoint.engine_targets import Obstacle
from foredraft.methods.checkpoint.saved_rope import over_whole_head
from foredraft.methods.dflash import engines, llama_cpp
from foredraft.methods.dflash.config import DFlashConfig, spread_aux_layers
from foredraft.methods.dflash.loss import BlockObjective, TrainableDFlash
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.training.sizing import Sizing
from foredraft.methods.training.trainable import require_one_width
from foredraft.methods.training.vocabulary import Vocabulary
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

# A target at least this wide gets a deeper drafter and a longer block by default.
_WIDE_TARGET = 2048
_WIDE_LAYERS = 5
_WIDE_BLOCK = 8
_NARROW_LAYERS = 1
_NARROW_BLOCK = 4
_NARROW_SPREAD = 2  # how many aux layers a narrow target gets, where they are spread evenly


class BackboneMethodConfig(MethodConfig, BlockObjective, Vocabulary, Sizing):
    """The options that DFlash and DFlash 2 share."""

    layers: int | None = Field(None, ge=1, le=16)
    """Decoder layers. Default: 1, or 5 from width 2048, and fewer on a shallow target."""
    taps: tuple[int, ...] | None = None
    """Default: L/2, 3L/4 and L-1; from width 2048, one for each layer, spread over the target."""
    block_size: int | None = Field(None, ge=2, le=32)
    """Tokens in a block, the anchor included. Default: 4, or 8 from width 2048."""
    mask_token_id: int | None = Field(None, ge=0)
    """Default: the tokenizer's mask token, else a spare row, else its pad, unknown or end token."""
    sliding_window: int | None = Field(None, ge=2)
    """How many positions back each token of a block sees."""

    def default_aux_layers(self, source: TargetSource) -> tuple[int, ...]:
        return self._backbone(source, draft_vocabulary=1).taps

    def for_unnamed_aux_layers(self, source: TargetSource) -> Self:
        aux_layers = self._spread_aux_layers(source.spec) if self.taps is None else self.taps
        return self.model_copy(update={"taps": aux_layers})

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        self.check_vocabulary(source.spec)
        require_one_width(source.spec, "DFlash")
        config = self._backbone(source, draft_vocabulary=1)
        if self.mask_token_id is None:
            log.info("The mask token is %d.", config.mask_token)
        return config.taps

    def _rope_obstacle(
        self, engine: str, source: TargetSource, config: DFlashConfig
    ) -> Obstacle | None:
        is_partial = over_whole_head(config.rope) != config.rope
        if is_partial and engines.ignores_partial_factor(engine, config.rope):
            return Obstacle("it rotates the whole head", "drop --rope-parameters")
        if engine == "llamacpp" and llama_cpp.ignores_rope_scaling(config, source):
            return Obstacle(llama_cpp.NEEDS_PLAIN_ROPE, "drop --rope-parameters")
        return None

    def _backbone(self, source: TargetSource, draft_vocabulary: int) -> DFlashConfig:
        spec = source.spec
        shape, rope = self.layer(spec)
        aux_layers = self._aux_layers(spec)
        block = self.block_size or (_WIDE_BLOCK if is_wide(spec) else _NARROW_BLOCK)
        if self.sliding_window and self.sliding_window <= block:
            raise ForedraftError(
                f"--sliding-window leaves no room for context; set it above the block of {block}"
            )
        return DFlashConfig(
            shape=replace(shape, qk_norm=True),
            rope=rope,
            windows=(self.sliding_window,) * self._num_layers(spec, aux_layers),
            taps=check_given_aux_layers(aux_layers, spec),
            block=block,
            mask_token=self._mask_token(source),
            vocabulary=spec.vocabulary,
            draft_vocabulary=draft_vocabulary,
        )

    def _num_layers(self, spec: TargetSpec, aux_layers: tuple[int, ...]) -> int:
        if self.layers:
            return self.layers
        if not is_wide(spec):
            return _NARROW_LAYERS
        # The default aux layers are one for each draft layer, and a shallow target has fewer.
        return _WIDE_LAYERS if self.taps else len(aux_layers)

    def _aux_layers(self, spec: TargetSpec) -> tuple[int, ...]:
        if self.taps is not None:
            return self.taps
        late = late_aux_layers(spec.layers)
        if not is_wide(spec) and aux_layers_fit(late, spec.layers):
            return late
        return self._spread_aux_layers(spec)

    def _spread_aux_layers(self, spec: TargetSpec) -> tuple[int, ...]:
        """An aux layer for each draft layer, as published drafters and other tools have them."""
        count = self.layers or _default_spread_count(spec)
        aux_layers = spread_aux_layers(count, spec.layers)
        if not aux_layers_fit(aux_layers, spec.layers):
            raise ForedraftError(
                f"{count} draft layers would repeat a tap in the {spec.layers} layers of "
                f"{spec.name} ({list(aux_layers)}); lower --layers, or give --taps"
            )
        return aux_layers

    def _mask_token(self, source: TargetSource) -> int:
        """--mask-token-id, or else the first usable of the defaults that its help text lists."""
        candidates: list[int | None] = [self.mask_token_id]
        if self.mask_token_id is None:
            tokenizer = source.tokenizer
            first_spare_id = max(tokenizer.get_vocab().values()) + 1
            candidates = [
                tokenizer.mask_token_id,
                first_spare_id,
                tokenizer.pad_token_id,
                tokenizer.unk_token_id,
                tokenizer.eos_token_id,
            ]
        size = source.spec.vocabulary
        for token in candidates:
            if token is not None and token < size:
                return token
        raise ForedraftError(f"there is no mask token; give a --mask-token-id below {size}")


class DFlashMethodConfig(BackboneMethodConfig):
    """DFlash, and DSpark's heads."""

    markov_rank: int = Field(0, ge=0)
    """The rank of DSpark's term for the previous token. With it, the anchor drafts a token too."""
    confidence_head: bool = False
    """DSpark's estimate of each draft token's acceptance, which then shapes the tree."""

    @property
    def reads_final_state(self) -> bool:
        return super().reads_final_state or self.confidence_head

    def engine_method(self, source: TargetSource) -> str:
        return "dspark" if self.markov_rank or self.confidence_head else "dflash"

    def defaults_for(self, engine: str, source: TargetSource) -> dict[str, Any]:
        if self._needs_whole_vocabulary(engine, source) and not self.draft_vocab:
            return {"draft_vocab_size": source.spec.vocabulary}
        return {}

    def obstacle(self, engine: str, source: TargetSource) -> Obstacle | None:
        config = self._config(source, draft_vocabulary=1)
        is_whole = self.draft_vocab_size == source.spec.vocabulary
        if self._needs_whole_vocabulary(engine, source) and not is_whole:
            fix = "drop --draft-vocab-size and --draft-vocab"
            return Obstacle("it needs the whole vocabulary", fix)
        if self.confidence_head and not self.markov_rank:
            return Obstacle("its DSpark needs a Markov head", "add --markov-rank")
        return self._rope_obstacle(engine, source, config)

    def _needs_whole_vocabulary(self, engine: str, source: TargetSource) -> bool:
        return engines.borrows_head(engine, is_dspark=self.engine_method(source) == "dspark")

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableDFlash:
        vocabulary = self.vocabulary(target.spec, token_counts)
        model = DFlash(self._config(source, draft_vocabulary=len(vocabulary)))
        return TrainableDFlash(model, vocabulary, target, self).start_anew()

    def _config(self, source: TargetSource, draft_vocabulary: int) -> DFlashConfig:
        return replace(
            self._backbone(source, draft_vocabulary),
            sample_from_anchor=self.markov_rank > 0,
            markov_rank=self.markov_rank,
            confidence=self.confidence_head,
        )


def is_wide(spec: TargetSpec) -> bool:
    return spec.shape.width >= _WIDE_TARGET


def _default_spread_count(spec: TargetSpec) -> int:
    """The usual number of evenly spread aux layers, lowered until none of them repeats."""
    count = _WIDE_LAYERS if is_wide(spec) else _NARROW_SPREAD
    while count > 1 and not aux_layers_fit(spread_aux_layers(count, spec.layers), spec.layers):
        count -= 1
    return count
