"""Attention for training a drafter on its own outputs, with the masks that decoding will have."""

from collections import defaultdict
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.span import Batch
from foredraft.kernels.operands import Heads
from foredraft.kernels.twin import split_heads
from foredraft.nn.rope import Rope

_QUERIES = 256  # at a time, since each brings keys that only it can see


class UnrolledAttend:
    """Step 0 runs all of a batch's rows, causally within each conversation.

    Each later step k runs the scored rows alone. Row t then sits at position t + k, and sees step
    0's rows up to t and its own row of steps 1 to k: a chain of guesses drafted from t.
    """

    def __init__(self, batch: Batch, rope: Rope) -> None:
        self._batch, self._rope = batch, rope
        self._positions = torch.cat([torch.arange(length) for length in batch.lengths])
        self._history: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # by layer

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        history = self._history[heads.layer]
        step = len(history)
        positions = self._positions[self._batch.scored.cpu()] + step if step else self._positions
        q, k, v = split_heads(heads, qkv, self._rope.table(heads.dim, positions).to(qkv.device))
        history.append((k, v))
        if step == 0:
            split = zip(*(x.split(self._batch.lengths) for x in (q, k, v)), strict=True)
            return torch.cat([_attention(q, k, v, None) for q, k, v in split])

        outputs, row = [], 0
        starts = accumulate(self._batch.lengths, initial=0)
        for start, length, unscored in zip(
            starts, self._batch.lengths, self._batch.unscored, strict=False
        ):
            for first in range(unscored, length, _QUERIES):
                count = min(_QUERIES, length - first)
                context, own = slice(start, start + first + count), slice(row, row + count)
                keys, values = (
                    torch.cat([steps[0][context], *(later[own] for later in steps[1:])])
                    for steps in zip(*history, strict=True)
                )
                causal = qkv.new_ones(count, first + count, dtype=torch.bool).tril(first)
                itself = torch.eye(count, dtype=torch.bool, device=qkv.device)
                outputs.append(
                    _attention(q[own], keys, values, torch.cat([causal, *[itself] * step], 1))
                )
                row += count
        return torch.cat(outputs)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """[T, heads, dim] in, [T, heads * dim] out. No mask means a causal one."""
    # Repeating KV heads keeps CUDA on its fused kernel, which takes a mask or GQA but not both.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
    return out[0].transpose(0, 1).flatten(1)
