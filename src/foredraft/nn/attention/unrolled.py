"""Attention for training a drafter on its own outputs, with the masks that decoding will have."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_attention import split_heads
from foredraft.nn.attention.flex import FlexBranches, uses_flex
from foredraft.nn.batch import Batch
from foredraft.nn.rope import Rope
from foredraft.nn.transfer import take, upload

_QUERIES = 256  # in one chunk. Each query brings keys that only it sees, so chunks are kept small
# With a longer context, a chunk's keys and mask are recomputed for the backward pass. Kept, they
# would grow with the square of the length.
_KEPT_CONTEXT = 512

KeysValues = tuple[Tensor, Tensor]  # each [T, KV heads, dim]


class UnrolledAttend:
    """Attention for EAGLE-3's training-time test. A layer's k-th call is step k of the unrolling.

    Step 0 runs all of a batch's tokens, causally within each conversation. Each later step runs the
    scored tokens alone. At step k, token t sits at position t + k. It attends to step 0's tokens up
    to t, and to itself at steps 1 to k, just as a chain drafted from t would.
    """

    def __init__(self, batch: Batch, rope: Rope | None) -> None:
        self._batch = batch
        self._rope = rope
        self._history: dict[int, list[KeysValues]] = defaultdict(list)  # by layer, then by step
        self._flex = FlexBranches(batch)

    def rows(self, step: int) -> Tensor:
        """The rows of the batch that this rank runs at a step."""
        batch = self._batch
        if step == 0:
            return torch.arange(len(batch))[batch.own]
        return batch.own_of(batch.scored)

    def positions(self, step: int) -> Tensor:
        return self._batch.positions[self.rows(step)] + step

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        batch = self._batch
        history = self._history[heads.layer]
        step = len(history)
        q, k, v = rotated(heads, qkv, self._rope, self.positions(step))
        history.append(whole_context(batch, k, v) if step == 0 else (k, v))
        if uses_flex(heads, q):
            return self._flex(heads, self.rows(step), q, history)
        if step == 0 and batch.group.size == 1 and not heads.window:
            return _causal_attention_by_conversation(heads, q, k, v, batch.lengths)

        def mask(positions: Tensor, context_positions: Tensor) -> Tensor:
            window = heads.window or torch.inf
            distance = positions[:, None] - context_positions
            step_0 = (distance >= 0) & (distance + step < window)
            itself = torch.eye(len(positions), dtype=torch.bool, device=positions.device)
            later_steps = [itself & (step - earlier < window) for earlier in range(1, step + 1)]
            return torch.cat([step_0, *later_steps], dim=1)

        return attend_in_chunks(heads, batch, self.rows(step), q, history, mask)


def whole_context(batch: Batch, k: Tensor, v: Tensor) -> KeysValues:
    """The whole batch's keys and values, gathered from each rank's under context parallelism."""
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
    """Attention for draft tokens that branch off the batch's text at the ascending `rows`.

    Each row has the same number of queries in `q`, and those may attend to its conversation up to
    that row. `stored[0]` is the whole batch's context. The rest of `stored` are the draft tokens'
    own keys and values, which line up with `q`.

    `mask` is given the positions of a chunk's rows and of its context. It returns [queries, keys],
    where the keys are that context, and then the chunk's part of each of the rest of `stored`.
    """
    (context_k, context_v), *drafts = stored
    queries_per_row = len(q) // len(rows)

    def attend_chunk(chunk: Tensor, start: int, chunk_q: Tensor, *draft_kv: Tensor) -> Tensor:
        """`draft_kv` is the chunk's draft keys and draft values, alternating."""
        end = int(chunk[-1]) + 1
        positions = upload(batch.positions[chunk], q.device)
        chunk_mask = mask(positions, upload(batch.positions[start:end], q.device))
        # Without a product, each one's gradient would be a view that keeps the context's alive.
        copies = [tensor * 1 for tensor in draft_kv]
        keys = torch.cat([context_k[start:end], *copies[0::2]])
        values = torch.cat([context_v[start:end], *copies[1::2]])
        return attention(heads, chunk_q, keys, values, chunk_mask)

    chunks = _split_rows(batch, rows, max_rows=max(1, _QUERIES // queries_per_row))
    sizes = [queries_per_row * len(chunk) for chunk in chunks]
    split_q = q.split(sizes)
    split_drafts = [tensor.split(sizes) for keys_values in drafts for tensor in keys_values]
    outputs = []
    for index, chunk in enumerate(chunks):
        # The context starts with the conversation, or with the first row's sliding window.
        lookback = min(int(batch.positions[chunk[0]]), heads.window or len(batch))
        start = int(chunk[0]) - lookback
        tensors = [split_q[index], *(pieces[index] for pieces in split_drafts)]
        if int(chunk[-1]) - start > _KEPT_CONTEXT and torch.is_grad_enabled():
            outputs.append(checkpoint(attend_chunk, chunk, start, *tensors, use_reentrant=False))
        else:
            outputs.append(attend_chunk(chunk, start, *tensors))
    return torch.cat(outputs)


def _split_rows(batch: Batch, rows: Tensor, max_rows: int) -> list[Tensor]:
    """Split the ascending `rows` into chunks that each lie within one conversation."""
    _, counts = batch.conversations[rows].unique_consecutive(return_counts=True)
    by_conversation = rows.split(counts.tolist())
    return [chunk for conversation in by_conversation for chunk in conversation.split(max_rows)]


def _causal_attention_by_conversation(
    heads: Heads, q: Tensor, k: Tensor, v: Tensor, lengths: list[int]
) -> Tensor:
    conversations = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([attention(heads, q, k, v, mask=None) for q, k, v in conversations])


def rotated(
    heads: Heads, qkv: Tensor, rope: Rope | None, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [T, heads, dim], after QK norm and RoPE at `positions`."""
    if rope is None:
        return split_heads(heads, qkv, qkv[:, :0])  # a table of no width rotates nothing
    # The host computes the table, so it does each position once, however many tokens have it.
    distinct, table_rows = positions.unique(return_inverse=True)
    table = upload(rope.table(heads.dim, distinct), qkv.device)
    return split_heads(heads, qkv, take(table, table_rows))


def attention(heads: Heads, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """[T, heads, dim] in, [T, heads * dim] out. No mask means a causal one."""
    # Repeating KV heads keeps CUDA on its fused kernel, which takes a mask or GQA but not both.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=heads.scale)
    return out[0].transpose(0, 1).flatten(1)
