"""The one place where a Triton kernel is launched.

Callers write `launcher.launch`, so that tests can interpret the kernels and benchmarks count them.
"""

from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import first_line

Grid = tuple[int, ...]


class KernelFailure(Exception):
    """A kernel did not compile or start, and so has written nothing."""


def launch(kernel: Any, grid: Grid, **arguments: Any) -> None:
    """Run the kernel on the device of its tensors. `arguments` may include compiler options."""
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    try:
        with torch.cuda.device(device):
            kernel[grid](**arguments)
    except Exception as error:  # the compiler, ptxas, the C compiler and the driver share no type
        reason = getattr(error, "error_message", None) or first_line(error)
        raise KernelFailure(f"{kernel.__name__}: {reason}") from error


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds `size`, since a Triton block has no other sizes."""
    return max(least, 1 << (size - 1).bit_length())
