"""Distillation without ever holding a batch's tokens x vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Head:
    """Some rows of a target's head, with all that the target does to their logits."""

    weight: Tensor  # [V, H] fp32, the logit scale included
    bias: Tensor | None = None  # [V], before the cap
    cap: float | None = None
    offset: Tensor | None = None  # [V], after the cap

    def __call__(self, final: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(final, self.weight, self.bias)
        if self.cap:
            logits = logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits if self.offset is None else logits.add_(self.offset)


def distill(
    states: Tensor,
    weights: Tensor,
    teacher: Tensor,
    head: Head,
    sharpness: float = 1.0,
    chunk_logits: int | None = None,
) -> Tensor:
    """The weighted sum of soft cross-entropies between a student and a teacher that share a head.

    `states` is [K, T, H] and `weights` [K, T]: K attempts at each row of `teacher` [T, H]. The
    teacher's logits are multiplied by `sharpness`. The student has only the head's frozen matrix,
    since engines give a drafter no bias or cap.
    """
    # A chunk should stay in a CPU's cache, but fill a GPU.
    chunk_logits = chunk_logits or (1 << 20 if states.is_cpu else 1 << 26)
    rows = max(1, chunk_logits // len(head.weight))
    return _Distill.apply(states, weights, teacher, head, sharpness, rows)


class _Distill(torch.autograd.Function):
    """The gradient is found chunk by chunk along with the loss, so no logits are kept for later."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weights: Tensor,
        teacher: Tensor,
        head: Head,
        sharpness: float,
        rows: int,
    ) -> Tensor:
        total, gradient = states.new_zeros(()), torch.empty_like(states)
        matrix = head.weight
        for start in range(0, len(teacher), rows):
            chunk = slice(start, start + rows)
            wanted = head(teacher[chunk]).mul_(sharpness).softmax(-1)
            for attempt, weight in enumerate(weights[:, chunk]):
                log_probs = (states[attempt, chunk] @ matrix.T).log_softmax(-1)
                total -= torch.linalg.vecdot(wanted, log_probs) @ weight
                gradient[attempt, chunk] = log_probs.exp_().sub_(wanted) @ matrix * weight[:, None]
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * scale, None, None, None, None, None
