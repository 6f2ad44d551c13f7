"""Attention over the paged KV cache for CUDA graphs: shapes are fixed, and lengths are tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.kernels.operands import BLOCK, Heads, Pages
from foredraft.kernels.torch_ops import masked_attention, split_heads


@dataclass(frozen=True)
class Window:
    """The part of a KV cache that one batch uses: the cache's tensors, and B block tables.

    Attention reads only as many blocks as the tables are wide, however large the cache is.
    """

    pages: Pages
    tables: Tensor  # [B, blocks]

    def places(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """The block, and the offset in it, of each request's `entries` [B, N]."""
        return self.tables.gather(1, entries // BLOCK), entries % BLOCK

    def run(self, starts: Tensor, rows: int, causal: bool = True) -> "FixedAttend":
        """Attention for a run of `rows` consecutive tokens from each of `starts` [B] on."""
        batch_size = len(starts)
        offsets = torch.arange(rows, device=starts.device)
        if causal:
            mask = offsets[:, None] >= offsets
        else:
            mask = torch.ones(rows, rows, dtype=torch.bool, device=starts.device)
        return FixedAttend(
            self, starts, offsets.expand(batch_size, -1), mask.expand(batch_size, -1, -1)
        )

    def commit(self, lengths: Tensor, paths: Tensor) -> None:
        """Make the accepted `paths` contiguous: entry `length + path[i]` moves to `length + i`."""
        depths = torch.arange(paths.shape[1], device=paths.device)
        from_blocks, from_offsets = self.places(lengths[:, None] + paths)
        to_blocks, to_offsets = self.places(lengths[:, None] + depths)
        for storage in (self.pages.keys, self.pages.values):
            storage[:, :, to_blocks, to_offsets] = storage[:, :, from_blocks, from_offsets]


class FixedAttend:
    """Tree attention for a pass of R tokens from each of B requests.

    A request has `lengths` committed KV cache entries, and then S scratch entries. This pass writes
    the last R of those, and earlier passes wrote the others. Each token attends to all committed
    entries, and to the scratch entries that the mask allows.
    """

    def __init__(self, window: Window, lengths: Tensor, depths: Tensor, mask: Tensor) -> None:
        """`depths` [B, S] are the scratch entries' positions past `lengths`, `mask` [B, R, S]."""
        _, num_tokens, num_scratch = mask.shape
        device = lengths.device
        lengths = lengths[:, None]
        self._window = window
        written = torch.arange(num_scratch - num_tokens, num_scratch, device=device)
        self._write_blocks, self._write_offsets = window.places(lengths + written)
        self._positions = lengths + depths[:, -num_tokens:]  # [B, R]
        self._rope = window.pages.rope[self._positions.flatten()]

        # For each of the E entries that the block tables cover:
        entries = torch.arange(window.tables.shape[1] * BLOCK, device=device)
        past_length = entries - lengths  # [B, E]
        is_committed = past_length < 0
        is_written = past_length < num_scratch
        scratch_index = past_length.clamp(0, num_scratch - 1)
        tree_mask = mask.gather(2, scratch_index[:, None].expand(-1, num_tokens, -1))  # [B, R, E]
        self._visible = (tree_mask & is_written[:, None]) | is_committed[:, None]
        scratch_positions = lengths + depths.gather(1, scratch_index)
        self._key_positions = torch.where(is_committed, entries, scratch_positions)
        self._masks: dict[tuple[int | None, bool], Tensor] = {}  # by sliding window and causality

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        assert not heads.chunked
        q, k, v = (
            x.unflatten(0, self._positions.shape) for x in split_heads(heads, qkv, self._rope)
        )
        keys = self._write_and_read(self._window.pages.keys[heads.layer], k)
        values = self._write_and_read(self._window.pages.values[heads.layer], v)
        out = masked_attention(heads, q, keys, values, self._mask(heads))
        return out.flatten(2).flatten(0, 1)

    def _write_and_read(self, storage: Tensor, new: Tensor) -> Tensor:
        """Write `new` [B, R, KV heads, dim] to one layer, and gather its [B, KV heads, E, dim]."""
        storage[:, self._write_blocks, self._write_offsets] = new.permute(2, 0, 1, 3)
        return storage[:, self._window.tables].flatten(2, 3).transpose(0, 1)

    def _mask(self, heads: Heads) -> Tensor:
        """[B, 1, R, E], made once for all the layers of a kind."""
        kind = (heads.window, heads.causal)
        if kind not in self._masks:
            distance = self._positions[:, :, None] - self._key_positions[:, None]
            mask = self._visible
            if heads.window:
                mask = mask & (distance < heads.window)
            if heads.causal:
                mask = mask & (distance >= 0)
            self._masks[kind] = mask[:, None]
        return self._masks[kind]
