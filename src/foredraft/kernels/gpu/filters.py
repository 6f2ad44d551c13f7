"""Top-k and top-p with no sort: a radix search for the least logit that each row keeps.

Floats are searched as unsigned keys of the same order. Each pass over the logits settles four more
bits, by weighing the logits at or above 16 candidates. So bf16 takes four passes for each filter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.core import sampling as host_sampling
from foredraft.kernels.gpu import launcher
from foredraft.kernels.step_operands import BatchSampling

MIN_TEMPERATURE = tl.constexpr(host_sampling.MIN_TEMPERATURE)
# The groups of four bits that tell a dtype's values apart, once they are widened to fp32.
DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}
_LOGITS_PER_ROUND = 1024
_KEY_OF_MINUS_INFINITY = tl.constexpr(0x007FFFFF)  # lower keys are NaNs


def least_kept(logits: Tensor, sampling: BatchSampling) -> Tensor:
    """[B, N] fp32, for contiguous logits [B, N, V]: a bound that only kept logits reach."""
    batch_size, num_nodes, vocabulary = logits.shape
    bounds = logits.new_empty((batch_size, num_nodes), dtype=torch.float32)
    launcher.launch(
        least_kept_kernel,
        (batch_size, num_nodes),
        logits=logits,
        temperatures=sampling.temperature,
        top_ks=sampling.top_k,
        top_ps=sampling.top_p,
        bounds=bounds,
        VOCABULARY=vocabulary,
        DIGITS=DIGITS[logits.dtype],
        LOGITS=_LOGITS_PER_ROUND,
        num_warps=8,
    )
    return bounds


@triton.jit
def _float_of(key: tl.tensor) -> tl.tensor:
    """The float whose rank among all floats is `key`, an int64 below 2**32."""
    key = tl.maximum(key, _KEY_OF_MINUS_INFINITY)
    bits = tl.where((key >> 31) == 1, key & 0x7FFFFFFF, ~key)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _load(
    row: tl.tensor, first: tl.tensor, VOCABULARY: tl.constexpr, LOGITS: tl.constexpr
) -> tl.tensor:
    ids = first + tl.arange(0, LOGITS)
    return tl.load(row + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _search(
    row: tl.tensor,
    goal: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    DIGITS: tl.constexpr,
    LOGITS: tl.constexpr,
) -> tl.tensor:
    """The greatest bound such that the logits which reach it weigh `goal` or more.

    Each weighs 1. `BY_MASS`, each weighs its probability among those that reach `floor`.
    """
    digits = tl.arange(0, 16).to(tl.int64)
    key = tl.zeros([], tl.int64)
    for place in range(DIGITS):
        shift = 28 - 4 * place
        bounds = _float_of(key | (digits << shift))
        reached = tl.zeros([16, LOGITS], tl.float32)
        for first in tl.range(0, VOCABULARY, LOGITS, num_stages=4):
            values = _load(row, first, VOCABULARY, LOGITS)
            weights = tl.full([LOGITS], 1.0, tl.float32)
            if BY_MASS:
                weights = tl.where(values >= floor, tl.exp((values - peak) / temperature), 0.0)
            reached += tl.where(values[None, :] >= bounds[:, None], weights[None, :], 0.0)
        totals = tl.sum(reached, 1)
        if BY_MASS:
            # The first round's lowest bound lets in everything.
            goal = tl.where(place == 0, goal * tl.max(totals, 0), goal)
        key |= tl.max(tl.where(totals >= goal, digits, 0), 0) << shift
    return _float_of(key)


@triton.jit
def least_kept_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    bounds: tl.tensor,
    VOCABULARY: tl.constexpr,
    DIGITS: tl.constexpr,
    LOGITS: tl.constexpr,
) -> None:
    """One program for each node. A filter that its request does not use costs nothing."""
    request = tl.program_id(0)
    node = request.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    row = logits + node * VOCABULARY
    temperature = tl.maximum(tl.load(temperatures + request), MIN_TEMPERATURE)
    top_k = tl.load(top_ks + request).to(tl.float32)
    top_p = tl.load(top_ps + request)

    bound = tl.full([], float("-inf"), tl.float32)
    if top_k < VOCABULARY:
        bound = _search(row, top_k, bound, bound, temperature, False, VOCABULARY, DIGITS, LOGITS)
    if top_p < 1:
        peaks = tl.full([LOGITS], float("-inf"), tl.float32)
        for first in tl.range(0, VOCABULARY, LOGITS, num_stages=4):
            peaks = tl.maximum(peaks, _load(row, first, VOCABULARY, LOGITS))
        peak = tl.max(peaks, 0)
        nucleus = _search(row, top_p, bound, peak, temperature, True, VOCABULARY, DIGITS, LOGITS)
        # A top-p so small that it rounds to no mass still keeps the likeliest token.
        bound = tl.maximum(bound, tl.where(nucleus <= peak, nucleus, peak))
    tl.store(bounds + node, bound)
