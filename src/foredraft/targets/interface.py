"""What the engine and the methods know of a target.

In shapes, T is the number of tokens, H the hidden size and V the vocabulary size.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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
# As an aux layer: the last layer's output with its residual streams side by side. Any other aux
# hidden state of a model with hyper-connections is the mean of the streams.
LAST_LAYER_STREAMS = -1


class UnsupportedModel(Exception):
    """A tier cannot run this model exactly. The message completes "not this tier, since ..."."""


@dataclass(frozen=True)
class TargetSpec:
    """A target's sizes and special tokens.

    They come from the config alone, so that input can be checked before weights are fetched.
    """

    name: str
    family: str  # transformers' `model_type`
    vocabulary: int  # rows of the head, padding included
    context: int  # the longest text, in tokens
    layers: int
    shape: LayerShape  # a plain Llama layer of about the size of the last full-attention layer
    rope: Rope  # that layer's, without any context scaling
    end_widths: tuple[int, int]  # the widths of an embedding and of the final hidden state
    end_tokens: tuple[int, ...]  # its configs' EOS ids; `Chat.end_tokens` adds the tokenizer's
    sees_images: bool
    embedding_scale: float = 1.0  # what the model multiplies its embedding's rows by

    def state_width(self, num_aux_layers: int) -> int:
        """The values in one token's aux hidden states and final state together."""
        return num_aux_layers * self.shape.width + self.end_widths[1]


class LogitScaling(NamedTuple):
    """What a model makes of its head's output x: cap * tanh(scale * x / cap), or scale * x."""

    scale: float = 1.0
    cap: float | None = None


class EmbeddingAndHead(Protocol):
    """A target's embedding, final norm and LM head, which are all that a drafter borrows."""

    spec: TargetSpec
    kernels: Kernels
    dtype: torch.dtype  # of the weights
    logit_scaling: LogitScaling

    def embed(self, ids: Tensor) -> Tensor:
        """[T] -> [T, H], the table's raw rows.

        Engines hand drafters these, whatever the target scales them by.
        """

    def final_norm(self, states: Tensor) -> Tensor:
        """The last layer's output [T, H] -> the final hidden states [T, H]."""

    def logits(self, final: Tensor) -> Tensor:
        """Final hidden states [T, H] -> logits [T, V], with the model's scale, cap and masks."""

    def head(self, ids: Tensor) -> Head:
        """The LM head cut down to these token ids, in fp32, for a training loss."""


class Target(EmbeddingAndHead, Protocol):
    """A loaded target with its KV cache, in which each request has a slot."""

    branches: bool  # whether one pass takes trees and batches, rather than one chain
    exact: bool  # whether it is batch-invariant: no other token in a pass changes a token's bits

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        """Run the tokens at the positions that `layout` gives, and write their keys and values.

        Returns each token's final hidden state, and its aux hidden states: the inputs of
        `aux_layers`. With `media`, the tokens are one slot's whole prompt.
        """

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """For each (slot, length, path), keep the accepted path of the tree that was just run."""

    def reset(self, slot: int) -> None:
        """Free a slot's KV cache."""

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        """Empty on the hf_sequential tier, whose KV cache is neither shared nor bounded."""

    def fork(self, source: int, slot: int, length: int) -> None:
        """For prefix caching: start the empty `slot` with `source`'s first `length` positions."""

    def reserve(self, blocks: int) -> None:
        """Fix the size of each KV cache at this many blocks."""


class KVCacheMixin:
    """Implements a `Target`'s KV cache methods by passing each call to all of its `caches`."""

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
