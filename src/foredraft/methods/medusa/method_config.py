"""Medusa's training options, and the new drafter that they describe."""

import logging

from pydantic import Field
from torch import Tensor

from foredraft.methods.base import MethodConfig
from foredraft.methods.medusa.config import MedusaConfig
from foredraft.methods.medusa.loss import TrainableMedusa
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.training.vocabulary import Vocabulary
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)


class MedusaMethodConfig(MethodConfig, Vocabulary):
    """Medusa."""

    heads: int = Field(3, ge=1, le=16)
    """One for each depth that it drafts."""
    blocks: int = Field(1, ge=1, le=16)
    """Residual blocks in each head."""

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        self.check_vocabulary(source.spec)
        log.warning("No current serving engine runs Medusa, so only foredraft will decode with it.")
        return ()

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableMedusa:
        vocabulary = self.vocabulary(target.spec, token_counts)
        config = MedusaConfig(
            width=target.spec.end_widths[1],
            heads=self.heads,
            blocks=self.blocks,
            draft_vocabulary=len(vocabulary),
        )
        return TrainableMedusa(Medusa(config), vocabulary, target, self).start_anew()
