"""Training-time test: the drafter is unrolled on its own states, as decoding will run it."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor

from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.mixing import mix_states
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.trainable import TrainableDrafterBase, norm_gain
from foredraft.nn.attention.unrolled import UnrolledAttend
from foredraft.nn.batch import Batch
from foredraft.targets.interface import EmbeddingAndHead


class Eagle3Objective(Unrolling):
    mix_hidden_states: bool = False
    """Between steps keep no draft cache, and swap some inputs for the last step's outputs."""

    @model_validator(mode="after")
    def _has_steps(self) -> Self:
        if self.mix_hidden_states and self.ttt_steps == 1:
            raise ValueError("--mix-hidden-states acts between steps; raise --ttt-steps")
        return self


class TrainableEagle3(TrainableDrafterBase):
    def __init__(
        self,
        model: Eagle3,
        vocabulary: Tensor,
        target: EmbeddingAndHead,
        objective: Eagle3Objective,
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self._unrolling = objective
        self._basis: Tensor | None = None

    def start_anew(self) -> Self:
        model, target = self.model, self._target
        width, gain = model.config.shape.width, norm_gain(target)
        if width == len(gain):
            self._borrow_head(model.lm_head)
            model.norm.weight.data.copy_(gain)
        else:  # the head starts as the part of the target's that this width can hold
            self._basis = _main_directions(self._head.weight, width)
            model.lm_head.weight.data = self._head.weight @ self._basis
            model.norm.weight.data.fill_(gain.square().mean().sqrt())
        if model.embed_tokens is not None:
            table = target.embed(torch.arange(target.spec.vocabulary)).float()
            model.embed_tokens.requires_grad_(False)
            model.embed_tokens.weight.data = table @ _main_directions(table, width)
        return self

    def resumed(self) -> Self:
        own, theirs = self.model.lm_head.weight.detach(), self._head.weight
        if own.shape[1] < theirs.shape[1]:
            # The files hold no basis. This one maps the target's head closest to the saved one.
            left, _, right = torch.linalg.svd(theirs.T @ own, full_matrices=False)
            self._basis = left @ right
        return super().resumed()

    def steps(self, progress: float) -> int:
        return self._unrolling.steps(progress)

    def unroll(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        attend, scored = UnrolledAttend(batch, model.config.head_rope), batch.own_of(batch.scored)
        embed, among_own = model.embedding(self._target.embed), scored - batch.own.start
        state = model.mix(batch.features.aux_states[batch.own].float())
        state, normed = model(attend, embed(batch.next_tokens[batch.own]).float(), state, among_own)
        outputs = [normed]
        for step in range(1, steps):
            state, normed = model(attend, embed(batch.tokens_after(scored, step)).float(), state)
            outputs.append(normed)
        return torch.stack(outputs)

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        if not self._unrolling.mix_hidden_states:
            return super().loss(batch, progress, counts)
        outputs = self._unroll_mixed(self.model, batch, self.steps(progress))
        counts = self.counts(batch, progress) if counts is None else counts
        return self._lined_up_loss(batch, outputs, counts, ahead=False)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _unroll_mixed(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        """Each step is a plain causal pass, some of whose inputs are the last step's outputs."""
        embeds = model.embedding(self._target.embed)(batch.next_tokens[batch.own]).float()
        state, outputs = model.mix(batch.features.aux_states[batch.own].float()), []
        for step in range(steps):
            output, normed = model(UnrolledAttend(batch, model.config.head_rope), embeds, state)
            outputs.append(normed[batch.own_of(batch.scored) - batch.own.start])
            if step + 1 < steps:
                state = mix_states(state, output, batch, step)
        return torch.stack(outputs)

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        teacher = teacher if self._basis is None else teacher @ self._basis
        return super()._feature_loss(states, teacher, weights)


def _main_directions(rows: Tensor, count: int) -> Tensor:
    """[H, count]: orthonormal directions that keep the most of `rows` [N, H]."""
    directions = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, :count]
    return F.pad(directions, (0, count - directions.shape[1]))
