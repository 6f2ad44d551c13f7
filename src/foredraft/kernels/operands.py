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
    rope: Tensor  # [positions, dim] fp32: cosines, then sines
