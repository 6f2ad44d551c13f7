"""Keys and values for decoding, in blocks that slots take as they grow.

The cache knows no lengths. Entries past a slot's committed length are scratch that the next pass
overwrites, so a rejected guess needs no rollback.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from foredraft.core.layout import Layout
from foredraft.kernels.operands import BLOCK, Attend, Pages
from foredraft.kernels.twin import Kernels
from foredraft.nn.rope import Rope


class Cache:
    def __init__(
        self, kernels: Kernels, layers: int, kv_heads: int, dim: int, rope: Rope | None
    ) -> None:
        """With no `rope`, queries and keys are taken as they come."""
        self._kernels, self._rope = kernels, rope
        keys, values = kernels.new_blocks(layers, kv_heads, 0, dim)
        self._pages = Pages(keys, values, np.zeros((0, 0), np.int32), torch.empty(0))
        self._held: dict[int, int] = defaultdict(int)  # how many blocks each slot has
        self._free: list[int] = []

    def attend(self, layout: Layout) -> Attend:
        """Make room for the layout's rows, and return their attention."""
        for slot, _, branch, _ in layout:
            while branch[-1] >= self._held[slot] * BLOCK:
                self._add_block(slot)
        return self._kernels.attend(self._pages, layout)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """For each (slot, length, path), move entry `length + path[i]` to `length + i`."""
        moves = [
            (slot, length + node, length + depth)
            for slot, length, path in paths
            for depth, node in enumerate(path)
            if node != depth
        ]
        if not moves:
            return
        slots, *entries = np.array(moves).T
        places = np.array([(self._pages.tables[slots, e // BLOCK], e % BLOCK) for e in entries])
        source, target = torch.from_numpy(places).to(self._kernels.device)
        for storage in (self._pages.keys, self._pages.values):
            # Indexing copies before the write, which matters because the ranges overlap.
            storage[:, :, target[0], target[1]] = storage[:, :, source[0], source[1]]

    def reset(self, slot: int) -> None:
        if held := self._held.pop(slot, 0):
            self._free += self._pages.tables[slot, :held][::-1].tolist()

    def _add_block(self, slot: int) -> None:
        pages, index = self._pages, self._held[slot]
        slots, width = pages.tables.shape
        if slot >= slots:
            pages.tables = np.pad(pages.tables, ((0, slot + 1 - slots), (0, 0)))
        if index >= width:
            pages.tables = np.pad(pages.tables, ((0, 0), (0, max(width, 16))))
            positions = torch.arange(pages.tables.shape[1] * BLOCK)
            dim, none = pages.keys.shape[4], torch.empty(len(positions), 0)
            table = self._rope.table(dim, positions) if self._rope else none
            pages.rope = table.to(self._kernels.device)
        if not self._free:
            self._grow()
        pages.tables[slot, index] = self._free.pop()
        self._held[slot] += 1

    def _grow(self) -> None:
        pages = self._pages
        layers, kv_heads, old, _, dim = pages.keys.shape
        new = max(16, old + old // 2)
        keys, values = self._kernels.new_blocks(layers, kv_heads, new, dim)
        keys[:, :, :old], values[:, :, :old] = pages.keys, pages.values
        pages.keys, pages.values = keys, values
        self._free += range(new - 1, old - 1, -1)
