"""Training MTP: fine-tuning a target's native modules, or making new ones."""

from typing import Any, Self

import torch
from torch import Tensor

from foredraft.methods.mtp import formats
from foredraft.methods.mtp.model import Mtp
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.trainable import TrainableDrafterBase, norm_gain
from foredraft.nn.attention.unrolled import UnrolledAttend
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take, upload
from foredraft.targets.interface import EmbeddingAndHead


class TrainableMtp(TrainableDrafterBase):
    """MTP modules being trained, in the way that their default `--mtp-mode` will run them."""

    def __init__(
        self, model: Mtp, vocabulary: Tensor, target: EmbeddingAndHead, objective: Unrolling
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self._unrolling = objective
        self.max_depth = model.config.modules if model.config.modules > 1 else None

    def start_anew(self) -> Self:
        """Start from the target's head and final norm."""
        self._borrow_head(self.model.lm_head)
        for module in self.model.layers:
            module.norm.weight.data.copy_(norm_gain(self._target))
        return self

    def steps(self, progress: float) -> int:
        return self.max_depth or self._unrolling.steps(progress)

    def unroll(self, model: Mtp, batch: Batch, steps: int) -> Tensor:
        if model.config.modules == 1:
            return self._unroll_one_module(model, batch, steps)
        return self._chain_modules(model, batch, steps)

    def _unroll_one_module(self, model: Mtp, batch: Batch, steps: int) -> Tensor:
        """Feed the module its own outputs, as `eagle` mode does. Later steps run only answers."""
        module = model.layers[0]
        attend = UnrolledAttend(batch, model.rope)
        scored = batch.own_of(batch.scored)
        states = batch.features.final[batch.own].float()
        embeds = self._embeds(batch, batch.own, step=0)
        positions = upload(attend.positions(0), states.device)
        (states,) = module(attend, embeds, states, positions)
        outputs = [take(states, scored - batch.own.start)]
        for step in range(1, steps):
            embeds = self._embeds(batch, scored, step)
            positions = upload(attend.positions(step), states.device)
            (states,) = module(attend, embeds, outputs[-1], positions)
            outputs.append(states)
        return torch.stack(outputs)

    def _chain_modules(self, model: Mtp, batch: Batch, steps: int) -> Tensor:
        """Module j reads module j - 1's output at every position, as in DeepSeek's training."""
        scored = batch.own_of(batch.scored)
        states = batch.features.final[batch.own].float()
        outputs = []
        for step in range(steps):
            attend = UnrolledAttend(batch, model.rope)  # each module has its own keys and values
            embeds = self._embeds(batch, batch.own, step)
            positions = upload(attend.positions(0), states.device)
            (states,) = model.layers[step](attend, embeds, states, positions)
            outputs.append(take(states, scored - batch.own.start))
        return torch.stack(outputs)

    def _embeds(self, batch: Batch, indices: Tensor | slice, step: int) -> Tensor:
        """[indices, H]: the embeddings of the tokens that this step reads."""
        return self._target.embed(batch.tokens_after(indices, step)).float()

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)
