"""Training-time test: the drafter is unrolled on its own states, as decoding will run it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.span import Batch
from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.methods.eagle3.mixing import mix_states
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.student import StepStudent, Unrolling, norm_gain
from foredraft.nn.unroll import UnrolledAttend
from foredraft.targets.interface import Ends


class Eagle3Student(StepStudent):
    def __init__(
        self,
        config: Eagle3Config,
        vocabulary: Tensor,
        target: Ends,
        objective: Unrolling,
        mixes: bool,
    ) -> None:
        super().__init__(Eagle3(config), vocabulary, target, objective)
        self._unrolling, self._mixes = objective, mixes
        self._generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        model, width, gain = self.model, config.shape.width, norm_gain(target)
        self._basis = None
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

    def steps(self, progress: float) -> int:
        return self._unrolling.steps(progress)

    def head_parameters(self) -> list[Tensor]:
        return [] if self._basis is None else [self.model.lm_head.weight]

    def unroll(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        attend, scored = UnrolledAttend(batch, model.config.head_rope), batch.scored
        embeds = model.embedding(self._target.embed)(batch.next_tokens).float()
        state, normed = model(attend, embeds, model.mix(batch.features.taps))
        state, outputs, embeds = state[scored], [normed[scored]], embeds[scored]
        for step in range(1, steps):
            # A row that runs off its conversation's end reads a stranger's token. No other row
            # sees the result, and it is never scored.
            state, normed = model(attend, embeds.roll(-step, 0), state)
            outputs.append(normed)
        return torch.stack(outputs)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        unroll = self._unroll_mixed if self._mixes else self.unroll
        return self._lined_up_loss(batch, unroll(self.model, batch, self.steps(progress)))

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return formats.write(self.model.config, self._tensors(), self.vocabulary, self._target)

    def _unroll_mixed(self, model: Eagle3, batch: Batch, steps: int) -> Tensor:
        """Each step is a plain causal pass, some of whose inputs are the last step's outputs."""
        embeds = model.embedding(self._target.embed)(batch.next_tokens).float()
        state, outputs = model.mix(batch.features.taps), []
        for step in range(steps):
            output, normed = model(UnrolledAttend(batch, model.config.head_rope), embeds, state)
            # Every step guesses the same tokens here, so undo the shift that lines up a deeper one.
            outputs.append(normed[batch.scored].roll(-step, 0))
            if step + 1 < steps:
                state = mix_states(state, output, batch, step, self._generator)
        return torch.stack(outputs)

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        teacher = teacher if self._basis is None else teacher @ self._basis
        return super()._feature_loss(states, teacher, weights)


def _main_directions(rows: Tensor, count: int) -> Tensor:
    """[H, count]: orthonormal directions that keep the most of `rows` [N, H]."""
    directions = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, :count]
    return F.pad(directions, (0, count - directions.shape[1]))
