"""Training MTP: fine-tuning a target's own modules, or making new ones.

One module is unrolled on its own states, as MTP-Eagle will run it. Of several, module j reads
module j-1's output on every row, as in DeepSeek's training.
"""

from typing import Any, Self

import torch
from torch import Tensor

from foredraft.methods.mtp import formats
from foredraft.methods.mtp.model import Mtp
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.trainable import TrainableDrafterBase, norm_gain
from foredraft.nn.attention.unrolled import UnrolledAttend
from foredraft.nn.batch import Batch
from foredraft.targets.interface import EmbeddingAndHead


class TrainableMtp(TrainableDrafterBase):
    def __init__(
        self, model: Mtp, vocabulary: Tensor, target: EmbeddingAndHead, objective: Unrolling
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self._unrolling = objective
        self.max_depth = model.config.modules if model.config.modules > 1 else None

    def start_anew(self) -> Self:
        self._borrow_head(self.model.lm_head)
        for module in self.model.layers:
            module.norm.weight.data.copy_(norm_gain(self._target))
        return self

    def steps(self, progress: float) -> int:
        return self.max_depth or self._unrolling.steps(progress)

    def unroll(self, model: Mtp, batch: Batch, steps: int) -> Tensor:
        state, outputs = batch.features.final[batch.own].float(), []
        scored = batch.own_of(batch.scored)
        for step in range(steps):
            every_row = step == 0 or self.max_depth
            tokens = batch.tokens_after(batch.own if every_row else scored, step)
            embeds = self._target.embed(tokens).float()
            if every_row:
                attend, module = UnrolledAttend(batch, model.rope), model.layers[step]
                (state,) = module(attend, embeds, state, attend.positions(0))
                outputs.append(state[scored - batch.own.start])
            else:
                outputs += module(attend, embeds, outputs[-1], attend.positions(step))
        return torch.stack(outputs)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)
