"""Filling an HF model's skeleton from a GGUF file, a tensor at a time.

transformers' `gguf_file=` widens the whole model. Here quantised matrices go to the C kernels as
they are.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.progress import ReportProgress, ignore_progress
from foredraft.kernels.lazy import LazyWeight
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import Stored
from foredraft.targets.gguf.stored import GgufStored


def compute_buffers(skeleton: Any, device: torch.device) -> None:
    """Give a skeleton the constants that no file holds, such as RoPE's frequencies."""
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device=device)
        module._is_hf_initialized = False
    skeleton.initialize_weights()  # the parameters are on the meta device, and cost nothing


def assign_weights(
    skeleton: nn.Module,
    stored: Mapping[str, Stored],
    kernels: Kernels,
    report: ReportProgress = ignore_progress,
) -> None:
    """Give the skeleton those of its weights that are in `stored`. Tied ones stay tied."""
    placeholders = skeleton.state_dict(keep_vars=True)
    loaded: dict[Tensor, Any] = {}
    for index, (name, tensor) in enumerate(stored.items()):
        loaded[placeholders[name]] = _read_parameter(tensor, kernels)
        report((index + 1) / len(stored), "")
    for module in skeleton.modules():
        for tensors in (module._parameters, module._buffers):
            for name, placeholder in tensors.items():
                if placeholder in loaded:
                    tensors[name] = loaded[placeholder]


def _read_parameter(stored: Stored, kernels: Kernels) -> Tensor:
    cast = None
    if isinstance(stored, GgufStored):
        if kernels.reads_blocks and stored.keeps_blocks:
            return LazyWeight.packed(
                stored.read_matrices(), stored.shape, kernels, stored.transposed, stored.columns
            )
        cast = stored.cast
    values = stored.read().contiguous()
    if kernels.device.type != "cpu":
        values = kernels.place(values)
    elif cast:
        values = values.to(cast)
    return nn.Parameter(values, requires_grad=False)
