"""Training EAGLE-3 by training-time test: it is unrolled on its own states, as in decoding."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor

from foredraft.kernels.operands import Attend
from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.mixing import mix_states
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.trainable import TrainableDrafterBase, norm_gain
from foredraft.nn.attention.query_scaling import with_scaled_queries
from foredraft.nn.attention.unrolled import UnrolledAttend
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take, upload
from foredraft.targets.interface import EmbeddingAndHead


class Eagle3Objective(Unrolling):
    """The options of EAGLE-3's loss, for a new drafter or a warm start."""

    mix_hidden_states: bool = False
    """Between steps keep no KV cache, and swap some inputs for the last step's outputs."""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.mix_hidden_states and self.ttt_steps == 1:
            raise ValueError("--mix-hidden-states acts between steps; raise --ttt-steps")
        return self


class TrainableEagle3(TrainableDrafterBase):
    """An `Eagle3` model under training. It is narrow if its width is below the target's."""

    def __init__(
        self,
        model: Eagle3,
        vocabulary: Tensor,
        target: EmbeddingAndHead,
        objective: Eagle3Objective,
    ) -> None:
        super().__init__(model, vocabulary, target, objective)
        self._unrolling = objective
        # [target's H, H]: for a narrow drafter, projects the target's final states to its width.
        self._basis: Tensor | None = None

    def start_anew(self) -> Self:
        """Initialise a new drafter's head, final norm and embedding from the target's."""
        model = self.model
        width = model.config.shape.width
        gain = norm_gain(self._target)
        if width == len(gain):
            self._borrow_head(model.lm_head)
            model.norm.weight.data.copy_(gain)
        else:  # the head starts as the part of the target's that this width can hold
            self._basis = _principal_directions(self._head.weight, width)
            model.lm_head.weight.data = self._head.weight @ self._basis
            model.norm.weight.data.fill_(gain.square().mean().sqrt())
        if model.embed_tokens is not None:
            table = self._target.embed(torch.arange(self._target.spec.vocabulary)).float()
            model.embed_tokens.requires_grad_(False)
            model.embed_tokens.weight.data = table @ _principal_directions(table, width)
        return self

    def resumed(self) -> Self:
        head = self.model.lm_head.weight.detach()
        target_head = self._head.weight
        if head.shape[1] < target_head.shape[1]:
            # The files hold no basis. Take the orthonormal one that maps the target's head closest
            # to the saved head, which is the orthogonal Procrustes problem.
            left, _, right = torch.linalg.svd(target_head.T @ head, full_matrices=False)
            self._basis = left @ right
        return super().resumed()

    def steps(self, progress: float) -> int:
        return self._unrolling.steps(progress)

    def unroll(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        attend = UnrolledAttend(batch, model.config.head_rope)
        embed = model.embedding(self._target.embed)
        scored = batch.own_of(batch.scored)

        # The first step runs at all of this rank's positions, since later steps attend to their
        # keys. Only the scored ones go on from there.
        state = model.mix(batch.features.aux_states[batch.own].float())
        embeds = embed(batch.next_tokens[batch.own]).float()
        keep = upload(scored - batch.own.start, state.device)
        state, head_input = model(_at_step(model, attend, 0), embeds, state, keep)
        head_inputs = [head_input]
        for step in range(1, steps):
            embeds = embed(batch.tokens_after(scored, step)).float()
            state, head_input = model(_at_step(model, attend, step), embeds, state)
            head_inputs.append(head_input)
        return torch.stack(head_inputs)

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        if not self._unrolling.mix_hidden_states:
            return super().loss(batch, progress, counts)
        outputs = self._unroll_mixed(self.model, batch, self.steps(progress))
        if counts is None:
            counts = self.counts(batch, progress)
        return self._lined_up_loss(batch, outputs, counts, ahead=False)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _unroll_mixed(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        """`unroll` for `mix_hidden_states`.

        Each step is an ordinary causal pass, some of whose inputs are the last step's outputs.
        """
        embed = model.embedding(self._target.embed)
        embeds = embed(batch.next_tokens[batch.own]).float()
        state = model.mix(batch.features.aux_states[batch.own].float())
        scored = batch.own_of(batch.scored) - batch.own.start
        head_inputs = []
        for step in range(steps):
            attend = UnrolledAttend(batch, model.config.head_rope)
            next_state, head_input = model(_at_step(model, attend, 0), embeds, state)
            head_inputs.append(take(head_input, scored))
            if step + 1 < steps:
                state = mix_states(state, next_state, batch, step)
        return torch.stack(head_inputs)

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        if self._basis is not None:
            teacher = teacher @ self._basis
        return super()._feature_loss(states, teacher, weights)


def _at_step(model: Eagle3, attend: UnrolledAttend, step: int) -> Attend:
    """The attention of one step of the unrolling, with the model's scaling of its queries."""
    return with_scaled_queries(attend, model.config.query_scaling, attend.positions(step))


def _principal_directions(matrix: Tensor, count: int) -> Tensor:
    """[H, count]: the orthonormal directions that keep the most of the rows of `matrix` [N, H].

    Columns past the first H are zero.
    """
    eigenvectors = torch.linalg.eigh(matrix.T @ matrix).eigenvectors  # by ascending eigenvalue
    directions = eigenvectors.flip(1)[:, :count]
    return F.pad(directions, (0, count - directions.shape[1]))
