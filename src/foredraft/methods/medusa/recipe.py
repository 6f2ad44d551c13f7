"""Medusa's training options, and the new drafter that they describe."""

import logging

from pydantic import Field
from torch import Tensor

from foredraft.methods.interface import Recipe
from foredraft.methods.medusa.config import MedusaConfig
from foredraft.methods.medusa.loss import MedusaStudent
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.vocabulary import Vocabulary
from foredraft.targets.interface import Ends
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)


class MedusaRecipe(Recipe, Vocabulary):
    """Medusa."""

    heads: int = Field(3, ge=1, le=16)
    """One for each depth that it guesses."""
    blocks: int = Field(1, ge=1, le=16)
    """Residual blocks in each head."""

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        self.check_vocabulary(source.spec)
        log.warning("No current serving engine runs Medusa, so only foredraft will decode with it.")
        return ()

    def student(self, source: TargetSource, target: Ends, token_counts: Tensor) -> MedusaStudent:
        ids = self.vocabulary(target.spec, token_counts)
        config = MedusaConfig(target.spec.end_widths[1], self.heads, self.blocks, len(ids))
        return MedusaStudent(Medusa(config), ids, target, self).start_anew()
