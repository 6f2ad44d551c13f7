"""Fine-tuning Mistral's EAGLE, unrolled on its own states as in decoding."""

from typing import Any

import torch
from torch import Tensor

from foredraft.methods.mistral_eagle import formats
from foredraft.methods.mistral_eagle.model import MistralEagle
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.trainable import TrainableDrafterBase
from foredraft.nn.attention.query_scaling import with_scaled_queries
from foredraft.nn.attention.unrolled import UnrolledAttend
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take


class TrainableMistralEagle(TrainableDrafterBase):
    """A `MistralEagle` model under training."""

    _objective: Unrolling

    def steps(self, progress: float) -> int:
        return self._objective.steps(progress)

    def unroll(self, model: MistralEagle, batch: Batch, steps: int) -> Tensor:
        config = model.config
        unrolled = UnrolledAttend(batch, config.latent.narrow(config.rope))
        states = batch.features.final[batch.own].float()
        outputs = []
        for step in range(steps):
            attend = with_scaled_queries(unrolled, config.query_scaling, unrolled.positions(step))
            embeds = self._target.embed(batch.tokens_after(unrolled.rows(step), step)).float()
            states = model(attend, embeds, states)
            if step == 0:  # it ran every position, for their keys. Only the scored ones go on
                states = take(states, unrolled.rows(1) - batch.own.start)
            outputs.append(states)
        return torch.stack(outputs)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self._target.spec)
