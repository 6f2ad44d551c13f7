"""Attention over the paged KV cache in plain PyTorch, and the parts that training shares."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.kernels.operands import BLOCK, Heads, Norm, Pages

# Requests with up to this many tokens in a pass are padded into one attention call. It is the size
# of the largest default tree.
_MAX_PADDED_TOKENS = 65


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)


def split_heads(heads: Heads, qkv: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [T, heads, dim], after QK norm and `rope` [T, rotary]."""
    q, k, v = qkv.unflatten(-1, (-1, heads.dim)).split([heads.queries, heads.kv, heads.kv], dim=1)
    half = rope.shape[1] // 2
    cos, sin = rope.to(qkv.dtype)[:, None].tensor_split([half], dim=-1)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        if norm is not None:
            x = rms_norm(x, norm)
        if not half:
            return x
        x1, x2, rest = x.split([half, half, heads.dim - 2 * half], dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], dim=-1)

    return rotate(q, heads.q_norm), rotate(k, heads.k_norm), v


def masked_attention(heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attention of q [B, T, queries, dim] over k and v [B, kv, S, dim]. The result has q's shape.

    `mask` [B, 1, T, S] is true where a token attends to a key.
    """
    # The query heads of one KV head become extra rows, which every fused kernel takes.
    num_tokens = q.shape[1]
    group_size = heads.queries // heads.kv
    q = q.unflatten(2, (heads.kv, group_size)).transpose(1, 2).flatten(2, 3)
    mask = mask.repeat_interleave(group_size, dim=2)
    if heads.cap is None and heads.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=heads.scale)
    else:  # the fused kernel has neither soft-capping nor sinks
        scores = (q @ k.mT).float() * (heads.scale or heads.dim**-0.5)
        if heads.cap:
            scores = (scores / heads.cap).tanh() * heads.cap
        scores = scores.masked_fill(~mask, -torch.inf)
        log_sum = scores.logsumexp(-1, keepdim=True)
        if heads.sinks is not None:
            sinks = heads.sinks.view(heads.kv, group_size, 1).repeat(1, num_tokens, 1)
            log_sum = log_sum.logaddexp(sinks.float())
        out = (scores - log_sum).exp().to(v.dtype) @ v
    return out.unflatten(2, (num_tokens, group_size)).transpose(1, 2).flatten(2, 3)


class PagedAttend:
    """Paged attention for one pass, in torch ops.

    Each layer makes one fused call for all the trees together, and one for each long prefill chunk.
    """

    def __init__(self, pages: Pages, layout: Layout, max_chunk: int | None = None) -> None:
        """A longer prefill chunk than `max_chunk` is split over several calls."""
        self._pages = pages
        by_slot: dict[int, list[int]] = defaultdict(list)  # indices into the layout
        for index, token in enumerate(layout):
            by_slot[token.slot].append(index)
        short = [indices for indices in by_slot.values() if len(indices) <= _MAX_PADDED_TOKENS]
        long = [indices for indices in by_slot.values() if len(indices) > _MAX_PADDED_TOKENS]
        self._batches = [_PaddedBatch(pages, layout, short)] if short else []
        for indices in long:
            size = max_chunk or len(indices)
            pieces = (indices[start : start + size] for start in range(0, len(indices), size))
            self._batches += [_PaddedBatch(pages, layout, [piece]) for piece in pieces]

        # For each token of the pass, its first row in the batches' concatenated outputs.
        padded = np.concatenate([batch.grid.ravel() for batch in self._batches])
        _, first_rows = np.unique(padded, return_index=True)
        self._unpad = _indices(first_rows, pages)

        entries = np.array([token.branch[-1] for token in layout])
        blocks = pages.tables[[token.slot for token in layout], entries // BLOCK]
        self._write_blocks = _indices(blocks, pages)
        self._write_offsets = _indices(entries % BLOCK, pages)
        self._rope = pages.rope[_indices([token.position for token in layout], pages)]

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        q, k, v = split_heads(heads, qkv, self._rope)
        storages = [storage[heads.layer] for storage in self._pages.storages]
        for storage, new in zip(storages, (k, v), strict=False):
            storage[:, self._write_blocks, self._write_offsets] = new.transpose(0, 1).to(storage)
        outputs = [batch(heads, q, storages) for batch in self._batches]
        padded = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return padded[self._unpad]


class _PaddedBatch:
    """Some requests' tokens in a pass, padded to [requests, most tokens] for one attention call."""

    def __init__(self, pages: Pages, layout: Layout, requests: list[list[int]]) -> None:
        """`requests` has each one's indices into the layout."""
        width = max(len(indices) for indices in requests)
        # Padding repeats a real token, so that no row of the mask is empty.
        self.grid = np.array(
            [indices + [indices[0]] * (width - len(indices)) for indices in requests]
        )
        self._device_grid = _indices(self.grid, pages)
        self._tokens = [layout[index] for index in self.grid.ravel()]
        num_blocks = max(token.branch[-1] for token in self._tokens) // BLOCK + 1
        slots = [layout[indices[0]].slot for indices in requests]
        self._block_tables = _indices(pages.tables[slots, :num_blocks], pages)
        self._masks: dict[tuple[int | None, bool, bool], Tensor] = {}  # one for each kind of layer

    def __call__(self, heads: Heads, q: Tensor, storages: list[Tensor]) -> Tensor:
        """`storages` are one layer's keys and values, or the one tensor that is both."""
        gathered = [
            storage[:, self._block_tables].flatten(2, 3).transpose(0, 1).to(q.dtype)
            for storage in storages
        ]
        k, v = gathered[0], gathered[-1]
        kind = (heads.window, heads.chunked, heads.causal)
        if kind not in self._masks:
            self._masks[kind] = self._mask(heads, num_entries=k.shape[2]).to(q.device)
        mask = self._masks[kind]
        if heads.selected is not None:
            mask = mask & _selection_mask(heads.selected[self._device_grid], k.shape[2])
        out = masked_attention(heads, q[self._device_grid], k, v, mask)
        return out.flatten(2).flatten(0, 1)

    def _mask(self, heads: Heads, num_entries: int) -> Tensor:
        """[requests, 1, most tokens, num_entries]"""
        mask = np.zeros((len(self._tokens), num_entries), dtype=bool)
        for row, token in enumerate(self._tokens):
            first_position = heads.horizon(token.position)
            mask[row, first_position : token.prefix] = True
            branch_in_window = token.branch[max(0, first_position - token.prefix) :]
            mask[row, list(branch_in_window)] = True
            if not heads.causal:
                entry = token.branch[-1]
                mask[row, entry : entry + 1 + token.ahead] = True
        return torch.from_numpy(mask).unflatten(0, self.grid.shape)[:, None]


def _selection_mask(selected: Tensor, num_entries: int) -> Tensor:
    """Entries [B, T, k], padded with -1 -> a mask [B, 1, T, num_entries]"""
    mask = selected.new_zeros(*selected.shape[:2], 1 + num_entries, dtype=torch.bool)
    return mask.scatter_(2, selected + 1, True)[:, None, :, 1:]


def _indices(values: Any, pages: Pages) -> Tensor:
    """An index tensor on the KV cache's device."""
    return torch.as_tensor(values, dtype=torch.long, device=pages.keys.device)
