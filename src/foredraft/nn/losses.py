"""Distillation without ever holding a batch's tokens x vocabulary."""

from typing import Any

import torch
from torch import Tensor


def distill(
    states: Tensor,
    weights: Tensor,
    teacher: Tensor,
    head: Tensor,
    sharpness: float = 1.0,
    chunk_logits: int | None = None,
) -> Tensor:
    """The weighted sum of soft cross-entropies between a student and a teacher that share a head.

    `states` is [K, T, H] and `weights` [K, T]: K attempts at each row of `teacher` [T, H]. The
    teacher's logits are multiplied by `sharpness`. `head` [V, H] is frozen.
    """
    # A chunk should stay in a CPU's cache, but fill a GPU.
    chunk_logits = chunk_logits or (1 << 20 if states.is_cpu else 1 << 26)
    rows = max(1, chunk_logits // len(head))
    return _Distill.apply(states, weights, teacher * sharpness, head, rows)


class _Distill(torch.autograd.Function):
    """The gradient is found chunk by chunk along with the loss, so no logits are kept for later."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weights: Tensor, teacher: Tensor, head: Tensor, rows: int
    ) -> Tensor:
        total, gradient = states.new_zeros(()), torch.empty_like(states)
        for start in range(0, len(teacher), rows):
            chunk = slice(start, start + rows)
            wanted = (teacher[chunk] @ head.T).softmax(-1)
            for attempt, weight in enumerate(weights[:, chunk]):
                log_probs = (states[attempt, chunk] @ head.T).log_softmax(-1)
                total -= torch.linalg.vecdot(wanted, log_probs) @ weight
                gradient[attempt, chunk] = log_probs.exp_().sub_(wanted) @ head * weight[:, None]
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * scale, None, None, None, None
