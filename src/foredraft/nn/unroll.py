"""Attention for training a drafter on its own outputs, with the masks that decoding will have."""

from collections import defaultdict
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.span import Batch
from foredraft.kernels.operands import Attend, Heads
from foredraft.kernels.twin import split_heads
from foredraft.nn.rope import Rope

_QUERIES = 256  # at a time, since each brings keys that only it can see


class UnrolledAttend:
    """Step 0 runs all of a batch's rows, causally within each conversation.

    Each later step k runs the scored rows alone. Row t then sits at position t + k, and sees step
    0's rows up to t and its own row of steps 1 to k: a chain of guesses drafted from t.
    """

    def __init__(self, batch: Batch, rope: Rope | None) -> None:
        self._batch, self._rope = batch, rope
        self._history: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # by layer

    def positions(self, step: int) -> Tensor:
        batch = self._batch
        return batch.positions[batch.scored.cpu()] + step if step else batch.positions

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        history = self._history[heads.layer]
        step = len(history)
        q, k, v = rotated(heads, qkv, self._rope, self.positions(step))
        history.append((k, v))
        if step == 0:
            split = zip(*(x.split(self._batch.lengths) for x in (q, k, v)), strict=True)
            return torch.cat([attention(heads, q, k, v, _window(heads, q)) for q, k, v in split])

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
                masks = [causal, *[itself] * step]
                if heads.window:
                    masks[0] = causal.triu(first + step + 1 - heads.window)
                    masks[1:] = [itself & (step - k < heads.window) for k in range(1, step + 1)]
                outputs.append(attention(heads, q[own], keys, values, torch.cat(masks, 1)))
                row += count
        return torch.cat(outputs)


def causal_attend(rope: Rope | None) -> Attend:
    """For one whole text, with no cache."""

    def attend(heads: Heads, qkv: Tensor) -> Tensor:
        q, k, v = rotated(heads, qkv, rope, torch.arange(len(qkv)))
        return attention(heads, q, k, v, _window(heads, q))

    return attend


def rotated(
    heads: Heads, qkv: Tensor, rope: Rope | None, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = rope.table(heads.dim, positions).to(qkv.device) if rope else qkv[:, :0]
    return split_heads(heads, qkv, table)


def _window(heads: Heads, q: Tensor) -> Tensor | None:
    if not heads.window:
        return None
    return q.new_ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - heads.window)


def attention(heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """[T, heads, dim] in, [T, heads * dim] out. No mask means a causal one."""
    # Repeating KV heads keeps CUDA on its fused kernel, which takes a mask or GQA but not both.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=heads.scale)
    return out[0].transpose(0, 1).flatten(1)
