"""DFlash's training options, and the new drafter that they describe."""

import logging
from dataclasses import replace
from typing import Self

from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.base import MethodConfig
from foredraft.methods.checkpoint.aux_layers import (
    aux_layers_fit,
    check_given_aux_layers,
    late_aux_layers,
)
from foredraft.methods.dflash.config import DFlashConfig, spread_aux_layers
from foredraft.methods.dflash.loss import BlockObjective, TrainableDFlash
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.training.sizing import Sizing
from foredraft.methods.training.trainable import require_one_width
from foredraft.methods.training.vocabulary import Vocabulary
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)


class DFlashMethodConfig(MethodConfig, BlockObjective, Vocabulary, Sizing):
    """DFlash, and DSpark's heads."""

    layers: int | None = Field(None, ge=1, le=16)
    """Decoder layers. Default: 1, or 5 from width 2048, and fewer on a shallow target."""
    taps: tuple[int, ...] | None = None
    """Default: L/2, 3L/4 and L-1; from width 2048, one for each layer, spread over the target."""
    block_size: int | None = Field(None, ge=2, le=32)
    """Slots in a block, the anchor included. Default: 4, or 8 from width 2048."""
    mask_token_id: int | None = Field(None, ge=0)
    """Default: the tokenizer's mask token, else a spare row, else its pad, unknown or end token."""
    sliding_window: int | None = Field(None, ge=2)
    """How many positions back a slot sees."""
    markov_rank: int = Field(0, ge=0)
    """DSpark's term for the token before a guess. With it, the anchor's slot guesses too."""
    confidence_head: bool = False
    """DSpark's estimate of each guess's chance, which then shapes the tree."""

    @property
    def reads_final_state(self) -> bool:
        return super().reads_final_state or self.confidence_head

    def default_aux_layers(self, source: TargetSource) -> tuple[int, ...]:
        return self._config(source, draft_vocabulary=1).taps

    def for_unnamed_aux_layers(self, source: TargetSource) -> Self:
        aux_layers = self._spread(source.spec) if self.taps is None else self.taps
        return self.model_copy(update={"taps": aux_layers})

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        self.check_vocabulary(source.spec)
        require_one_width(source.spec, "DFlash")
        config = self._config(source, draft_vocabulary=1)
        if self.mask_token_id is None:
            log.info("The mask token is %d.", config.mask_token)
        if not self.draft_vocab and self.draft_vocab_size != source.spec.vocabulary:
            log.info("To serve it in SGLang, pass --draft-vocab-size %d.", source.spec.vocabulary)
        return config.taps

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableDFlash:
        ids = self.vocabulary(target.spec, token_counts)
        return TrainableDFlash(
            DFlash(self._config(source, len(ids))), ids, target, self
        ).start_anew()

    def _config(self, source: TargetSource, draft_vocabulary: int) -> DFlashConfig:
        spec = source.spec
        (shape, rope), wide, aux_layers = self.layer(spec), _wide(spec), self._aux_layers(spec)
        layers = self.layers or (1 if not wide else 5 if self.taps else len(aux_layers))
        block = self.block_size or (8 if wide else 4)
        if self.sliding_window and self.sliding_window <= block:
            raise ForedraftError(
                f"--sliding-window leaves no room for context; set it above the block of {block}"
            )
        return DFlashConfig(
            shape=replace(shape, qk_norm=True),
            rope=rope,
            windows=(self.sliding_window,) * layers,
            taps=check_given_aux_layers(aux_layers, spec),
            block=block,
            mask_token=self._mask_token(source),
            vocabulary=spec.vocabulary,
            draft_vocabulary=draft_vocabulary,
            sample_from_anchor=self.markov_rank > 0,
            markov_rank=self.markov_rank,
            confidence=self.confidence_head,
        )

    def _aux_layers(self, spec: TargetSpec) -> tuple[int, ...]:
        if self.taps is not None:
            return self.taps
        late = late_aux_layers(spec.layers)
        return late if not _wide(spec) and aux_layers_fit(late, spec.layers) else self._spread(spec)

    def _spread(self, spec: TargetSpec) -> tuple[int, ...]:
        """A tap for each layer, as published drafters and other tools have them."""
        fitting = (n for n in range(5 if _wide(spec) else 2, 1, -1) if _fits(n, spec))
        layers = self.layers or next(fitting, 1)
        if not _fits(layers, spec):
            raise ForedraftError(
                f"{layers} draft layers would repeat a tap in the {spec.layers} layers of "
                f"{spec.name} ({list(spread_aux_layers(layers, spec.layers))}); "
                "lower --layers, or give --taps"
            )
        return spread_aux_layers(layers, spec.layers)

    def _mask_token(self, source: TargetSource) -> int:
        tokenizer, size = source.tokenizer, source.spec.vocabulary
        spare = max(tokenizer.get_vocab().values()) + 1
        named = [getattr(tokenizer, f"{name}_token_id") for name in ("mask", "pad", "unk", "eos")]
        choices = (
            [named[0], spare, *named[1:]] if self.mask_token_id is None else [self.mask_token_id]
        )
        token: int | None = next((t for t in choices if t is not None and t < size), None)
        if token is None:
            raise ForedraftError(f"there is no mask token; give a --mask-token-id below {size}")
        return token


def _wide(spec: TargetSpec) -> bool:
    return spec.shape.width >= 2048


def _fits(layers: int, spec: TargetSpec) -> bool:
    return aux_layers_fit(spread_aux_layers(layers, spec.layers), spec.layers)
