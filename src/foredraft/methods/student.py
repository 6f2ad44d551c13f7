"""Training that the methods share: how guesses line up with the target, and what they cost.

Step k of scored row t has seen the true tokens up to t+k+1 at most, and guesses token t+k+2. So it
is taught the target's distribution at row t+k+1.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.core.options import Options
from foredraft.core.span import Batch
from foredraft.nn.losses import Loss, chunked, token_losses
from foredraft.nn.weights import checkpoint_tensors
from foredraft.targets.interface import Ends, TargetSpec


class Objective(Options):
    draft_vocab_size: int | None = Field(None, ge=1)
    """How many of the answers' commonest tokens it can guess. Default: by the target's size."""
    loss: Loss = "kl"
    """Forward KL; cross-entropy on the target's best token, or on the stored one; an LK loss."""
    loss_decay: float = Field(0.8, gt=0, le=1)
    """The loss of a guess at depth k + 1 is weighted by this to the power k."""
    feature_loss: float = Field(4.0, ge=0)
    """Weight of a smooth-L1 term toward the target's final state. It helps most on little data."""
    teacher_sharpness: float = Field(1.5, gt=0, le=100)
    """The target's logits are multiplied by this to make the soft labels."""

    def check_vocabulary(self, spec: TargetSpec) -> None:
        if (self.draft_vocab_size or 0) > spec.vocabulary:
            raise ForedraftError(
                f"--draft-vocab-size {self.draft_vocab_size} exceeds the target's vocabulary; "
                f"give at most {spec.vocabulary}"
            )

    def vocabulary(self, spec: TargetSpec, token_counts: Tensor) -> Tensor:
        # The head should cost about as much as a layer, so narrow drafters get a short one.
        usual = 8192 if spec.shape.width < 2048 else 32000
        # Ties, as among unseen tokens, go to low ids, which tokenizers give to common tokens.
        commonest = token_counts.sort(descending=True, stable=True).indices
        return commonest[: self.draft_vocab_size or usual].sort().values


class Unrolling(Objective):
    """For drafters that read their own states."""

    ttt_steps: int = Field(3, ge=1, le=16)
    """Training-time-test steps: how deep the drafter is unrolled."""
    ttt_start: float = Field(0.6, ge=0, lt=1)
    """Share of the run that trains only the first step, which is several times cheaper."""

    def steps(self, progress: float) -> int:
        return self.ttt_steps if progress >= self.ttt_start else 1


