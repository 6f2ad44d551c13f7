"""A paged cache with one vector for each token of a layer, which serves as both key and value.

That is multi-head latent attention's compressed form, and also how a sparse indexer's keys are
kept. All query heads read the one vector, so its attention is large matmuls, and runs on PyTorch's
ops on every device.
"""

import torch
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.kernels.memory import untouched_zeros
from foredraft.kernels.operands import BLOCK, Attend
from foredraft.kernels.torch_attention import PagedAttend
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.rope import Rope
from foredraft.nn.state_cache import StateCache

# Of one request in one call. A mask has a row for each head of each token.
MAX_TOKENS_AT_ONCE = 64


class LatentCache(PagedKVCache):
    """A `PagedKVCache` of one KV head, whose values are its keys."""

    def __init__(
        self,
        kernels: Kernels,
        layers: int,
        dim: int,
        states: StateCache | None = None,
        rope: Rope | None = None,
    ) -> None:
        """`rope` rotates the vector's first dimensions, so those are no part of a value."""
        self._dtype = kernels.cache_dtype
        super().__init__(Kernels(kernels.device, kernels.dtype), layers, 1, dim, rope, states)
        self.release()  # which gives it storage of its own kind

    def attend(self, layout: Layout) -> Attend:
        pages = self.pages((token.slot, token.branch[-1] + 1) for token in layout)
        return PagedAttend(pages, layout, MAX_TOKENS_AT_ONCE)

    def extend(self, layer: int, slot: int, entries: list[int], vectors: Tensor) -> Tensor:
        """Write `vectors` [entries, dim], and return the slot's up to the last of those."""
        blocks, offsets = self._locate(slot, max(entries) + 1)
        storage = self._pages.keys[layer, 0]
        storage[blocks[entries], offsets[entries]] = vectors.to(storage)
        return storage[blocks, offsets].to(vectors)

    @torch.inference_mode(False)  # it outlives the pass, and the next may write to it in any mode
    def _new_storage(self, num_blocks: int) -> tuple[Tensor, Tensor]:
        layers, _, _, _, dim = self._pages.keys.shape
        shape = (layers, 1, num_blocks, BLOCK, dim)
        if self._kernels.device.type == "cpu":
            storage = untouched_zeros(shape, self._dtype)
        else:
            storage = torch.zeros(shape, dtype=self._dtype, device=self._kernels.device)
        return storage, storage
