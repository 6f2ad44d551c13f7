"""Training Medusa."""

import logging
from typing import Any, Self

from pydantic import Field
from torch import Tensor

from foredraft.core.batch import Batch
from foredraft.methods.interface import Recipe
from foredraft.methods.medusa import formats
from foredraft.methods.medusa.config import MedusaConfig
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.objective import Objective
from foredraft.methods.student import StepStudent
from foredraft.methods.vocabulary import Vocabulary
from foredraft.targets.interface import Ends
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)


class MedusaStudent(StepStudent):
    def __init__(
        self, model: Medusa, vocabulary: Tensor, target: Ends, objective: Objective
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self.max_depth = model.config.heads

    def start_anew(self) -> Self:
        """Each head starts as the target's own."""
        for parameter in self.model.blocks.parameters():
            parameter.data.zero_()
        for head in self.model.lm_heads:
            head.weight.data.copy_(self._head.weight)
        return self

    def steps(self, progress: float) -> int:
        return self.model.config.heads

    def unroll(self, model: Medusa, batch: Batch, steps: int) -> Tensor:
        return model(batch.features.final[batch.own_of(batch.scored)].float())[:steps]

    def project(self, model: Medusa, states: Tensor, previous: Tensor) -> Tensor:
        return model.logits(states)

    def head_parameters(self) -> list[Tensor]:
        return list(self.model.lm_heads.parameters())

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)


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
