"""Distillation losses, computed without ever holding a batch's [tokens, vocabulary] logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_EFFICIENT_ROWS = 128  # with fewer, a matmul is bound by reading its weights
_VOCABULARY_TILE = 1024  # rows of the head that `tiled_cross_entropy` takes at a time


@dataclass(frozen=True)
class Head:
    """The target's LM head for some or all of its vocabulary, with what it does to the logits."""

    weight: Tensor  # [V, H] fp32, the logit scale included
    bias: Tensor | None = None  # [V], before the cap
    cap: float | None = None  # logits become cap * tanh(logits / cap)
    offset: Tensor | None = None  # [V], after the cap

    @property
    def plain(self) -> bool:
        """Whether it is a matmul and nothing else."""
        return self.bias is None and self.offset is None and not self.cap

    def __call__(self, final: Tensor) -> Tensor:
        logits = F.linear(final, self.weight, self.bias)
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits if self.offset is None else logits + self.offset


def chunk_size(device: torch.device) -> int:
    """The logits to compute at once: few enough for a CPU's cache, or enough to fill a GPU."""
    return 1 << 21 if device.type == "cpu" else 1 << 26


def chunked(
    loss_of: Callable[[Tensor, slice], Tensor],
    states: Tensor,
    parameters: Sequence[Tensor],
    vocabulary: int,
) -> Tensor:
    """The sum of `loss_of(states[:, rows], rows)` over chunks of the rows of `states` [K, T, H].

    Each chunk's gradient is found at once, for the states and for the `parameters` that `loss_of`
    reads, so no logits are kept for later.
    """
    chunk_rows = max(1, chunk_size(states.device) // (vocabulary * len(states)))
    total = states.new_zeros((), dtype=torch.float32)
    states_grad = torch.zeros_like(states)
    parameter_grads = [torch.zeros_like(parameter) for parameter in parameters]
    for start in range(0, states.shape[1], chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk = states[:, rows].detach().contiguous().requires_grad_()  # one matmul, not K
        with torch.enable_grad():
            loss = loss_of(chunk, rows)
        chunk_grads = torch.autograd.grad(loss, [chunk, *parameters], materialize_grads=True)
        sums = [states_grad[:, rows], *parameter_grads]
        for grad_sum, chunk_grad in zip(sums, chunk_grads, strict=True):
            grad_sum += chunk_grad
        total += loss.detach()
    return _WithGradients.apply(total, [states_grad, *parameter_grads], states, *parameters)


def wants_tiles(vocabulary: int, device: torch.device) -> bool:
    """Whether the vocabulary is so large that `chunked` would take too few rows at a time."""
    return chunk_size(device) < _MIN_EFFICIENT_ROWS * vocabulary


def tiled_cross_entropy(states: Tensor, teacher: Tensor, head: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the "kl" loss, where both sides go through one frozen `head` [V, H].

    The drafter's `states` are [K, R, H], the target's, `teacher`, [R, H], and `weights` [K, R].
    Let m(x) be the mean of the head's rows under softmax(head @ x). A state s has the loss
    logsumexp(head @ s) - s . m(teacher), and the gradient m(s) - m(teacher). All of these add up
    over tiles of the vocabulary.
    """
    with torch.no_grad():
        both = torch.cat([teacher[None], states]).float()  # [1 + K, R, H]
        chunk_rows = chunk_size(both.device) // (2 * _VOCABULARY_TILE)
        results = [_online_softmax(chunk, head) for chunk in both.flatten(0, 1).split(chunk_rows)]
        log_sums = torch.cat([log_sum for log_sum, _ in results]).view(both.shape[:2])
        mean_rows = torch.cat([mean_row for _, mean_row in results]).view(both.shape)
        losses = log_sums[1:] - (both[1:] * mean_rows[0]).sum(-1)
        gradient = ((mean_rows[1:] - mean_rows[0]) * weights[..., None]).to(states.dtype)
    return _WithGradients.apply((losses * weights).sum(), [gradient], states)


def _online_softmax(states: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """Each state's log-sum-exp [N], and the head's mean row under its softmax [N, H].

    Both are for the head less its plain mean row, which changes no softmax and would swamp 16-bit
    sums.
    """
    centre = head.mean(0)
    running_max = states.new_full((len(states), 1), -torch.inf)
    exp_sum = torch.zeros_like(running_max)
    weighted_rows = torch.zeros_like(states)
    for tile in head.split(_VOCABULARY_TILE):
        tile = tile - centre
        logits = F.linear(states, tile).float()
        new_max = running_max.maximum(logits.amax(1, keepdim=True))
        exps = logits.sub_(new_max).exp_()
        rescale = (running_max - new_max).exp()
        exp_sum = exp_sum * rescale + exps.sum(1, keepdim=True)
        weighted_rows.mul_(rescale).add_(exps @ tile)
        running_max = new_max
    return (running_max + exp_sum.log())[:, 0], weighted_rows / exp_sum


class _WithGradients(torch.autograd.Function):
    """Puts a value into the autograd graph, given its gradient for each of the trailing inputs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.gradients)
