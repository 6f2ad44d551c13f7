"""Weights in the layout that the C matmul streams (Matrix in csrc/ops.h)."""

import contextlib
import mmap
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 16
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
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
            # Pages that are never touched cost nothing, so the unused tail is no waste.
            region = mmap.mmap(-1, max(size, 64 << 20) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype)


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [panels, inputs, PANEL], in the checkpoint's own precision
    bias: Tensor | None  # [panels * PANEL] fp32, in panel order
    inputs: int
    outputs: int
    gated: bool
    fields: tuple[int, int, int, int]  # the C struct


def pack(weight: Tensor, bias: Tensor | None, gated: bool, arena: Arena) -> Packed:
    outputs, inputs = len(weight) // (2 if gated else 1), weight.shape[1]
    columns = _in_panels(weight, gated)
    panels = arena.take(columns.numel(), weight.dtype).view(-1, inputs, PANEL)
    if weight.dtype == torch.bfloat16:
        # Columns j and j + 8 share a word, so one shift and one mask widen all sixteen.
        panels.view(-1, inputs, 8, 2).copy_(columns.view(-1, 2, 8, inputs).permute(0, 3, 2, 1))
    else:
        panels.copy_(columns.transpose(1, 2))
    if bias is not None:
        bias = _in_panels(bias.float()[:, None], gated).flatten().clone()
    fields = (panels.data_ptr(), _DTYPES[weight.dtype], inputs, len(panels) // 2)
    return Packed(panels, bias, inputs, outputs, gated, fields)


def _in_panels(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] -> [an even number of panels, PANEL, inputs]"""

    def panels(rows: Tensor, unit: int) -> Tensor:
        if len(rows) % unit:
            rows = F.pad(rows, (0, 0, 0, -len(rows) % unit))
        return rows.reshape(-1, PANEL, rows.shape[1])

    if not gated:
        return panels(weight, 2 * PANEL)
    return torch.stack([panels(half, PANEL) for half in weight.chunk(2)], dim=1).flatten(0, 1)
