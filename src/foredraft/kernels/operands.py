"""The types of what the kernels take besides activations."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 32  # the KV cache's block size. It must equal STRIP in csrc/ops.h


class Norm(Protocol):
    """An RMS norm's parameters."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...


class Heads(NamedTuple):
    """The settings of one layer's attention: all but its projections."""

    layer: int  # its index in the KV cache
    queries: int  # the number of query heads
    kv: int  # the number of KV heads
    dim: int  # the head size
    window: int | None = None  # how many positions a token attends to, its own included
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    chunked: bool = False  # the window starts at a multiple of its size, instead of sliding
    causal: bool = False  # whether it ignores `TokenPosition.ahead`
    scale: float | None = None  # of the scores; None is 1 / sqrt(dim)
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [queries]: attention sinks, which take weight and have no value
    # [T, k]: under sparse attention, the only entries that each token sees, padded with -1. Only
    # `PagedAttend` takes it.
    selected: Tensor | None = None

    def horizon(self, position: int) -> int:
        """The first position that a token at `position` attends to."""
        if not self.window:
            return 0
        if self.chunked:
            return position - position % self.window
        return max(0, position + 1 - self.window)


class Attend(Protocol):
    """Attention with its positions, masks and storage. Training and decoding differ only here."""

    def __call__(self, heads: Heads, qkv: Tensor, /) -> Tensor:
        """[T, (queries + 2 * kv) * dim], before QK norm and RoPE -> [T, queries * dim]"""


@dataclass
class Pages:
    """The tensors of a paged KV cache.

    Entry e of slot s is at offset e % BLOCK of block tables[s, e // BLOCK].
    """

    keys: Tensor  # [layers, kv heads, blocks, BLOCK, dim], with the strides that the kernels chose
    values: Tensor  # the same shape. In a latent cache, the same tensor
    tables: NDArray[np.int32]  # [slots, blocks per slot]: the block tables
    rope: Tensor  # [positions, rotary] fp32: cosines, then sines, for a head's first dimensions

    @property
    def storages(self) -> tuple[Tensor, ...]:
        """The keys and the values, or the one tensor that is both."""
        return (self.keys,) if self.values is self.keys else (self.keys, self.values)
