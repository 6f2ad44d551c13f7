"""Attention for training a drafter on its own outputs, with the masks that decoding will have."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_ops import split_heads
from foredraft.nn.batch import Batch
from foredraft.nn.rope import Rope

_QUERIES = 256  # at a time, since each brings keys that only it can see
_KEPT_CONTEXT = 512  # with more, a chunk's keys and mask are made again for the backward pass

KeysValues = tuple[Tensor, Tensor]


class UnrolledAttend:
    """Step 0 runs all of a batch's rows, causally within each conversation.

    Each later step k runs the scored rows alone. Row t then sits at position t + k, and sees step
    0's rows up to t and its own row of steps 1 to k: a chain of guesses drafted from t.
    """

    def __init__(self, batch: Batch, rope: Rope | None) -> None:
        self._batch, self._rope = batch, rope
        self._history: dict[int, list[KeysValues]] = defaultdict(list)  # by layer

    def rows(self, step: int) -> Tensor:
        batch = self._batch
        return batch.own_of(batch.scored) if step else torch.arange(len(batch))[batch.own]

    def positions(self, step: int) -> Tensor:
        return self._batch.positions[self.rows(step)] + step

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        batch, history = self._batch, self._history[heads.layer]
        step = len(history)
        q, k, v = rotated(heads, qkv, self._rope, self.positions(step))
        history.append((k, v) if step else whole_context(batch, k, v))
        if step == 0 and batch.group.size == 1 and not heads.window:
            split = zip(*(x.split(batch.lengths) for x in (q, k, v)), strict=True)
            return torch.cat([attention(heads, q, k, v, None) for q, k, v in split])

        def mask(positions: Tensor, context: Tensor) -> Tensor:
            back, window = positions[:, None] - context, heads.window or torch.inf
            itself = torch.eye(len(positions), dtype=torch.bool, device=positions.device)
            later = (itself & (step - k < window) for k in range(1, step + 1))
            return torch.cat([(back >= 0) & (back + step < window), *later], dim=1)

        return attend_in_chunks(heads, batch, self.rows(step), q, history, mask)


def whole_context(batch: Batch, k: Tensor, v: Tensor) -> KeysValues:
    """The keys and values of all rows, from those of this member's own."""
    if batch.group.size == 1:
        return k, v
    k, v = batch.group.all_gather(torch.stack([k, v], dim=1), len(batch)).unbind(1)
    return k, v


def attend_in_chunks(
    heads: Heads,
    batch: Batch,
    rows: Tensor,
    q: Tensor,
    stored: Sequence[KeysValues],
    mask: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Each of the ascending `rows` has as many queries, and sees its conversation up to itself.

    `stored` is the whole batch's context, then any keys and values that line up with `q`. `mask`
    takes the positions of a chunk's rows and of its context, and covers all of those keys.
    """
    each, outputs, (context, *private) = len(q) // len(rows), [], stored

    def run(chunk: Tensor, first: int, *parts: Tensor) -> Tensor:
        end, positions = int(chunk[-1]) + 1, batch.positions[chunk]
        seen = mask(positions.to(q.device), batch.positions[first:end].to(q.device))
        # Without a product, each part's gradient would be a view that keeps the context's alive.
        own = [part * 1 for part in parts[1:]]
        keys, values = (torch.cat([context[n][first:end], *own[n::2]]) for n in (0, 1))
        return attention(heads, parts[0], keys, values, seen)

    counts = batch.conversations[rows].unique_consecutive(return_counts=True)[1].tolist()
    chunks = [c for part in rows.split(counts) for c in part.split(max(1, _QUERIES // each))]
    sizes = [each * len(chunk) for chunk in chunks]
    pieces = (x.split(sizes) for x in (q, *(x for pair in private for x in pair)))
    for chunk, *parts in zip(chunks, *pieces, strict=True):
        first = int(chunk[0]) - min(int(batch.positions[chunk[0]]), heads.window or len(batch))
        if int(chunk[-1]) - first > _KEPT_CONTEXT and torch.is_grad_enabled():
            # Kept, these would grow with the square of the length.
            outputs.append(checkpoint(run, chunk, first, *parts, use_reentrant=False))
        else:
            outputs.append(run(chunk, first, *parts))
    return torch.cat(outputs)


def rotated(
    heads: Heads, qkv: Tensor, rope: Rope | None, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = rope.table(heads.dim, positions).to(qkv.device) if rope else qkv[:, :0]
    return split_heads(heads, qkv, table)


def attention(heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """[T, heads, dim] in, [T, heads * dim] out. No mask means a causal one."""
    # Repeating KV heads keeps CUDA on its fused kernel, which takes a mask or GQA but not both.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=heads.scale)
    return out[0].transpose(0, 1).flatten(1)
