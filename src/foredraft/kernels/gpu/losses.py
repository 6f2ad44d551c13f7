"""A distillation loss and its gradient in one kernel, which stores no probabilities.

With the drafter's distribution q and the target's p, every loss has the gradient

    pull * (q - goal) - push * q * ([q < p] - below)

The first term is that of a cross-entropy, whose goal is p or one token. The second is that of the
acceptance, sum(min(q, p)), where `below` is the sum of q over the tokens with q < p.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels import torch_losses
from foredraft.kernels.gpu import launcher
from foredraft.kernels.torch_losses import Distillation, TokenLosses

_LOGITS_PER_STEP = 2048
_WARPS = 8
_LK_ETA = tl.constexpr(torch_losses.LK_ETA)
_MIN_ACCEPTANCE = tl.constexpr(torch_losses.MIN_ACCEPTANCE)
_NO_LOGIT = tl.constexpr(-1e30)  # stands for -inf, which would make 0 * log(0) a NaN


def token_losses(logits: Tensor, teacher: Tensor, labels: Tensor, how: Distillation) -> TokenLosses:
    losses, label_probs, acceptance = _FusedLoss.apply(logits, teacher, labels, how)
    return TokenLosses(losses, label_probs, acceptance if how.needs_acceptance else None)


class _FusedLoss(torch.autograd.Function):
    """Keeps each loss's gradient, in the logits' dtype, which the backward pass only scales."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, teacher: Tensor, labels: Tensor, how: Distillation
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits = logits.contiguous()
        shape = logits.shape[:-1]
        gradients = torch.empty_like(logits)
        losses = logits.new_empty(shape, dtype=torch.float32)
        label_probs = torch.empty_like(losses)
        acceptance = torch.empty_like(losses)
        launcher.launch(
            token_losses_kernel,
            (shape.numel(),),
            logits=logits,
            teacher=teacher.contiguous(),
            labels=labels.expand(teacher.shape[:-1]).contiguous(),
            gradients=gradients,
            losses=losses,
            label_probs=label_probs,
            acceptances=acceptance,
            num_teacher_rows=teacher.shape[:-1].numel(),
            sharpness=float(how.sharpness),
            LOSS=how.loss,
            OVERLAPS=how.needs_acceptance or how.loss in ("lk-alpha", "lk-lambda"),
            VOCABULARY=logits.shape[-1],
            LOGITS=_LOGITS_PER_STEP,
            num_warps=_WARPS,
        )
        ctx.save_for_backward(gradients)
        ctx.mark_non_differentiable(label_probs, acceptance)
        return losses, label_probs, acceptance

    @staticmethod
    def backward(ctx: Any, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        return gradients.mul_(weights[..., None]), None, None, None


@triton.jit
def _load(row: tl.tensor, ids: tl.tensor, scale: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Logits in fp32."""
    values = tl.load(row + ids, mask=ids < VOCABULARY, other=0.0).to(tl.float32) * scale
    return tl.where((ids >= VOCABULARY) | (values < _NO_LOGIT), _NO_LOGIT, values)


@triton.jit
def _log_sum_exp(
    row: tl.tensor, scale: tl.tensor, VOCABULARY: tl.constexpr, LOGITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's log-sum-exp, and the first of its greatest logits' tokens."""
    peak = tl.full((), _NO_LOGIT, tl.float32)
    total = tl.full((), 0, tl.float32)
    best = tl.full((), 0, tl.int32)
    for first in range(0, VOCABULARY, LOGITS):
        values = _load(row, first + tl.arange(0, LOGITS), scale, VOCABULARY)
        greatest, column = tl.max(values, 0, return_indices=True)
        best = tl.where(greatest > peak, first + column, best)
        new_peak = tl.maximum(peak, greatest)
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak), 0)
        peak = new_peak
    return peak + tl.log(total), best


@triton.jit(do_not_specialize=["num_teacher_rows"])
def token_losses_kernel(
    logits: tl.tensor,
    teacher: tl.tensor,
    labels: tl.tensor,
    gradients: tl.tensor,
    losses: tl.tensor,
    label_probs: tl.tensor,
    acceptances: tl.tensor,
    num_teacher_rows: tl.tensor,
    sharpness: tl.tensor,
    LOSS: tl.constexpr,
    OVERLAPS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LOGITS: tl.constexpr,
) -> None:
    """One program for each token. It reads both rows twice, or three times if it `OVERLAPS`."""
    token = tl.program_id(0).to(tl.int64)
    own = logits + token * VOCABULARY
    theirs = teacher + token % num_teacher_rows * VOCABULARY
    own_shift, _ = _log_sum_exp(own, 1.0, VOCABULARY, LOGITS)
    their_shift, their_best = _log_sum_exp(theirs, sharpness, VOCABULARY, LOGITS)

    label = tl.load(labels + token % num_teacher_rows).to(tl.int32)
    label_log_prob = tl.load(own + tl.maximum(label, 0)).to(tl.float32) - own_shift
    tl.store(label_probs + token, tl.where(label >= 0, tl.exp(label_log_prob), 0.0))

    overlaps = tl.zeros((LOGITS,), tl.float32)
    belows = tl.zeros((LOGITS,), tl.float32)
    if OVERLAPS:
        for first in range(0, VOCABULARY, LOGITS):
            ids = first + tl.arange(0, LOGITS)
            q = tl.exp(_load(own, ids, 1.0, VOCABULARY) - own_shift)
            p = tl.exp(_load(theirs, ids, sharpness, VOCABULARY) - their_shift)
            overlaps += tl.minimum(q, p)
            belows += tl.where(q < p, q, 0.0)
    acceptance = tl.sum(overlaps, 0)
    below = tl.sum(belows, 0)
    tl.store(acceptances + token, acceptance)

    # The loss is `rest` plus `pull` times the cross-entropy, or times the KL for "lk-lambda".
    pull, push, rest = 1.0, 0.0, 0.0
    if LOSS == "hard":
        pull = tl.where(label >= 0, 1.0, 0.0)
    elif LOSS == "argmax":
        label = their_best
    elif LOSS == "lk-alpha":
        pull = 0.0
        push = tl.where(acceptance < _MIN_ACCEPTANCE, 0.0, 1 / acceptance)
        rest = -tl.log(tl.maximum(acceptance, _MIN_ACCEPTANCE))
    elif LOSS == "lk-lambda":
        pull = tl.exp(-acceptance * _LK_ETA)
        push = 1 - pull
        rest = push * (1 - acceptance)

    terms = tl.zeros((LOGITS,), tl.float32)
    for first in range(0, VOCABULARY, LOGITS):
        ids = first + tl.arange(0, LOGITS)
        log_q = _load(own, ids, 1.0, VOCABULARY) - own_shift
        log_p = _load(theirs, ids, sharpness, VOCABULARY) - their_shift
        q = tl.exp(log_q)
        p = tl.exp(log_p)
        goal = p
        if LOSS == "hard" or LOSS == "argmax":
            goal = tl.where(ids == label, 1.0, 0.0)
        terms -= goal * log_q
        if LOSS == "lk-lambda":
            terms += p * log_p
        gradient = pull * (q - goal) - push * q * (tl.where(q < p, 1.0, 0.0) - below)
        tl.store(gradients + token * VOCABULARY + ids, gradient, mask=ids < VOCABULARY)
    tl.store(losses + token, rest + pull * tl.sum(terms, 0))
