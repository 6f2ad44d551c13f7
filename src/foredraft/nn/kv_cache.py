"""The paged KV cache: keys and values in blocks, which each slot takes as its text grows.

The cache knows no lengths. Entries past a slot's committed length are scratch that the next pass
overwrites, so a rejected draft token needs no rollback. For prefix caching, slots with a common
prefix share its full blocks, which nothing writes to again.
"""

import math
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
from foredraft.nn.state_cache import StateCache

_MIN_GROWTH = 16  # blocks, for the storage and for the width of the block tables


class PagedKVCache:
    """One model's KV cache, with its block tables and its block allocator.

    The storage grows on demand, unless `reserve` has fixed its size.

    Attributes:
        states: A hybrid model's recurrent state, which is committed, forked and freed with this.
    """

    def __init__(
        self,
        kernels: Kernels,
        layers: int,
        kv_heads: int,
        dim: int,
        rope: Rope | None,
        states: StateCache | None = None,
    ) -> None:
        """With no `rope`, queries and keys are not rotated."""
        self.states = states
        self._kernels = kernels
        self._rope = rope
        keys, values = kernels.new_blocks(layers, kv_heads, 0, dim)
        self._pages = Pages(keys, values, tables=np.zeros((0, 0), np.int32), rope=torch.empty(0))
        self._num_blocks: Counter[int] = Counter()  # by slot
        self._ref_counts: Counter[int] = Counter()  # by block, for those in use
        self._free_blocks: list[int] = []  # taken from the end
        self._can_grow = True

    @cached_property
    def block_bytes(self) -> int:
        """The memory of one block: keys and values, for all layers."""
        return sum(storage.untyped_storage().nbytes() for storage in set(self._new_storage(1)))

    @property
    def used(self) -> int:
        """The number of blocks in use."""
        return len(self._ref_counts)

    def held(self, slot: int) -> int:
        """The number of blocks in the slot's block table."""
        return self._num_blocks[slot]

    def reserve(self, blocks: int) -> None:
        """Have exactly this many blocks from now on. On a CPU, those never used take no memory."""
        assert not self._ref_counts
        self._pages.keys, self._pages.values = self._new_storage(blocks)
        self._pages.tables[:] = 0  # padding reads stale entries, which may lie past the new end
        self._free_blocks = list(reversed(range(blocks)))
        self._can_grow = False

    def reserve_positions(self, count: int) -> None:
        """Size the block tables and the RoPE table for texts this long, so that neither moves."""
        pages = self._pages
        missing = math.ceil(count / BLOCK) - pages.tables.shape[1]
        if missing > 0:
            pages.tables = np.pad(pages.tables, ((0, 0), (0, missing)))
            pages.rope = self._rope_table(pages.tables.shape[1] * BLOCK)

    def release(self) -> None:
        """Free the storage of a cache that is empty. It grows on demand again."""
        self.reserve(0)
        self._can_grow = True
        if self.states:
            self.states.release()

    def pages(self, slots: Iterable[tuple[int, int]]) -> Pages:
        """Allocate blocks so that each (slot, entries) fits, and return the cache's tensors."""
        for slot, entries in slots:
            while entries > self._num_blocks[slot] * BLOCK:
                self._append_block(slot, self._allocate_block())
        return self._pages

    def attend(self, layout: Layout) -> Attend:
        """Make room for the tokens of one pass, and return their attention."""
        pages = self.pages((slot, branch[-1] + 1) for slot, _, branch, _ in layout)
        return self._kernels.attend(pages, layout)

    def fork(self, source: int, slot: int, length: int) -> None:
        """Start the empty `slot` with the first `length` entries of the slot `source`.

        Full blocks are shared. The block that holds entry `length` is copied whole, since both
        slots will write to it.
        """
        if not length:
            return
        if self.states:
            self.states.fork(source, slot, length)
        blocks = self._block_table(source)
        num_shared = length // BLOCK
        for block in blocks[:num_shared]:
            self._append_block(slot, block)
        if num_shared < len(blocks):
            copy = self._allocate_block()
            self._append_block(slot, copy)
            for storage in self._pages.storages:
                storage[:, :, copy] = storage[:, :, blocks[num_shared]]

    def read(self, slot: int, entries: int) -> Tensor:
        """The slot's first keys and values, as [2, layers, KV heads, entries, dim] on the CPU.

        In a latent cache, the first size is 1.
        """
        blocks, offsets = self._locate(slot, entries)
        parts = [storage[:, :, blocks, offsets].cpu() for storage in self._pages.storages]
        return torch.stack(parts).to(self._kernels.dtype)

    def can_write(self, entries: Tensor) -> bool:
        """Whether `read` gives this shape."""
        layers, kv_heads, _, _, dim = self._pages.keys.shape
        sizes = (*entries.shape[:3], *entries.shape[4:])
        return sizes == (len(self._pages.storages), layers, kv_heads, dim)

    def write(self, slot: int, entries: Tensor) -> None:
        """The inverse of `read`."""
        blocks, offsets = self._locate(slot, entries.shape[3])
        for storage, new in zip(self._pages.storages, entries, strict=True):
            storage[:, :, blocks, offsets] = new.to(storage)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """Make each accepted path contiguous.

        For each (slot, length, path), entry `length + path[i]` moves to `length + i`.
        """
        paths = list(paths)
        if self.states:
            self.states.commit(paths)
        moves = [
            (slot, length + node, length + depth)
            for slot, length, path in paths
            for depth, node in enumerate(path)
            if node != depth
        ]
        if not moves:
            return
        slots, sources, destinations = np.array(moves).T
        # [source or destination, block or offset, moves], so that one transfer carries them all
        indices = np.array(
            [
                (self._pages.tables[slots, entries // BLOCK], entries % BLOCK)
                for entries in (sources, destinations)
            ]
        )
        source, destination = torch.from_numpy(indices).to(self._kernels.device)
        for storage in self._pages.storages:
            # Indexing copies before the write, which matters because the ranges overlap.
            storage[:, :, destination[0], destination[1]] = storage[:, :, source[0], source[1]]

    def reset(self, slot: int) -> None:
        """Empty the slot, and free those of its blocks that no other slot shares."""
        for block in reversed(self._block_table(slot)):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                self._free_blocks.append(block)
        self._num_blocks.pop(slot, None)
        if self.states:
            self.states.reset(slot)

    def _block_table(self, slot: int) -> list[int]:
        num_blocks = self._num_blocks[slot]
        if not num_blocks:  # the tables may have no row for it yet
            return []
        blocks: list[int] = self._pages.tables[slot, :num_blocks].tolist()
        return blocks

    def _locate(self, slot: int, num_entries: int) -> tuple[Tensor, Tensor]:
        """The block and the offset of each of the slot's first entries, allocated if need be."""
        pages = self.pages([(slot, max(1, num_entries))])
        table = torch.from_numpy(pages.tables[slot]).long()
        entries = torch.arange(num_entries)
        return table[entries // BLOCK], entries % BLOCK

    def _append_block(self, slot: int, block: int) -> None:
        pages = self._pages
        index = self._num_blocks[slot]
        num_slots, width = pages.tables.shape
        if slot >= num_slots:
            pages.tables = np.pad(pages.tables, ((0, slot + 1 - num_slots), (0, 0)))
        if index >= width:
            self.reserve_positions((width + max(width, _MIN_GROWTH)) * BLOCK)
        pages.tables[slot, index] = block
        self._num_blocks[slot] += 1
        self._ref_counts[block] += 1

    @torch.inference_mode(False)
    def _rope_table(self, num_positions: int) -> Tensor:
        if not self._rope:
            return torch.empty(num_positions, 0, device=self._kernels.device)
        head_dim = self._pages.keys.shape[4]
        return self._rope.table(head_dim, torch.arange(num_positions)).to(self._kernels.device)

    def _allocate_block(self) -> int:
        if not self._free_blocks:
            if not self._can_grow:
                raise MemoryError("the cache's budget is spent")
            self._grow_storage()
        return self._free_blocks.pop()

    def _grow_storage(self) -> None:
        old_size = self._pages.keys.shape[2]
        new_size = max(_MIN_GROWTH, old_size + old_size // 2)
        old_storages = self._pages.storages
        self._pages.keys, self._pages.values = self._new_storage(new_size)
        for new, old in zip(self._pages.storages, old_storages, strict=True):
            new[:, :, :old_size] = old
        self._free_blocks += reversed(range(old_size, new_size))

    @torch.inference_mode(False)  # it outlives the pass, and the next may write to it in any mode
    def _new_storage(self, num_blocks: int) -> tuple[Tensor, Tensor]:
        layers, kv_heads, _, _, dim = self._pages.keys.shape
        return self._kernels.new_blocks(layers, kv_heads, num_blocks, dim)
