"""What the ops take, besides activations."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 32  # cache entries in a block: STRIP in csrc/ops.h


class Norm(Protocol):
    """An RMS norm's parameters."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...


class Heads(NamedTuple):
    """One layer's attention, apart from its projections."""

    layer: int
    queries: int
    kv: int
    dim: int
    window: int | None = None  # how many positions a row sees, its own included
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    chunked: bool = False  # the window starts at a multiple of its size, instead of sliding
    causal: bool = False  # whether it ignores the entries that a row sees ahead
    scale: float | None = None  # of the scores; None is 1 / sqrt(dim)
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [queries]: a score that takes weight and has no value

    def horizon(self, position: int) -> int:
        """The first position that a row sees."""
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
    """A paged cache. Entry e of slot s is at offset e % BLOCK of block tables[s, e // BLOCK]."""

    keys: Tensor  # [layers, kv heads, blocks, BLOCK, dim], with the strides that the kernels chose
    values: Tensor  # the same shape
    tables: NDArray[np.int32]  # [slots, blocks per slot]
    rope: Tensor  # [positions, rotary] fp32: cosines, then sines, for a head's first dimensions
