"""DFlash 2's training options, and the new drafter that they describe."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.options import flag
from foredraft.methods.checkpoint.engine_targets import Obstacle
from foredraft.methods.dflash.method_config import BackboneMethodConfig, is_wide
from foredraft.methods.dflash.v2 import engines
from foredraft.methods.dflash.v2.config import DFlash2Config
from foredraft.methods.dflash.v2.loss import SelectorObjective, TrainableDFlash2
from foredraft.methods.dflash.v2.model import DFlash2
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

_GROUP_SIZE = 16
_TOP_K = 16
_WIDE_RANK = 256
_NARROW_RANK = 32  # at the usual rank, the codebooks would outweigh the rest several times


class DFlash2MethodConfig(BackboneMethodConfig, SelectorObjective):
    """DFlash 2. It drafts from the whole vocabulary by default, as every engine needs."""

    conv_kernel_size: int = Field(2, ge=1)
    """How many positions of a block each convolution reads, its own included."""
    conv_group_size: int | None = Field(None, ge=1)
    """Channels that share a dynamic coefficient. Default: 16, or less so as to divide the width."""
    selector_rank: int | None = Field(None, ge=1, le=4096)
    """The width of the selector's codebooks. Default: 32, or 256 from width 2048."""
    selector_top_k: int = Field(_TOP_K, ge=1, le=256)
    """How many of the head's best tokens the selector chooses among."""

    def engine_method(self, source: TargetSource) -> str:
        return "dflash"

    def defaults_for(self, engine: str, source: TargetSource) -> dict[str, Any]:
        limit = engines.llama_cpp_max_top_k(source.spec.shape.width)
        return {"selector_top_k": limit} if engine == "llamacpp" and limit < _TOP_K else {}

    def obstacle(self, engine: str, source: TargetSource) -> Obstacle | None:
        whole = source.spec.vocabulary
        if self.draft_vocab or self.draft_vocab_size not in (None, whole):
            fix = "drop --draft-vocab-size and --draft-vocab"
            return Obstacle(engines.NEEDS_WHOLE_VOCABULARY, fix)
        config = self._config(source, whole)
        reason = engines.too_many_candidates(engine, config)
        if reason:
            return Obstacle(reason, "lower --selector-top-k")
        return self._rope_obstacle(engine, source, config)

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        aux_layers = super().prepare(source)
        any_counts = torch.zeros(source.spec.vocabulary)  # they choose the tokens, not how many
        self._config(source, len(self._draft_tokens(source, any_counts)))
        return aux_layers

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableDFlash2:
        vocabulary = self._draft_tokens(source, token_counts)
        model = DFlash2(self._config(source, len(vocabulary)))
        return TrainableDFlash2(model, vocabulary, target, self).start_anew()

    def _draft_tokens(self, source: TargetSource, token_counts: Tensor) -> Tensor:
        if self.draft_vocab_size or self.draft_vocab:
            return self.vocabulary(source.spec, token_counts)
        return torch.arange(source.spec.vocabulary)

    def _config(self, source: TargetSource, draft_vocabulary: int) -> DFlash2Config:
        backbone = self._backbone(source, draft_vocabulary)
        width = backbone.shape.width
        group_size = max(size for size in range(1, _GROUP_SIZE + 1) if width % size == 0)
        rank = _WIDE_RANK if is_wide(source.spec) else _NARROW_RANK
        try:
            return DFlash2Config(
                **vars(backbone),
                conv_kernel_size=self.conv_kernel_size,
                conv_group_size=self.conv_group_size or group_size,
                selector_rank=self.selector_rank or rank,
                selector_top_k=self.selector_top_k,
            )
        except ValueError as error:  # it starts with the option's name
            name, _, rest = str(error).partition(" ")
            raise ForedraftError(f"{flag(name)} {rest}; give another") from None
