"""Tensors in anonymous memory maps, where a page costs nothing until it is touched."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MIN_REGION = 64 << 20  # bytes mapped at a time
_CACHE_LINE = 64


class Arena:
    """A bump allocator for weights, on huge pages if possible, for far fewer TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised vector of `count` elements."""
        if sys.platform != "linux":
            return torch.empty(count, dtype=dtype)
        size = count * dtype.itemsize
        if size > len(self._free):
            self._free = _map_huge_pages(max(size, _MIN_REGION))
        taken = self._free[:size]
        padding = -size % _CACHE_LINE
        self._free = self._free[size + padding :]
        return taken.view(dtype)


def _map_huge_pages(size: int) -> Tensor:
    """At least `size` bytes, which start at the boundary of a huge page."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    return memory[-memory.data_ptr() % _HUGE_PAGE :]


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written, for a KV cache.

    They must be zeros: attention gives an unwritten entry no weight, but zero times NaN is NaN.
    """
    count = math.prod(shape)
    if not count:  # a map cannot be empty
        return torch.zeros(shape, dtype=dtype)
    region = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(region, dtype=dtype).view(shape)
