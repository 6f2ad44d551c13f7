"""Keys and values for decoding, in blocks that slots take as they grow.

The cache knows no lengths. Entries past a slot's committed length are scratch that the next pass
overwrites, so a rejected guess needs no rollback. Slots that begin alike share their full blocks,
which nothing writes to again.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.kernels.operands import BLOCK, Attend, Pages
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.rope import Rope


class PagedKVCache:
    def __init__(
        self, kernels: Kernels, layers: int, kv_heads: int, dim: int, rope: Rope | None
    ) -> None:
        """With no `rope`, queries and keys are taken as they come."""
        self._kernels, self._rope = kernels, rope
        keys, values = kernels.new_blocks(layers, kv_heads, 0, dim)
        self._pages = Pages(keys, values, np.zeros((0, 0), np.int32), torch.empty(0))
        self._held: Counter[int] = Counter()  # how many blocks each slot has
        self._users: Counter[int] = Counter()  # how many slots have each block
        self._free: list[int] = []
        self._grows = True

    @cached_property
    def block_bytes(self) -> int:
        blocks = self._new_blocks(1)
        return sum(each.untyped_storage().nbytes() for each in blocks)

    @property
    def used(self) -> int:
        return len(self._users)

    def held(self, slot: int) -> int:
        return self._held[slot]

    def reserve(self, blocks: int) -> None:
        """Have exactly this many from now on. On a CPU, those never used take no memory."""
        assert not self._users
        self._pages.keys, self._pages.values = self._new_blocks(blocks)
        self._free, self._grows = list(range(blocks))[::-1], False

    def pages(self, slots: Iterable[tuple[int, int]]) -> Pages:
        """With room for each (slot, entries)."""
        for slot, entries in slots:
            while entries > self._held[slot] * BLOCK:
                self._append(slot, self._take())
        return self._pages

    def attend(self, layout: Layout) -> Attend:
        """Make room for the layout's rows, and return their attention."""
        pages = self.pages((slot, branch[-1] + 1) for slot, _, branch, _ in layout)
        return self._kernels.attend(pages, layout)

    def fork(self, source: int, slot: int, length: int) -> None:
        """Start the empty `slot` with the entries up to `length`, and the rest of that block."""
        blocks = self._pages.tables[source, : self._held[source]].tolist() if length else []
        for block in blocks[: length // BLOCK]:
            self._append(slot, block)
        for block in blocks[length // BLOCK :][:1]:
            self._append(slot, own := self._take())
            for storage in (self._pages.keys, self._pages.values):
                storage[:, :, own] = storage[:, :, block]

    def read(self, slot: int, entries: int) -> Tensor:
        """[2, layers, KV heads, entries, dim] on the CPU."""
        blocks, offsets = self._places(slot, entries)
        both = self._pages.keys, self._pages.values
        return torch.stack([storage[:, :, blocks, offsets].cpu() for storage in both])

    def write(self, slot: int, entries: Tensor) -> None:
        """The inverse of `read`."""
        blocks, offsets = self._places(slot, entries.shape[3])
        for storage, new in zip((self._pages.keys, self._pages.values), entries, strict=True):
            storage[:, :, blocks, offsets] = new.to(storage)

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
        held = self._held.pop(slot, 0)
        for block in self._pages.tables[slot, :held][::-1].tolist() if held else ():
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._free.append(block)

    def _places(self, slot: int, entries: int) -> tuple[Tensor, Tensor]:
        tables, each = self.pages([(slot, max(1, entries))]).tables, torch.arange(entries)
        return torch.from_numpy(tables[slot]).long()[each // BLOCK], each % BLOCK

    def _append(self, slot: int, block: int) -> None:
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
        pages.tables[slot, index] = block
        self._held[slot] += 1
        self._users[block] += 1

    def _take(self) -> int:
        if not self._free:
            if not self._grows:
                raise MemoryError("the cache's budget is spent")
            pages, old = self._pages, self._pages.keys.shape[2]
            keys, values = self._new_blocks(new := max(16, old + old // 2))
            keys[:, :, :old], values[:, :, :old] = pages.keys, pages.values
            pages.keys, pages.values = keys, values
            self._free += range(new - 1, old - 1, -1)
        return self._free.pop()

    def _new_blocks(self, count: int) -> tuple[Tensor, Tensor]:
        layers, kv_heads, _, _, dim = self._pages.keys.shape
        return self._kernels.new_blocks(layers, kv_heads, count, dim)
