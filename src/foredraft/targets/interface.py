"""What the engine and the methods know of a target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.core.span import HiddenStates
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.layers import LayerShape
from foredraft.nn.losses import Head
from foredraft.nn.rope import Rope

# What a processor makes of a prompt's images: the model's inputs, apart from the token ids.
Media = Mapping[str, Any]


class UnsupportedModel(Exception):
    """A tier cannot run this model exactly. The message completes "not this tier, since ..."."""


@dataclass(frozen=True)
class TargetSpec:
    """Known from the config alone, so that input can be checked before weights are fetched."""

    name: str
    family: str
    vocabulary: int  # rows of the head, padding included
    context: int
    layers: int
    shape: LayerShape  # a plain Llama layer of about the size of the last full-attention layer
    rope: Rope  # that layer's, without any stretching of the context
    end_widths: tuple[int, int]  # of an embedding, and of the final state
    end_tokens: tuple[int, ...]  # of its configs; `Chat.end_tokens` also has the tokenizer's
    sees_images: bool
    embedding_scale: float = 1.0  # what the model multiplies its embedding's rows by


class EmbeddingAndHead(Protocol):
    """The parts before and after the layers, which are all that a drafter borrows."""

    spec: TargetSpec
    kernels: Kernels
    dtype: torch.dtype  # of the weights

    def embed(self, ids: Tensor) -> Tensor:
        """The table's raw rows. Engines hand drafters these, whatever the target scales them by."""

    def final_norm(self, states: Tensor) -> Tensor:
        """The last layer's output -> the final state."""

    def logits(self, final: Tensor) -> Tensor: ...

    def head(self, ids: Tensor) -> Head: ...


class Target(EmbeddingAndHead, Protocol):
    branches: bool  # whether one pass takes trees and batches, rather than one chain
    exact: bool  # whether a row's result is the same bit for bit in any company

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        """Run one token for each row. With `media`, the rows are one slot's whole prompt."""

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """For each (slot, length, path), keep the path's nodes of the tree that was just run."""

    def reset(self, slot: int) -> None: ...

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        """Empty on a tier that keeps transformers' own, which is neither shared nor bounded."""

    def fork(self, source: int, slot: int, length: int) -> None:
        """Start an empty slot with another's first positions."""

    def reserve(self, blocks: int) -> None:
        """Give each cache this many blocks, for good."""


class Cached:
    """The part of a `Target` that follows from its caches."""

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        return ()

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        paths = list(paths)
        for cache in self.caches:
            cache.commit(paths)

    def reset(self, slot: int) -> None:
        for cache in self.caches:
            cache.reset(slot)

    def fork(self, source: int, slot: int, length: int) -> None:
        for cache in self.caches:
            cache.fork(source, slot, length)

    def reserve(self, blocks: int) -> None:
        for cache in self.caches:
            cache.reserve(blocks)
