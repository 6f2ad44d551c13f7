"""Training Medusa."""

from typing import Any, Self

from torch import Tensor

from foredraft.methods.medusa import formats
from foredraft.methods.medusa.model import Medusa
from foredraft.methods.training.objective import Objective
from foredraft.methods.training.trainable import TrainableDrafterBase
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take
from foredraft.targets.interface import EmbeddingAndHead


class TrainableMedusa(TrainableDrafterBase):
    """Medusa's heads being trained. Head k takes the place of step k of an unrolled drafter."""

    def __init__(
        self, model: Medusa, vocabulary: Tensor, target: EmbeddingAndHead, objective: Objective
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self.max_depth = model.config.heads

    def start_anew(self) -> Self:
        """Each head starts as the target's own, behind residual blocks that change nothing."""
        for parameter in self.model.blocks.parameters():
            parameter.data.zero_()
        for head in self.model.lm_heads:
            head.weight.data.copy_(self._head.weight)
        return self

    def steps(self, progress: float) -> int:
        return self.model.config.heads

    def unroll(self, model: Medusa, batch: Batch, steps: int) -> Tensor:
        final_states = take(batch.features.final, batch.own_of(batch.scored)).float()
        return model(final_states)[:steps]

    def project(self, model: Medusa, states: Tensor, previous: Tensor) -> Tensor:
        return model.logits(states)

    def head_parameters(self) -> list[Tensor]:
        return list(self.model.lm_heads.parameters())

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)