class StepStudent:
    max_depth: int | None = None
    pretrained = False

    def __init__(self, model: Any, vocabulary: Tensor, target: Ends, objective: Objective) -> None:
        device = target.kernels.device
        self.model, self.vocabulary = model.to(device), vocabulary.to(device)
        self._target, self._objective = target, objective
        self._head = target.head(self.vocabulary)
        self._columns = torch.full((target.spec.vocabulary + 1,), -1, device=device)
        self._columns[self.vocabulary] = torch.arange(len(vocabulary), device=device)

    def unroll(self, model: Any, batch: Batch, steps: int) -> Tensor:
        """The head's input at each step, [steps, scored rows, H]."""
        raise NotImplementedError

    def steps(self, progress: float) -> int:
        raise NotImplementedError

    def project(self, model: Any, states: Tensor, previous: Tensor) -> Tensor:
        """[K, R, H] -> [K, R, Vd]. `previous` [K, R] is the token before each one guessed."""
        return self._head(states) if model.lm_head is None else model.lm_head(states)

    def head_parameters(self) -> list[Tensor]:
        """The trained ones that `project` reads."""
        return []

    def logits(self, model: Any, batch: Batch, steps: int, rows: int = 256) -> Iterator[Tensor]:
        """[steps, rows, Vd] at a time: what decoding would compute along the true text."""
        states, tokens = self.unroll(model, batch, steps), batch.next_tokens[batch.scored]
        previous = torch.stack([tokens.roll(-step) for step in range(steps)])
        for chunk in zip(states.split(rows, 1), previous.split(rows, 1), strict=True):
            yield self.project(model, *chunk)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        return self._lined_up_loss(batch, self.unroll(self.model, batch, self.steps(progress)))

    @torch.no_grad()
    def replay(self, batch: Batch, depth: int) -> Tensor:
        model = copy.deepcopy(self.model)
        for parameter in model.parameters():
            parameter.copy_(parameter.to(self._target.dtype))
        columns = [logits.argmax(-1) for logits in self.logits(model, batch, depth)]
        return self.vocabulary[torch.cat(columns, dim=1)]

    def _lined_up_loss(self, batch: Batch, outputs: Tensor) -> Tensor:
        # Line the steps up under the teacher's rows, so that its logits are computed once.
        teacher, tokens = batch.features.final[batch.scored], batch.next_tokens[batch.scored]
        states = torch.stack([output.roll(step + 1, 0) for step, output in enumerate(outputs)])
        step = torch.arange(len(states), device=states.device)[:, None]
        valid = batch.answer_offsets > step
        weights = valid * self._objective.loss_decay**step / valid.sum(1, keepdim=True).clamp(min=1)
        return self._distil(
            states,
            teacher[None],
            tokens[None],
            tokens.roll(1).expand(len(states), -1),
            lambda losses, rows, *_: (losses * weights[:, rows]).sum(),
        ) + self._feature_loss(states, teacher, weights)

    def _distil(
        self,
        states: Tensor,
        teacher: Tensor,
        tokens: Tensor,
        previous: Tensor,
        total: Callable[..., Tensor],
    ) -> Tensor:
        """`states` [K, R, H] guess `tokens`, which the target drew from its final state `teacher`.

        Those two may have one plane for all K. `total` sums a chunk, given its losses, its rows,
        its states, the log-probabilities, the teacher's probabilities and the tokens' columns.
        """
        objective = self._objective
        labels = self._columns[tokens.clamp(max=len(self._columns) - 1)]

        def loss_of(chunk: Tensor, rows: slice) -> Tensor:
            wanted = self._head(teacher[:, rows]).mul_(objective.teacher_sharpness).softmax(-1)
            log_probs = self.project(self.model, chunk, previous[:, rows]).log_softmax(-1)
            losses = token_losses(objective.loss, log_probs, wanted, labels[:, rows])
            return total(losses, rows, chunk, log_probs, wanted, labels[:, rows])

        return chunked(loss_of, states, self.head_parameters(), len(self.vocabulary))

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        if not self._objective.feature_loss:
            return 0.0
        scale = (teacher.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
        wanted = (teacher * scale).expand_as(states)
        errors = F.smooth_l1_loss(states * scale, wanted, reduction="none").mean(-1)
        return self._objective.feature_loss * (errors * weights).sum()

    def _borrow_head(self, head: nn.Module | None) -> None:
        """With the target's own rows, frozen, there is no vocabulary matrix to learn."""
        if head is not None:
            head.requires_grad_(False).get_parameter("weight").data = self._head.weight

    def _tensors(self) -> dict[str, Tensor]:
        """The weights to save, in the target's precision. Buffers keep their own."""
        buffers = {buffer.data_ptr() for buffer in self.model.buffers()}
        return {
            name: t.to("cpu", t.dtype if t.data_ptr() in buffers else self._target.dtype, copy=True)
            for name, t in checkpoint_tensors(self.model).items()
        }


@torch.no_grad()
def norm_gain(target: Ends) -> Tensor:
    """What the final norm multiplies each dimension by, be it `w`, `1 + w` or a LayerNorm's."""
    signs = (-1.0) ** torch.arange(target.spec.end_widths[1], device=target.kernels.device)
    up, down = target.final_norm(torch.stack([signs, -signs])).float()
    return (up - down) / 2 * signs


def require_one_width(spec: TargetSpec, method: str) -> None:
    if set(spec.end_widths) != {spec.shape.width}:
        raise ForedraftError(
            f"the embedding or head of {spec.name} is not as wide as its layers, which {method} "
            "needs; use the default method"
        )
