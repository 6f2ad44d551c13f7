"""Every op in plain PyTorch: the path for GPUs and training, and the reference for the C."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout
from foredraft.core.sampling import SamplingOps
from foredraft.kernels.operands import BLOCK, Attend, Heads, Norm, Pages

# (attend, *inputs) -> outputs, where every tensor has one row for each token.
Stack = Callable[..., tuple[Tensor, ...]]

_PADDED_ROWS = 65  # the largest default tree


class Kernels(SamplingOps):
    """The ops for one device. `dtype` is that of activations and caches."""

    exact = False  # whether a row's result is the same bit for bit in any company
    int8 = False

    def __init__(self, device: torch.device, dtype: torch.dtype, name: str = "PyTorch") -> None:
        self.device, self.dtype, self.name = device, dtype, name

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool) -> Any:
        """A matrix [outputs, inputs] and its bias, in the form that `linear` and `gather` read."""
        return self.place(weight), None if bias is None else self.place(bias), gated

    def in_8_bits(self) -> "Kernels":
        """The same ops, whose `pack` rounds a matrix to 8 bits, as its matmul does each row."""
        raise ForedraftError(
            "--quantize needs the native CPU kernels; drop it, or give a quantised checkpoint"
        )

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def linear(self, x: Tensor, matrix: Any, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """residual + gate(norm(x) @ matrix + bias). A gated matrix is [gate; up], for SwiGLU."""
        weight, bias, gated = matrix
        x = F.linear(x if norm is None else rms_norm(x, norm), weight, bias)
        if gated:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        return x if residual is None else residual + x

    def gather(self, matrix: Any, ids: Tensor) -> Tensor:
        return F.embedding(ids.to(matrix[0].device), matrix[0])

    def norm(self, parts: Sequence[tuple[Tensor, Norm]]) -> Tensor:
        """Norm each part, and lay the results side by side."""
        normed = [rms_norm(x, norm) for x, norm in parts]
        return normed[0] if len(normed) == 1 else torch.cat(normed, dim=-1)

    def top_k(self, logits: Tensor, k: int) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's k best indices, best first, and their softmax probabilities."""
        probs, indices = logits.float().softmax(-1).topk(k)
        return indices.tolist(), probs.tolist()

    def new_blocks(self, layers: int, heads: int, blocks: int, dim: int) -> tuple[Tensor, Tensor]:
        """Storage for `Pages`. Zeroed, since a masked NaN would still reach the output."""
        keys = torch.zeros(layers, heads, blocks, BLOCK, dim, dtype=self.dtype, device=self.device)
        return keys, torch.zeros_like(keys)

    def attend(self, pages: Pages, layout: Layout) -> Attend:
        """Attention for one pass: it writes each row's key and value, then reads the cache."""
        return _PagedAttend(pages, layout)

    def compile(self, stack: Stack) -> Stack:
        """A faster equivalent of `stack`, whose outputs last only until its next call."""
        return stack

    def synchronize(self) -> None:
        """Wait for queued work, so that a clock can be read."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)


def split_heads(heads: Heads, qkv: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [T, heads, dim], normed and turned by `rope` [T, rotary]."""
    q, k, v = qkv.unflatten(-1, (-1, heads.dim)).split([heads.queries, heads.kv, heads.kv], dim=1)
    half = rope.shape[1] // 2
    cos, sin = rope.to(qkv.dtype)[:, None].tensor_split([half], dim=-1)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        x = x if norm is None else rms_norm(x, norm)
        if not half:
            return x
        a, b, rest = x.split([half, half, heads.dim - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    return rotate(q, heads.q_norm), rotate(k, heads.k_norm), v


def masked_attention(heads: Heads, q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
    """q [B, T, queries, dim] over k and v [B, kv, S, dim] where `seen` [B, 1, T, S]; q's shape."""
    # The query heads of one KV head become extra rows, which every fused kernel takes.
    rows, group = q.shape[1], heads.queries // heads.kv
    q = q.unflatten(2, (heads.kv, group)).transpose(1, 2).flatten(2, 3)
    seen = seen.repeat_interleave(group, dim=2)
    if heads.cap is None and heads.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, seen, scale=heads.scale)
    else:
        scores = (q @ k.mT).float() * (heads.scale or heads.dim**-0.5)
        if heads.cap:
            scores = (scores / heads.cap).tanh() * heads.cap
        scores = scores.masked_fill(~seen, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if heads.sinks is not None:
            total = total.logaddexp(heads.sinks.view(heads.kv, group, 1).repeat(1, rows, 1).float())
        out = (scores - total).exp().to(v.dtype) @ v
    return out.unflatten(2, (rows, group)).transpose(1, 2).flatten(2, 3)


class _PagedAttend:
    """One fused call a layer for all the trees, and one for each long chunk of a prompt."""

    def __init__(self, pages: Pages, layout: Layout) -> None:
        self.pages, self.layout = pages, layout
        by_slot: dict[int, list[int]] = defaultdict(list)
        for index, row in enumerate(layout):
            by_slot[row.slot].append(index)
        short = [rows for rows in by_slot.values() if len(rows) <= _PADDED_ROWS]
        long = [[rows] for rows in by_slot.values() if len(rows) > _PADDED_ROWS]
        self.groups = [_Group(pages, layout, slots) for slots in (short, *long) if slots]
        padded = np.concatenate([group.grid.ravel() for group in self.groups])
        entries = np.array([row.branch[-1] for row in layout])
        self.unpad = _indices(np.unique(padded, return_index=True)[1], pages)
        blocks = pages.tables[[row.slot for row in layout], entries // BLOCK]
        self.writes = _indices(blocks, pages), _indices(entries % BLOCK, pages)
        self.rope = pages.rope[_indices([row.position for row in layout], pages)]

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        q, k, v = split_heads(heads, qkv, self.rope)
        stored = self.pages.keys[heads.layer], self.pages.values[heads.layer]
        for layer, new in zip(stored, (k, v), strict=True):
            layer[:, self.writes[0], self.writes[1]] = new.transpose(0, 1)
        outs = [group(heads, q, *stored) for group in self.groups]
        return (outs[0] if len(outs) == 1 else torch.cat(outs))[self.unpad]


class _Group:
    """Some slots' rows, padded to [slots, most rows of a slot]."""

    def __init__(self, pages: Pages, layout: Layout, slots: list[list[int]]) -> None:
        width = max(map(len, slots))
        # Padding repeats a real row, so that no row of the mask is empty.
        self.grid = np.array([rows + rows[:1] * (width - len(rows)) for rows in slots])
        self.rows = [layout[index] for index in self.grid.ravel()]
        blocks = max(row.branch[-1] for row in self.rows) // BLOCK + 1
        self.pad = _indices(self.grid, pages)
        self.blocks = _indices(
            pages.tables[[layout[rows[0]].slot for rows in slots], :blocks], pages
        )
        self.masks: dict[tuple[int | None, bool, bool], Tensor] = {}

    def __call__(self, heads: Heads, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        k, v = (layer[:, self.blocks].flatten(2, 3).transpose(0, 1) for layer in (keys, values))
        if (kind := (heads.window, heads.chunked, heads.causal)) not in self.masks:
            self.masks[kind] = self._mask(heads, k.shape[2]).to(q.device)
        return masked_attention(heads, q[self.pad], k, v, self.masks[kind]).flatten(2).flatten(0, 1)

    def _mask(self, heads: Heads, extent: int) -> Tensor:
        seen = np.zeros((len(self.rows), extent), dtype=bool)
        for index, row in enumerate(self.rows):
            first = heads.horizon(row.position)
            seen[index, first : row.prefix] = True
            seen[index, list(row.branch[max(0, first - row.prefix) :])] = True
            if not heads.causal:
                seen[index, row.branch[-1] : row.branch[-1] + 1 + row.ahead] = True
        return torch.from_numpy(seen).unflatten(0, self.grid.shape)[:, None]


def _indices(values: Any, pages: Pages) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long, device=pages.keys.device)
