"""Each token's distillation loss, from the drafter's logits and the target's, in plain PyTorch."""

from typing import Literal, NamedTuple

from torch import Tensor

Loss = Literal["kl", "argmax", "hard", "lk-alpha", "lk-lambda"]

LK_ETA = 3.0  # how fast "lk-lambda" moves from KL to total variation as acceptance rises
MIN_ACCEPTANCE = 1e-5  # keeps the logarithm of "lk-alpha" finite


class Distillation(NamedTuple):
    """How a drafter's logits are compared with the target's."""

    loss: Loss
    sharpness: float  # the inverse of the target's temperature
    needs_acceptance: bool = False  # whether to fill in `TokenLosses.acceptance`


class TokenLosses(NamedTuple):
    """Every field is [K, T] fp32. Only the losses have a gradient."""

    losses: Tensor
    label_probs: Tensor  # the drafter's probability of the true token
    acceptance: Tensor | None  # the probability that rejection sampling accepts its sample


def token_losses(logits: Tensor, teacher: Tensor, labels: Tensor, how: Distillation) -> TokenLosses:
    log_probs = logits.float().log_softmax(-1)
    wanted = (teacher.float() * how.sharpness).softmax(-1)
    label_log_probs = _at_labels(log_probs.detach(), labels)
    return TokenLosses(
        losses=_losses(how.loss, log_probs, wanted, labels),
        label_probs=label_log_probs.exp().masked_fill(labels < 0, 0),
        acceptance=_overlap(log_probs.detach(), wanted) if how.needs_acceptance else None,
    )


def _losses(loss: Loss, log_probs: Tensor, wanted: Tensor, labels: Tensor) -> Tensor:
    """From the drafter's `log_probs` and the target's probabilities, `wanted`."""
    if loss == "hard":
        return -_at_labels(log_probs, labels).masked_fill(labels < 0, 0)
    if loss == "argmax":
        return -_at_labels(log_probs, wanted.argmax(-1))
    if loss == "lk-alpha":
        return -_overlap(log_probs, wanted).clamp(min=MIN_ACCEPTANCE).log()
    cross_entropy = -(wanted * log_probs).sum(-1)  # the forward KL plus a constant
    if loss == "kl":
        return cross_entropy
    acceptance = _overlap(log_probs, wanted)
    kl_weight = (-LK_ETA * acceptance.detach()).exp()
    kl = cross_entropy + wanted.xlogy(wanted).sum(-1)
    return kl_weight * kl + (1 - kl_weight) * (1 - acceptance)


def _at_labels(log_probs: Tensor, labels: Tensor) -> Tensor:
    """A label of -1 reads column 0."""
    columns = labels.clamp(min=0).expand(log_probs.shape[:-1])
    return log_probs.gather(-1, columns[..., None])[..., 0]


def _overlap(log_probs: Tensor, wanted: Tensor) -> Tensor:
    return log_probs.exp().minimum(wanted).sum(-1)
