"""Sending the host's tensors to a device without waiting for it.

On CUDA, both `tensor.to(device)` and indexing by a CPU tensor wait until all queued work is done.
"""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy from the host joins the device's queue."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()  # a copy from pageable memory may still wait
    return tensor.to(device, non_blocking=True)


def take(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """`tensor[rows]`, where the indices `rows` may be on the host."""
    if isinstance(rows, slice):
        return tensor[rows]
    return tensor[upload(rows, tensor.device)]
