"""Training's attention on CUDA: one FlexAttention call for a whole batch, where that can run."""

import importlib.util
import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.errors import first_line
from foredraft.kernels.operands import Heads
from foredraft.nn.attention.block_mask import (
    BLOCK_SIZE,
    KeyRanges,
    SparseMask,
    branch_ranges,
    sparse_mask,
)
from foredraft.nn.batch import Batch

log = logging.getLogger(__name__)

_DEVICE_TYPE = "cuda"  # on a CPU, FlexAttention has no backward pass
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MIN_HEAD_SIZE = 16  # Triton's smallest matmul


class FlexBranches:
    """Attention for draft tokens that branch off one batch's text. Its layers share the masks."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._masks: dict[tuple[int, int | None, bool], SparseMask] = {}

    def __call__(
        self, heads: Heads, rows: Tensor, q: Tensor, stored: Sequence[tuple[Tensor, Tensor]]
    ) -> Tensor:
        """The arguments are those of `attend_in_chunks`, and the queries end their branches.

        Calls with branches of one length must have the same `rows`.
        """
        from foredraft.nn.attention.flex_kernel import sparse_attention

        length = sum(len(k) for k, _ in stored[1:]) // len(rows)
        kind = (length, heads.window, heads.causal)
        if kind not in self._masks:
            batch = self._batch
            queries_per_row = len(q) // len(rows)
            ranges = branch_ranges(batch, rows, length, queries_per_row, heads.window, heads.causal)
            self._masks[kind] = sparse_mask(ranges, len(batch) + length * len(rows), q.device)
        mask = self._masks[kind]

        dtype = _compute_dtype(q)
        queries = _padded([q], mask.num_queries, dtype)
        keys = _padded(_by_branch([k for k, _ in stored]), mask.num_keys, dtype)
        values = _padded(_by_branch([v for _, v in stored]), mask.num_keys, dtype)
        return sparse_attention(queries, keys, values, mask, heads.scale)[: len(q)]


def uses_flex(heads: Heads, q: Tensor) -> bool:
    """Whether these queries go to `FlexBranches`. If they should and cannot, it is logged once.

    A pass without gradients, such as an evaluation, is too rare to repay a compilation of its own.
    """
    if q.device.type != _DEVICE_TYPE or not q.requires_grad:
        return False
    dtype = _compute_dtype(q)
    return _can_run(_Variant(q.device, dtype, heads.queries, heads.kv, heads.dim, heads.scale))


class _Variant(NamedTuple):
    """All that a compiled kernel is specific to."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float | None


@cache
def _can_run(variant: _Variant) -> bool:
    obstacle = _obstacle(variant)
    if obstacle:
        log.warning("FlexAttention cannot run, since %s. Training uses dense masks.", obstacle)
    return obstacle is None


def _obstacle(variant: _Variant) -> str | None:
    if variant.head_size < _MIN_HEAD_SIZE:
        return f"the head size {variant.head_size} is below {_MIN_HEAD_SIZE}"
    if variant.dtype not in _DTYPES:
        return f"it does not take {variant.dtype}"
    if not _triton_installed():
        return "Triton is not installed"
    try:
        _trial_run(variant)
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have their own
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps a back end's error
        return f"it did not compile ({first_line(cause):.150})"
    return None


def _triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _trial_run(variant: _Variant) -> None:
    """Compile both passes now, since a failure in a step's backward pass would be too late."""
    from foredraft.nn.attention.flex_kernel import sparse_attention

    def zeros(tokens: int, heads: int) -> Tensor:
        shape = (tokens, heads, variant.head_size)
        return torch.zeros(shape, dtype=variant.dtype, device=variant.device, requires_grad=True)

    rows = torch.arange(3 * BLOCK_SIZE)
    only_itself = KeyRanges(rows, rows + 1, rows + 1, rows + 1)
    mask = sparse_mask(only_itself, 5 * BLOCK_SIZE, variant.device)
    q = zeros(mask.num_queries, variant.query_heads)
    k = zeros(mask.num_keys, variant.kv_heads)
    v = zeros(mask.num_keys, variant.kv_heads)
    out = sparse_attention(q, k, v, mask, variant.scale)
    with torch.autocast(variant.device.type, enabled=False):  # as in a step's backward pass
        torch.autograd.grad(out, [q, k, v], torch.ones_like(out))


def _compute_dtype(q: Tensor) -> torch.dtype:
    """Under autocast, a norm may leave the queries and keys wider than the values."""
    if torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return q.dtype


def _by_branch(stored: Sequence[Tensor]) -> list[Tensor]:
    """The context, and then the later steps' tokens with each branch's side by side."""
    context, *steps = stored
    if not steps:
        return [context]
    return [context, torch.stack(steps, dim=1).flatten(0, 1)]


def _padded(parts: Sequence[Tensor], tokens: int, dtype: torch.dtype) -> Tensor:
    """[tokens, heads, dim]: the parts end to end, and then zeros."""
    parts = [part.to(dtype) for part in parts]
    missing = tokens - sum(len(part) for part in parts)
    return torch.cat([*parts, parts[0].new_zeros(missing, *parts[0].shape[1:])])
