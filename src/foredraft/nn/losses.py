"""Distillation without ever holding a batch's tokens x vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Literal["kl", "argmax", "hard", "lk-alpha", "lk-lambda"]

_LK_ETA = 3.0
_FULL_SPEED = 128  # rows, below which a matmul waits for its weights
_TILE = 1024  # rows of a head


@dataclass(frozen=True)
class Head:
    """Some rows of a target's head, with all that the target does to their logits."""

    weight: Tensor  # [V, H] fp32, the logit scale included
    bias: Tensor | None = None  # [V], before the cap
    cap: float | None = None
    offset: Tensor | None = None  # [V], after the cap

    @property
    def plain(self) -> bool:
        return self.bias is None and self.offset is None and not self.cap

    def __call__(self, final: Tensor) -> Tensor:
        logits = F.linear(final, self.weight, self.bias)
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits if self.offset is None else logits + self.offset


def compare(
    kind: Loss, logits: Tensor, teacher: Tensor, sharpness: float, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From both sides' logits: the losses, and the two distributions that `token_losses` takes."""
    log_probs, wanted = logits.float().log_softmax(-1), (teacher.float() * sharpness).softmax(-1)
    return token_losses(kind, log_probs, wanted, labels), log_probs, wanted


def token_losses(kind: Loss, log_probs: Tensor, wanted: Tensor, labels: Tensor) -> Tensor:
    """[...] from the student's `log_probs` and the teacher's `wanted`, both [..., V].

    `labels` [...] are the true tokens' columns; one outside the vocabulary is -1, and is free.
    """
    if kind in ("hard", "argmax"):
        labels = (labels if kind == "hard" else wanted.argmax(-1)).expand(log_probs.shape[:-1])
        return -log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)
    if kind == "lk-alpha":
        return -overlap(log_probs, wanted).clamp(min=1e-5).log()
    # The cross-entropy, which is the forward KL plus a constant.
    crossed = -(wanted * log_probs).sum(-1)
    if kind == "kl":
        return crossed
    alpha = overlap(log_probs, wanted)
    share = (-_LK_ETA * alpha.detach()).exp()
    return share * (crossed + wanted.xlogy(wanted).sum(-1)) + (1 - share) * (1 - alpha)


def overlap(log_probs: Tensor, wanted: Tensor) -> Tensor:
    """The chance that rejection sampling accepts the student's sample."""
    return log_probs.exp().minimum(wanted).sum(-1)


def chunk_size(device: torch.device) -> int:
    """In logits. A chunk should stay in a CPU's cache, but fill a GPU."""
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
    size = max(1, chunk_size(states.device) // (vocabulary * len(states)))
    total = states.new_zeros((), dtype=torch.float32)
    gradients = [torch.zeros_like(x) for x in (states, *parameters)]
    for start in range(0, states.shape[1], size):
        rows = slice(start, start + size)
        chunk = states[:, rows].detach().contiguous().requires_grad_()  # one matmul, not K
        with torch.enable_grad():
            loss = loss_of(chunk, rows)
        found = torch.autograd.grad(loss, [chunk, *parameters], materialize_grads=True)
        for gradient, part in zip([gradients[0][:, rows], *gradients[1:]], found, strict=True):
            gradient += part
        total += loss.detach()
    return _Known.apply(total, gradients, states, *parameters)


def wants_tiles(vocabulary: int, device: torch.device) -> bool:
    """Whether `chunked` could take only a few rows at a time."""
    return chunk_size(device) < _FULL_SPEED * vocabulary


def tiled_cross_entropy(states: Tensor, teacher: Tensor, head: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the "kl" loss, where both sides go through one frozen `head` [V, H].

    `states` is [K, R, H], `teacher` [R, H] and `weights` [K, R]. The gradient is the difference
    between the head's mean rows under the two distributions, and those add up tile by tile.
    """
    with torch.no_grad():
        rows = torch.cat([teacher[None], states]).float()
        parts = rows.flatten(0, 1).split(chunk_size(rows.device) // (2 * _TILE))
        totals, means = zip(*(_mean_rows(part, head) for part in parts), strict=True)
        total, mean = torch.cat(totals).view(rows.shape[:2]), torch.cat(means).view(rows.shape)
        losses = total[1:] - (rows[1:] * mean[0]).sum(-1)
        gradient = ((mean[1:] - mean[0]) * weights[..., None]).to(states.dtype)
    return _Known.apply((losses * weights).sum(), [gradient], states)


def _mean_rows(states: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """Each state's log-sum-exp [N] and its softmax's mean row [N, H], for the centred head."""
    centre = head.mean(0)  # it changes no softmax, and would swamp 16-bit sums
    peak = states.new_full((len(states), 1), -torch.inf)
    total, mean = torch.zeros_like(peak), torch.zeros_like(states)
    for tile in head.split(_TILE):
        tile = tile - centre
        logits = F.linear(states, tile).float()
        higher = peak.maximum(logits.amax(1, keepdim=True))
        shares, fade, peak = logits.sub_(higher).exp_(), (peak - higher).exp(), higher
        total = total * fade + shares.sum(1, keepdim=True)
        mean.mul_(fade).add_(shares @ tile)
    return (peak + total.log())[:, 0], mean / total


class _Known(torch.autograd.Function):
    """A value whose gradient for each input is known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.gradients)
