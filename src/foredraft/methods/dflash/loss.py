"""Training DFlash on blocks at random anchors."""

from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from foredraft.methods.dflash import formats
from foredraft.methods.dflash.blocks import BlockAttend
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.training.objective import Objective
from foredraft.methods.training.trainable import TrainableDrafterBase, norm_gain
from foredraft.nn.batch import Batch
from foredraft.nn.losses import overlap
from foredraft.targets.interface import EmbeddingAndHead

_SMOOTHING = 0.5  # D-PACE's floor under the chance that a slot is accepted


class BlockObjective(Objective):
    anchor_share: float = Field(0.4, gt=0, le=1)
    """The share of a batch's answer tokens that anchor a block, drawn anew at every step."""
    weighting: Literal["dpace", "decay"] = "dpace"
    """Weigh a slot by the acceptance that hangs on it (D-PACE), or by --loss-decay."""


class TrainableDFlash(TrainableDrafterBase):
    def __init__(
        self, model: DFlash, vocabulary: Tensor, target: EmbeddingAndHead, objective: BlockObjective
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self.max_depth, self._blocks = model.config.depth, objective

    def start_anew(self) -> Self:
        self._borrow_head(self.model.lm_head)
        self.model.norm.weight.data.copy_(norm_gain(self._target))
        if self.model.markov_head is not None:
            self.model.markov_head.markov_w1.weight.data.normal_()
            self.model.markov_head.markov_w2.weight.data.zero_()
        return self

    def unroll(self, model: DFlash, batch: Batch, steps: int) -> Tensor:
        return self._run(model, batch, batch.scored)[:steps]

    def project(self, model: DFlash, states: Tensor, previous: Tensor) -> Tensor:
        logits = super().project(model, states, previous)
        return model.following(logits.flatten(0, 1), previous.flatten()).view(logits.shape)

    def head_parameters(self) -> list[Tensor]:
        heads = self.model.markov_head, self.model.confidence_head
        own = [p for head in heads if head is not None for p in head.parameters()]
        return super().head_parameters() + own

    def counts(self, batch: Batch, progress: float) -> Tensor:
        return batch.teachers(self._anchors(batch), self.model.config.depth)[1].sum(1)

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        model, device, drawn = self.model, batch.next_tokens.device, self._anchors(batch)
        anchors = batch.own_of(drawn)
        states = self._run(model, batch, anchors)
        later, valid = batch.teachers(anchors, model.config.depth)
        valid &= torch.isin(anchors, drawn)
        decay = self._objective.loss_decay ** torch.arange(len(states))
        counts = self.counts(batch, progress) if counts is None else counts
        decayed, valid = (valid * decay[:, None]).to(device), valid.to(device)
        previous = batch.next_tokens[later - 1]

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
                calibrator = model.confidence(chunk.flatten(0, 1), previous[:, rows].flatten())
                accepted = overlap(log_probs.detach(), wanted)
                losses = losses + F.binary_cross_entropy_with_logits(
                    calibrator.float().view_as(accepted), accepted.clamp(max=1), reduction="none"
                )
            return (losses * weights).sum()

        loss = self._distil(states, batch, later, total)
        loss = loss + self._feature_loss(states, batch.features.final[later].float(), decayed)
        return loss / max(1.0, float((decay * counts).sum()))

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _anchors(self, batch: Batch) -> Tensor:
        # An answer's last row has no later one to teach it.
        usable = batch.offsets.roll(-1) > 0
        return (usable & (batch.noise(0) < self._blocks.anchor_share)).nonzero()[:, 0]

    def _run(self, model: DFlash, batch: Batch, rows: Tensor) -> Tensor:
        """[depth, rows, H]"""
        attend = BlockAttend(batch, rows, model.config)
        model.remember(attend, batch.features.aux_states[batch.own].float())
        embeds = model.blocks(batch.next_tokens[rows], self._target.embed).float()
        return model.guessing(model(attend, embeds)[0]).transpose(0, 1)


def dpace_weights(right: Tensor, valid: Tensor) -> Tensor:
    """[K, R]: the accepted length that hangs on each slot, from its chance of the true token."""
    reach = torch.where(valid, _SMOOTHING + (1 - _SMOOTHING) * right, 1).cumprod(0) * valid
    return reach.flip(0).cumsum(0).flip(0) * valid
