"""Training-time test: the drafter is unrolled on its own states, as decoding will run it.

At step k, row t reads token t+k+1 (the true one) and its own state from step k-1, and is taught the
target's distribution at t+k+1.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from foredraft.core.options import Options
from foredraft.core.span import Batch
from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.methods.eagle3.model import Eagle3
from foredraft.nn.losses import distill
from foredraft.nn.unroll import UnrolledAttend
from foredraft.targets.interface import Ends


class Objective(Options):
    ttt_steps: int = Field(3, ge=1, le=16)
    """Training-time-test steps: how deep the drafter is unrolled."""
    ttt_start: float = Field(0.6, ge=0, lt=1)
    """Share of the run that trains only the first step, which is several times cheaper."""
    loss_decay: float = Field(0.8, gt=0, le=1)
    """Step k's loss is weighted by this to the power k."""
    feature_loss: float = Field(4.0, ge=0)
    """Weight of a smooth-L1 term toward the target's final state. It helps most on little data."""
    teacher_sharpness: float = Field(1.5, gt=0, le=100)
    """The target's logits are multiplied by this to make the soft labels."""


class Eagle3Student:
    def __init__(
        self, config: Eagle3Config, vocabulary: Tensor, target: Ends, objective: Objective
    ) -> None:
        self.model = Eagle3(config).to(target.kernels.device)
        self.vocabulary = vocabulary.to(target.kernels.device)
        self._target, self._objective = target, objective
        # With the target's own head, frozen, there is no vocabulary matrix to learn.
        self._head = target.head(self.vocabulary)
        self.model.lm_head.weight.requires_grad_(False).data = self._head.weight
        self.model.norm.weight.data.copy_(_norm_gain(target))

    def unroll(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        """The head's input at each step, [steps, scored rows, H]."""
        attend, scored = UnrolledAttend(batch, model.config.rope), batch.scored
        embeds = self._target.embed(batch.next_tokens).float()
        state, normed = model(attend, embeds, model.mix(batch.features.taps))
        state, outputs, embeds = state[scored], [normed[scored]], embeds[scored]
        for step in range(1, steps):
            # A row that runs off its conversation's end reads a stranger's token. No other row
            # sees the result, and it is never scored.
            state, normed = model(attend, embeds.roll(-step, 0), state)
            outputs.append(normed)
        return torch.stack(outputs)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        objective = self._objective
        steps = objective.ttt_steps if progress >= objective.ttt_start else 1
        outputs = self.unroll(self.model, batch, steps)

        # Line the steps up under the teacher's rows, so that its logits are computed once.
        teacher = batch.features.final[batch.scored]
        states = torch.stack([output.roll(step + 1, 0) for step, output in enumerate(outputs)])
        step = torch.arange(steps, device=states.device)[:, None]
        valid = batch.answer_offsets > step
        weights = valid * objective.loss_decay**step / valid.sum(1, keepdim=True).clamp(min=1)

        loss = distill(states, weights, teacher, self._head, objective.teacher_sharpness)
        if objective.feature_loss:
            scale = (teacher.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
            wanted = (teacher * scale).expand_as(states)
            errors = F.smooth_l1_loss(states * scale, wanted, reduction="none").mean(-1)
            loss = loss + objective.feature_loss * (errors * weights).sum()
        return loss

    @torch.no_grad()
    def replay(self, batch: Batch, depth: int) -> Tensor:
        model = copy.deepcopy(self.model)
        for parameter in model.parameters():
            parameter.copy_(parameter.to(self._target.dtype))
        outputs = self.unroll(model, batch, depth)
        columns = [model.lm_head(rows).argmax(-1) for rows in outputs.flatten(0, 1).split(256)]
        return self.vocabulary[torch.cat(columns)].view(depth, -1)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        spec, dtype = self._target.spec, self._target.dtype
        return (
            formats.write_config(self.model.config, spec, dtype),
            formats.write_tensors(self.model, self.vocabulary, spec, dtype),
        )


@torch.no_grad()
def _norm_gain(target: Ends) -> Tensor:
    """What the final norm multiplies each dimension by, be it `w`, `1 + w` or a LayerNorm's."""
    signs = (-1.0) ** torch.arange(target.spec.shape.width, device=target.kernels.device)
    up, down = target.final_norm(torch.stack([signs, -signs])).float()
    return (up - down) / 2 * signs
