"""Attention over the paged cache in which every shape is fixed, and raggedness is data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.kernels.operands import BLOCK, Heads, Pages
from foredraft.kernels.torch_ops import masked_attention, split_heads


@dataclass(frozen=True)
class Window:
    """A batch's view of one cache. It reads only as many blocks as its table is wide."""

    pages: Pages
    tables: Tensor  # [B, blocks]

    def places(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        return self.tables.gather(1, entries // BLOCK), entries % BLOCK

    def run(self, starts: Tensor, rows: int, causal: bool = True) -> "FixedAttend":
        """For as many consecutive rows after each start."""
        steps = torch.arange(rows, device=starts.device)
        seen = (steps[:, None] >= steps) | (not causal)
        return FixedAttend(
            self, starts, steps.expand(len(starts), -1), seen.expand(len(starts), -1, -1)
        )

    def commit(self, lengths: Tensor, paths: Tensor) -> None:
        """Move entry `length + path[i]` to `length + i`."""
        steps = torch.arange(paths.shape[1], device=paths.device)
        source, target = (self.places(lengths[:, None] + each) for each in (paths, steps))
        for storage in (self.pages.keys, self.pages.values):
            storage[:, :, target[0], target[1]] = storage[:, :, source[0], source[1]]


class FixedAttend:
    """S scratch entries follow each request's `lengths` committed ones. The rows are the last R."""

    def __init__(self, window: Window, lengths: Tensor, depths: Tensor, seen: Tensor) -> None:
        """`depths` [B, S] are the entries' positions past `lengths`, and `seen` is [B, R, S]."""
        (_, rows, scratch), device = seen.shape, lengths.device
        own = torch.arange(scratch - rows, scratch, device=device)
        self._window, self._writes = window, window.places(lengths[:, None] + own)
        self._positions = lengths[:, None] + depths[:, -rows:]
        self._rope = window.pages.rope[self._positions.flatten()]
        past = torch.arange(window.tables.shape[1] * BLOCK, device=device) - lengths[:, None]
        within = past.clamp(0, scratch - 1)
        visible = seen.gather(2, within[:, None].expand(-1, rows, -1)) & (past < scratch)[:, None]
        self._seen = visible | (past < 0)[:, None]
        self._keys = lengths[:, None] + torch.where(past < 0, past, depths.gather(1, within))
        self._masks: dict[tuple[int | None, bool], Tensor] = {}

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        assert not heads.chunked
        q, k, v = (
            x.unflatten(0, self._positions.shape) for x in split_heads(heads, qkv, self._rope)
        )
        pages, stored = self._window.pages, []
        for storage, new in ((pages.keys, k), (pages.values, v)):
            layer = storage[heads.layer]
            layer[:, self._writes[0], self._writes[1]] = new.permute(2, 0, 1, 3)
            stored.append(layer[:, self._window.tables].flatten(2, 3).transpose(0, 1))
        if (kind := (heads.window, heads.causal)) not in self._masks:
            back, seen = self._positions[:, :, None] - self._keys[:, None], self._seen
            seen = seen & (back < heads.window) if heads.window else seen
            self._masks[kind] = (seen & (back >= 0) if heads.causal else seen)[:, None]
        out = masked_attention(heads, q, stored[0], stored[1], self._masks[kind])
        return out.flatten(2).flatten(0, 1)
