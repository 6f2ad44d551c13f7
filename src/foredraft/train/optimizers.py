"""The optimisers, and the learning rate's schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from foredraft.train.options import TrainingConfig

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # Muon's Newton-Schulz coefficients


def learning_rate_scale(options: TrainingConfig, step: int, progress: float) -> float:
    warm = max((step + 1) / options.warmup_steps, 10 * progress)
    falling = {
        "hold": 2 * (1 - progress),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }
    return min(1.0, warm, max(0.02, falling[options.schedule]))


def make_optimizers(
    parameters: dict[str, nn.Parameter], options: TrainingConfig, half: bool
) -> list[torch.optim.Optimizer]:
    """`half` says that Muon may iterate in bf16."""
    hidden, matrices, vectors = (list[nn.Parameter]() for _ in range(3))
    for name, parameter in parameters.items():
        ends = any(word in name for word in ("head", "embed"))
        muon = options.optimizer == "muon" and parameter.ndim == 2 and not ends
        (hidden if muon else matrices if parameter.ndim > 1 else vectors).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": options.weight_decay},
        {"params": vectors},
    ]
    groups = [group for group in groups if group["params"]]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    return [adam, Muon(hidden, options.weight_decay, half)] if hidden else [adam]


class Muon(torch.optim.Optimizer):
    """PyTorch's own always iterates in bf16, which most CPUs run hundreds of times slower."""

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float, half: bool) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = torch.bfloat16 if half else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            state, gradient = self.state[parameter], parameter.grad
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            update = _orthogonal(whole(ahead).to(self._dtype)).float()
            # Sized like AdamW's updates, so that one rate serves both.
            rate = group["lr"] * 0.2 * max(parameter.shape) ** 0.5
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(placed_like(parameter, update), alpha=rate)


def _orthogonal(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x, (a, b, c) = matrix / matrix.norm().clamp(min=1e-7), _QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(other: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank has whole."""
    if not isinstance(other, DTensor):
        return tensor.to(other.device)
    return distribute_tensor(
        tensor.contiguous(), other.device_mesh, other.placements, src_data_rank=None
    )
