"""Attention over the paged KV cache in fixed shapes, in plain PyTorch."""

import torch
from torch import Tensor

from foredraft.kernels.operands import BLOCK, Heads, Pages
from foredraft.kernels.step_operands import FixedLayout
from foredraft.kernels.torch_attention import masked_attention, split_heads


class FixedAttend:
    """Tree attention for one pass. Every layer copies as many blocks as the tables are wide."""

    def __init__(self, pages: Pages, layout: FixedLayout) -> None:
        tables, lengths, depths, mask = layout
        _, num_tokens, num_scratch = mask.shape
        device = lengths.device
        lengths = lengths[:, None]
        self._pages = pages
        self._tables = tables
        written = torch.arange(num_scratch - num_tokens, num_scratch, device=device)
        self._write_blocks, self._write_offsets = _places(tables, lengths + written)
        self._positions = lengths + depths[:, -num_tokens:]  # [B, R]
        self._rope = pages.rope[self._positions.flatten()]

        # For each of the E entries that the block tables cover:
        entries = torch.arange(tables.shape[1] * BLOCK, device=device)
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
        keys = self._write_and_read(self._pages.keys[heads.layer], k)
        values = keys
        if self._pages.values is not self._pages.keys:  # a latent cache has one tensor for both
            values = self._write_and_read(self._pages.values[heads.layer], v)
        out = masked_attention(heads, q, keys, values, self._mask(heads))
        return out.flatten(2).flatten(0, 1)

    def _write_and_read(self, storage: Tensor, new: Tensor) -> Tensor:
        """Write `new` [B, R, KV heads, dim] to one layer, and gather its [B, KV heads, E, dim]."""
        storage[:, self._write_blocks, self._write_offsets] = new.permute(2, 0, 1, 3)
        return storage[:, self._tables].flatten(2, 3).transpose(0, 1)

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


def commit(pages: Pages, tables: Tensor, lengths: Tensor, paths: Tensor) -> None:
    depths = torch.arange(paths.shape[1], device=paths.device)
    from_blocks, from_offsets = _places(tables, lengths[:, None] + paths)
    to_blocks, to_offsets = _places(tables, lengths[:, None] + depths)
    for storage in (pages.keys, pages.values):
        storage[:, :, to_blocks, to_offsets] = storage[:, :, from_blocks, from_offsets]


def _places(tables: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    """The block, and the offset in it, of each request's `entries` [B, N]."""
    return tables.gather(1, entries // BLOCK), entries % BLOCK
