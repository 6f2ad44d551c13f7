"""Memory straight from the system, where a page costs nothing until it is touched."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


class Arena:
    """Memory on huge pages where the system has them: a pass then misses the TLB far less."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        if sys.platform != "linux":
            return torch.empty(count, dtype=dtype)
        size = count * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, 64 << 20) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype)


def untouched_zeros(*shape: int) -> Tensor:
    """For a cache: attention gives an unwritten entry no weight, but zero times NaN is NaN."""
    if not (count := math.prod(shape)):
        return torch.zeros(shape, dtype=torch.float32)
    region = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(region, dtype=torch.float32).view(shape)
