"""Training DFlash on blocks at random anchors."""

from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from foredraft.kernels.torch_losses import TokenLosses
from foredraft.methods.dflash import formats
from foredraft.methods.dflash.blocks import BlockAttend
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.training.objective import Objective
from foredraft.methods.training.trainable import TrainableDrafterBase, norm_gain
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take, upload
from foredraft.targets.interface import EmbeddingAndHead

_DPACE_SMOOTHING = 0.5  # D-PACE's floor under the probability that a draft token is accepted


class BlockObjective(Objective):
    """DFlash's own loss options."""

    anchor_share: float = Field(0.4, gt=0, le=1)
    """The share of a batch's answer tokens that anchor a block, drawn anew at every step."""
    weighting: Literal["dpace", "decay"] = "dpace"
    """Weigh a draft token by the acceptance that hangs on it (D-PACE), or by --loss-decay."""


class Blocks(NamedTuple):
    """The blocks of one training step. Each field starts with [depth, blocks]."""

    states: Tensor  # [..., H]: the head's input
    teacher_indices: Tensor  # on the host: where in the batch the target predicts the same token
    valid: Tensor  # whether that is in the anchor's answer
    decay_weights: Tensor  # by --loss-decay, and zero where not valid
    previous: Tensor  # the true token before each drafted one


class TrainableDFlash(TrainableDrafterBase):
    """A DFlash drafter being trained. Each step runs blocks at a random share of answer tokens."""

    def __init__(
        self, model: DFlash, vocabulary: Tensor, target: EmbeddingAndHead, objective: BlockObjective
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self.max_depth = model.config.depth
        self._block_objective = objective

    def start_anew(self) -> Self:
        """Start from the target's head and final norm, with a Markov term of zero."""
        self._borrow_head(self.model.lm_head)
        self.model.norm.weight.data.copy_(norm_gain(self._target))
        if self.model.markov_head is not None:
            self.model.markov_head.markov_w1.weight.data.normal_()
            self.model.markov_head.markov_w2.weight.data.zero_()
        return self

    def unroll(self, model: DFlash, batch: Batch, steps: int) -> Tensor:
        return self._run_blocks(model, batch, batch.scored)[:steps]

    def project(self, model: DFlash, states: Tensor, previous: Tensor) -> Tensor:
        logits = super().project(model, states, previous)
        return model.logits_after((logits.flatten(0, 1),), previous.flatten()).view(logits.shape)

    def head_parameters(self) -> list[Tensor]:
        parameters = super().head_parameters()
        for head in (self.model.markov_head, self.model.confidence_head):
            if head is not None:
                parameters += head.parameters()
        return parameters

    def counts(self, batch: Batch, progress: float) -> Tensor:
        _, in_answer = batch.teachers(self._draw_anchors(batch), self.model.config.depth)
        return in_answer.sum(1)

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        device = batch.next_tokens.device
        drawn = self._draw_anchors(batch)
        anchors = batch.own_of(drawn)
        teacher_indices, valid = batch.teachers(anchors, self.model.config.depth)
        valid &= torch.isin(anchors, drawn)  # a rank that drew none runs a stand-in, unweighted
        decay = self._objective.loss_decay ** torch.arange(len(valid))
        blocks = Blocks(
            states=self._run_blocks(self.model, batch, anchors),
            teacher_indices=teacher_indices,
            valid=upload(valid, device),
            decay_weights=upload(valid * decay[:, None], device),
            previous=take(batch.next_tokens, teacher_indices - 1),
        )
        loss = self._token_loss(batch, blocks)
        teacher_states = take(batch.features.final, teacher_indices).float()
        loss = loss + self._feature_loss(blocks.states, teacher_states, blocks.decay_weights)
        if counts is None:
            counts = self.counts(batch, progress)
        return loss / max(1.0, float((decay * counts).sum()))

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _token_loss(self, batch: Batch, blocks: Blocks) -> Tensor:
        """The weighted sum of the draft tokens' losses."""

        def total(scores: TokenLosses, chunk: slice, states: Tensor, _logits: Tensor) -> Tensor:
            losses = scores.losses
            if scores.acceptance is not None:
                previous = blocks.previous[:, chunk]
                losses = losses + self._confidence_losses(states, previous, scores.acceptance)
            return (losses * self._weights(blocks, scores, chunk)).sum()

        needs_acceptance = self.model.confidence_head is not None
        return self._distil(blocks.states, batch, blocks.teacher_indices, total, needs_acceptance)

    def _weights(self, blocks: Blocks, scores: TokenLosses, chunk: slice) -> Tensor:
        """[depth, chunk]: the loss weight of each draft token of some blocks."""
        if self._block_objective.weighting == "dpace":
            return dpace_weights(scores.label_probs, blocks.valid[:, chunk])
        return blocks.decay_weights[:, chunk]

    def _confidence_losses(self, states: Tensor, previous: Tensor, acceptance: Tensor) -> Tensor:
        """[depth, blocks]: the confidence head is taught the acceptance rate, sum(min(p, q))."""
        log_odds = self.model.confidence(states.flatten(0, 1), previous.flatten())
        return F.binary_cross_entropy_with_logits(
            log_odds.float().view_as(acceptance), acceptance.clamp(max=1), reduction="none"
        )

    def _draw_anchors(self, batch: Batch) -> Tensor:
        """The ascending batch indices whose next token anchors a block.

        The batch's seeds fix the draw, so `counts` and `loss` get the same one.
        """
        has_teacher = batch.offsets.roll(-1) > 0  # false at the end of an answer
        is_drawn = batch.noise(0) < self._block_objective.anchor_share
        return (has_teacher & is_drawn).nonzero()[:, 0]

    def _run_blocks(self, model: DFlash, batch: Batch, indices: Tensor) -> Tensor:
        """The head's input [depth, blocks, H], for a block at each of the batch's `indices`."""
        attend = BlockAttend(batch, indices, model.config)
        model.write_context(attend, batch.features.aux_states[batch.own].float())
        embeds = model.embed_blocks(take(batch.next_tokens, indices), self._target.embed).float()
        (states,) = model(attend, embeds)
        return model.draft_states(states).transpose(0, 1)


def dpace_weights(label_probs: Tensor, valid: Tensor) -> Tensor:
    """D-PACE's loss weights: the expected accepted tokens that depend on each draft token.

    `label_probs` is the drafter's probability of the true token. All are [depth, blocks].
    """
    smoothed = _DPACE_SMOOTHING + (1 - _DPACE_SMOOTHING) * label_probs
    path_probs = torch.where(valid, smoothed, 1).cumprod(0) * valid
    at_this_depth_or_deeper = path_probs.flip(0).cumsum(0).flip(0)
    return at_this_depth_or_deeper * valid
