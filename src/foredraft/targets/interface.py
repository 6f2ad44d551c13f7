"""What the engine and the methods know of a target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.core.span import Features
from foredraft.kernels.twin import Kernels
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class TargetSpec:
    """Known from the config alone, so that input can be checked before weights are fetched."""

    name: str
    family: str
    vocabulary: int
    context: int
    shape: LayerShape
    rope: Rope
    windows: tuple[int | None, ...]  # one for each layer
    tied: bool
    end_tokens: tuple[int, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)


class Target(Protocol):
    spec: TargetSpec
    kernels: Kernels
    dtype: torch.dtype  # of the weights
    fingerprint: str  # tells these weights from others of the same shape

    def forward(self, tokens: Sequence[int], layout: Layout, taps: tuple[int, ...]) -> Features:
        """Run one token for each row, writing its cache entry."""

    def logits(self, final: Tensor) -> Tensor: ...

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """For each (slot, length, path), keep the path's nodes of the tree that was just run."""

    def reset(self, slot: int) -> None: ...

    def embed(self, ids: Tensor) -> Tensor: ...

    def head_rows(self, ids: Tensor) -> Tensor: ...

    def final_norm_weight(self) -> Tensor: ...
