"""Attention over the paged KV cache for CUDA graphs: shapes are fixed, and lengths are tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.kernels.operands import Attend, Pages
from foredraft.kernels.step_operands import FixedLayout
from foredraft.kernels.torch_ops import Kernels


@dataclass(frozen=True)
class Window:
    """The part of a KV cache that one batch uses: the cache's tensors, and B block tables."""

    pages: Pages
    tables: Tensor  # [B, blocks]
    kernels: Kernels

    def attend(self, lengths: Tensor, depths: Tensor, mask: Tensor) -> Attend:
        """Attention for one pass. The arguments are those of `FixedLayout`."""
        layout = FixedLayout(self.tables, lengths, depths, mask)
        return self.kernels.attend_fixed(self.pages, layout)

    def run(self, starts: Tensor, rows: int, causal: bool = True) -> Attend:
        """Attention for a run of `rows` consecutive tokens from each of `starts` [B] on."""
        batch_size = len(starts)
        offsets = torch.arange(rows, device=starts.device)
        if causal:
            mask = offsets[:, None] >= offsets
        else:
            mask = torch.ones(rows, rows, dtype=torch.bool, device=starts.device)
        return self.attend(starts, offsets.expand(batch_size, -1), mask.expand(batch_size, -1, -1))

    def commit(self, lengths: Tensor, paths: Tensor) -> None:
        """Make the accepted `paths` contiguous, as `Kernels.commit` describes."""
        self.kernels.commit(self.pages, self.tables, lengths, paths)
