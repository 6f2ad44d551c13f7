"""Training DFlash 2: DFlash's loss on the head's logits, and a cross-entropy for the selector."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from foredraft.kernels.torch_losses import TokenLosses
from foredraft.methods.dflash.loss import BlockObjective, Blocks, TrainableDFlash
from foredraft.methods.dflash.v2 import formats
from foredraft.methods.dflash.v2.model import Candidates, DFlash2, bare_logits
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take
from foredraft.targets.interface import LogitScaling


class SelectorObjective(BlockObjective):
    """DFlash 2's loss options."""

    selector_loss: float = Field(1.0, ge=0)
    """Weight of the cross-entropy on the true token among the selector's candidates."""


class _Choice(NamedTuple):
    """The selector's task at some positions. Each field starts with [depth, blocks]."""

    columns: Tensor  # [..., K]: the candidates, among which is the true token
    logits: Tensor  # [..., K]: the head's
    answers: Tensor  # the true token's index among them
    weights: Tensor


class TrainableDFlash2(TrainableDFlash):
    """A DFlash 2 drafter being trained. The selector is always given the true previous token."""

    _block_objective: SelectorObjective

    def start_anew(self) -> Self:
        """Its logits have no multiplier, so the target's logit scale goes into its final norm."""
        super().start_anew()
        scale = self._target.logit_scaling.scale
        self.model.norm.weight.data *= scale
        if self.model.lm_head is not None and scale != 1:
            self.model.lm_head.weight.data = self._head.weight / scale
        return self

    def project(self, model: Any, states: Tensor, previous: Tensor) -> Tensor:
        rows = states.flatten(0, 1)
        terms = model.position_terms(self._bare_logits(model, rows), rows, LogitScaling())
        return model.logits_after(terms, previous.flatten()).unflatten(0, states.shape[:2])

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _distilled_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        return self.model.capped(self._bare_logits(self.model, states))

    def _bare_logits(self, model: DFlash2, states: Tensor) -> Tensor:
        if model.lm_head is not None:
            return model.lm_head(states)
        uncapped = replace(self._head, cap=None)(states)
        return bare_logits(uncapped, self._target.logit_scaling._replace(cap=None))

    def _token_loss(self, batch: Batch, blocks: Blocks) -> Tensor:
        labels = self.columns(take(batch.next_tokens, blocks.teacher_indices))
        choices = []

        def total(scores: TokenLosses, chunk: slice, states: Tensor, logits: Tensor) -> Tensor:
            weights = self._weights(blocks, scores, chunk)
            choice = self._choice(logits, labels[:, chunk], weights)
            choices.append(choice._replace(logits=choice.logits.detach()))
            selector_loss = self._selector_loss(choice, states, blocks.previous[:, chunk])
            return (scores.losses * weights).sum() + selector_loss

        loss = self._distil(blocks.states, batch, blocks.teacher_indices, total)
        # That gave the states their gradient. The selector's own weights get theirs here, for all
        # chunks at once, since a codebook's gradient is as large as the codebook.
        whole = _Choice(*(torch.cat(parts, dim=1) for parts in zip(*choices, strict=True)))
        again = self._selector_loss(whole, blocks.states.detach(), blocks.previous)
        return loss + (again - again.detach())

    def _choice(self, logits: Tensor, labels: Tensor, weights: Tensor) -> _Choice:
        """The head's best tokens. The true one replaces the last, if it is not among them."""
        columns = logits.detach().topk(self.model.config.selector_top_k).indices
        true_columns = labels.clamp(min=0)
        is_among = (columns == true_columns[..., None]).any(-1)
        columns[..., -1] = torch.where(is_among, columns[..., -1], true_columns)
        answers = (columns == true_columns[..., None]).int().argmax(-1)
        return _Choice(columns, logits.gather(-1, columns), answers, weights * (labels >= 0))

    def _selector_loss(self, choice: _Choice, states: Tensor, previous: Tensor) -> Tensor:
        selector = self.model.candidate_selector
        candidates = Candidates(choice.columns, choice.logits, selector.hidden_projection(states))
        scores = selector(candidates, previous).flatten(0, 1)
        losses = F.cross_entropy(scores, choice.answers.flatten(), reduction="none")
        return self._block_objective.selector_loss * (losses * choice.weights.flatten()).sum()

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        ratio = self._target.logit_scaling.scale / self.model.config.output_multiplier
        return super()._feature_loss(states, teacher * ratio, weights)

    def _is_target_head(self, weight: Tensor) -> bool:
        return super()._is_target_head(weight * self._target.logit_scaling.scale)
