"""The optimisers, and the learning rate's schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.distributed.sharding import full_tensor, shard_like
from foredraft.train.options import TrainingConfig

_WARMUP_SPEED = 10  # the warm-up ends within a tenth of the run, however few steps that is
_MIN_RATE_SCALE = 0.02  # of the peak: no schedule decays below it
_ADAMW_BETAS = (0.9, 0.95)
_MUON_MOMENTUM = 0.95
_ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to it, so that one learning rate serves both
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def learning_rate_scale(options: TrainingConfig, step: int, progress: float) -> float:
    """The learning rate as a share of its peak. `progress` goes from 0 to 1 over the run."""
    warmup = max((step + 1) / options.warmup_steps, _WARMUP_SPEED * progress)
    decay = {
        "hold": 2 * (1 - progress),  # above 1, and so cut off, for the first half
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }[options.schedule]
    return min(1.0, warmup, max(_MIN_RATE_SCALE, decay))


def make_optimizers(
    parameters: dict[str, nn.Parameter], options: TrainingConfig, muon_in_bf16: bool
) -> list[torch.optim.Optimizer]:
    """AdamW, and Muon for the hidden layers' matrices if the options ask for it."""
    for_muon: list[nn.Parameter] = []
    matrices: list[nn.Parameter] = []
    vectors: list[nn.Parameter] = []
    for name, parameter in parameters.items():
        is_head_or_embedding = any(word in name for word in ("head", "embed", "codebook"))
        if options.optimizer == "muon" and parameter.ndim == 2 and not is_head_or_embedding:
            for_muon.append(parameter)
        elif parameter.ndim > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)

    groups: list[dict[str, Any]] = []
    if matrices:
        groups.append({"params": matrices, "weight_decay": options.weight_decay})
    if vectors:
        groups.append({"params": vectors})
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(groups, betas=_ADAMW_BETAS, weight_decay=0.0, fused=True)
    ]
    if for_muon:
        optimizers.append(Muon(for_muon, options.weight_decay, bf16=muon_in_bf16))
    return optimizers


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's update orthogonalised.

    `torch.optim.Muon` always orthogonalises in bf16, which most CPUs run hundreds of times slower.
    """

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float, bf16: bool) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].lerp_(parameter.grad, 1 - _MUON_MOMENTUM)
            nesterov = parameter.grad.lerp(state["momentum"], _MUON_MOMENTUM)
            update = _orthogonalize(full_tensor(nesterov).to(self._dtype)).float()
            rate = group["lr"] * _ADAMW_UPDATE_RMS * max(parameter.shape) ** 0.5
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(shard_like(parameter, update), alpha=rate)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move the singular values toward 1 by a quintic Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix is cheaper
        return _orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
