"""Sampling in one pass over the logits, with no noise or probability ever stored.

Each program finds the winner of one slice of a row, and a second kernel compares the winners.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels.gpu import launcher
from foredraft.kernels.gpu.filters import MIN_TEMPERATURE, least_kept
from foredraft.kernels.gpu.noise import UNFUSED, gumbel
from foredraft.kernels.step_operands import BatchSampling

_LOGITS_PER_SLICE = 1024


def sample(logits: Tensor, depths: Tensor, sampling: BatchSampling) -> Tensor:
    logits = logits.contiguous()
    batch_size, num_nodes, vocabulary = logits.shape
    num_slices = triton.cdiv(vocabulary, _LOGITS_PER_SLICE)
    shared = {
        "logits": logits,
        "depths": depths.contiguous(),
        "keys": sampling.keys,
        "temperatures": sampling.temperature,
        "winners": logits.new_empty((batch_size, num_nodes, num_slices), dtype=torch.int32),
        "peaks": logits.new_empty((batch_size, num_nodes, num_slices), dtype=torch.float32),
        "num_depths": sampling.keys.shape[1],
        "VOCABULARY": vocabulary,
        **UNFUSED,
    }
    launcher.launch(
        slice_winner_kernel,
        (batch_size, num_nodes, num_slices),
        bounds=least_kept(logits, sampling) if sampling.filters else None,
        LOGITS=_LOGITS_PER_SLICE,
        **shared,
    )
    samples = logits.new_empty((batch_size, num_nodes), dtype=torch.long)
    launcher.launch(
        row_winner_kernel,
        (batch_size, num_nodes),
        samples=samples,
        NUM_SLICES=num_slices,
        SLICES=launcher.padded(num_slices),
        **shared,
    )
    return samples


def perturb(logits: Tensor, depth: int, ids: Tensor, sampling: BatchSampling) -> Tensor:
    logits = logits.contiguous()
    batch_size, num_nodes, vocabulary = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    launcher.launch(
        perturb_kernel,
        (batch_size, num_nodes, triton.cdiv(vocabulary, _LOGITS_PER_SLICE)),
        logits=logits,
        peaks=logits.amax(2),
        ids=ids,
        keys=sampling.keys,
        temperatures=sampling.temperature,
        out=out,
        depth=depth,
        num_depths=sampling.keys.shape[1],
        VOCABULARY=vocabulary,
        LOGITS=_LOGITS_PER_SLICE,
        **UNFUSED,
    )
    return out


@triton.jit
def _perturbed(
    values: tl.tensor, peak: tl.tensor, ids: tl.tensor, keys: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """`Sampler.perturb`. `keys` points at the two noise keys."""
    # Shifting first keeps a tiny temperature from overflowing.
    divisor = tl.zeros_like(values) + tl.maximum(temperature, MIN_TEMPERATURE)
    noisy = tl.div_rn(values - peak, divisor) + gumbel(tl.load(keys), tl.load(keys + 1), ids)
    return tl.where(temperature > 0, noisy, values)


@triton.jit(do_not_specialize=["num_depths"])
def slice_winner_kernel(
    logits: tl.tensor,
    depths: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    bounds: tl.tensor,
    winners: tl.tensor,
    peaks: tl.tensor,
    num_depths: tl.tensor,
    VOCABULARY: tl.constexpr,
    LOGITS: tl.constexpr,
) -> None:
    """Writes the slice's winning token and greatest logit, which is -inf if it keeps no token."""
    request = tl.program_id(0)
    node = request.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    first = tl.program_id(2) * LOGITS
    ids = first + tl.arange(0, LOGITS)
    row = logits + node * VOCABULARY
    values = tl.load(row + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)
    if bounds is not None:
        values = tl.where(values >= tl.load(bounds + node), values, float("-inf"))

    peak = tl.max(values, 0)
    winner = first
    if peak > float("-inf"):
        own_keys = keys + 2 * (request * num_depths + tl.load(depths + node))
        scores = _perturbed(values, peak, ids, own_keys, tl.load(temperatures + request))
        winner = tl.minimum(first + tl.argmax(scores, 0), VOCABULARY - 1)  # in range even for NaNs
    index = node * tl.num_programs(2) + tl.program_id(2)
    tl.store(winners + index, winner)
    tl.store(peaks + index, peak)


@triton.jit(do_not_specialize=["num_depths"])
def row_winner_kernel(
    logits: tl.tensor,
    depths: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    winners: tl.tensor,
    peaks: tl.tensor,
    samples: tl.tensor,
    num_depths: tl.tensor,
    VOCABULARY: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """Scores the slices' winners again, now against the whole row's greatest logit."""
    request = tl.program_id(0)
    node = request.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    slices = tl.arange(0, SLICES)
    is_slice = slices < NUM_SLICES
    ids = tl.load(winners + node * NUM_SLICES + slices, mask=is_slice, other=0)
    peak = tl.load(peaks + node * NUM_SLICES + slices, mask=is_slice, other=float("-inf"))
    row = logits + node * VOCABULARY
    values = tl.load(row + ids, mask=peak > float("-inf"), other=float("-inf")).to(tl.float32)
    own_keys = keys + 2 * (request * num_depths + tl.load(depths + node))
    scores = _perturbed(values, tl.max(peak, 0), ids, own_keys, tl.load(temperatures + request))
    tl.store(samples + node, tl.sum(tl.where(slices == tl.argmax(scores, 0), ids, 0), 0))


@triton.jit(do_not_specialize=["depth", "num_depths"])
def perturb_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    ids: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    num_depths: tl.tensor,
    VOCABULARY: tl.constexpr,
    LOGITS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    node = request.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    columns = tl.program_id(2) * LOGITS + tl.arange(0, LOGITS)
    in_row = columns < VOCABULARY
    values = tl.load(logits + node * VOCABULARY + columns, mask=in_row, other=0.0).to(tl.float32)
    tokens = tl.load(ids + columns, mask=in_row, other=0)
    peak = tl.load(peaks + node).to(tl.float32)
    own_keys = keys + 2 * (request * num_depths + depth)
    scores = _perturbed(values, peak, tokens, own_keys, tl.load(temperatures + request))
    tl.store(out + node * VOCABULARY + columns, scores, mask=in_row)
