"""Training DFlash on blocks at random anchors."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from foredraft.core.span import Batch
from foredraft.methods.dflash import formats
from foredraft.methods.dflash.blocks import BlockAttend
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.student import Objective, StepStudent, norm_gain
from foredraft.nn.losses import overlap
from foredraft.targets.interface import Ends

_SMOOTHING = 0.5  # D-PACE's floor under the chance that a slot is accepted


class BlockObjective(Objective):
    anchor_share: float = Field(0.4, gt=0, le=1)
    """The share of a batch's answer tokens that anchor a block, drawn anew at every step."""
    weighting: Literal["dpace", "decay"] = "dpace"
    """Weigh a slot by the acceptance that hangs on it (D-PACE), or by --loss-decay."""


class DFlashStudent(StepStudent):
    def __init__(
        self, config: DFlashConfig, vocabulary: Tensor, target: Ends, objective: BlockObjective
    ) -> None:
        super().__init__(DFlash(config), vocabulary, target, objective)
        self.max_depth, self._blocks = config.depth, objective
        self._generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        self._borrow_head(self.model.lm_head)
        self.model.norm.weight.data.copy_(norm_gain(target))
        if self.model.markov_head is not None:
            self.model.markov_head.markov_w1.weight.data.normal_()
            self.model.markov_head.markov_w2.weight.data.zero_()

    def unroll(self, model: DFlash, batch: Batch, steps: int) -> Tensor:
        return self._run(model, batch, batch.scored)[:steps]

    def project(self, model: DFlash, states: Tensor, previous: Tensor) -> Tensor:
        logits = super().project(model, states, previous)
        return model.following(logits.flatten(0, 1), previous.flatten()).view(logits.shape)

    def head_parameters(self) -> list[Tensor]:
        heads = self.model.markov_head, self.model.confidence_head
        return [p for head in heads if head is not None for p in head.parameters()]

    def loss(self, batch: Batch, progress: float) -> Tensor:
        model, device = self.model, batch.next_tokens.device
        # A conversation's last row has no later one to teach it.
        last = batch.positions + 1 == torch.tensor(batch.lengths)[batch.conversations]
        usable = batch.scored.cpu()[~last[batch.scored.cpu()]]
        count = math.ceil(self._blocks.anchor_share * len(usable))
        anchors = usable[torch.randperm(len(usable), generator=self._generator)[:count]].sort()[0]
        states = self._run(model, batch, anchors)

        step = torch.arange(len(states))[:, None]
        later = (anchors + step + 1).clamp(max=len(last) - 1)  # [K, anchors]: the teacher's rows
        valid = (batch.positions[later] == batch.positions[anchors] + step + 1).to(device)
        decayed = valid * self._objective.loss_decay ** step.to(device)
        later = later.to(device)
        teacher, previous = batch.features.final[later], batch.next_tokens[later - 1]
        weighed = []

        def total(
            losses: Tensor,
            rows: slice,
            chunk: Tensor,
            log_probs: Tensor,
            wanted: Tensor,
            labels: Tensor,
        ) -> Tensor:
            weights = decayed[:, rows]
            if self._blocks.weighting == "dpace":
                right = log_probs.detach().gather(2, labels.clamp(min=0)[..., None])[..., 0].exp()
                weights = dpace_weights(right * (labels >= 0), valid[:, rows])
            if model.confidence_head is not None:
                odds = model.confidence(chunk.flatten(0, 1), previous[:, rows].flatten())
                accepted = overlap(log_probs.detach(), wanted)
                losses = losses + F.binary_cross_entropy_with_logits(
                    odds.view_as(accepted), accepted.clamp(max=1), reduction="none"
                )
            weighed.append(weights.sum())
            return (losses * weights).sum()

        loss = self._distil(states, teacher, batch.next_tokens[later], previous, total)
        return loss / sum(weighed) + self._feature_loss(states, teacher, decayed / decayed.sum())

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _run(self, model: DFlash, batch: Batch, rows: Tensor) -> Tensor:
        """[depth, rows, H]"""
        attend = BlockAttend(batch, rows.cpu(), model.config)
        model.remember(attend, batch.features.taps)
        embeds = self._target.embed(model.block_tokens(batch.next_tokens[rows])).float()
        return model.guessing(model(attend, embeds)[0]).transpose(0, 1)


def dpace_weights(right: Tensor, valid: Tensor) -> Tensor:
    """[K, R]: the accepted length that hangs on each slot, from its chance of the true token."""
    reach = torch.where(valid, _SMOOTHING + (1 - _SMOOTHING) * right, 1).cumprod(0) * valid
    return reach.flip(0).cumsum(0).flip(0) * valid
