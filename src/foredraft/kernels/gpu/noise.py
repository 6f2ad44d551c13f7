"""The keyed Gumbel noise of sampling, op for op as csrc/noise.h computes it.

A kernel that calls `gumbel` is compiled with `UNFUSED`, so that it rounds as the CPU does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels.gpu import launcher

UNFUSED = {"enable_fp_fusion": False}
_IDS_PER_PROGRAM = 1024


def noise(first: int, second: int, ids: Tensor) -> Tensor:
    out = torch.empty_like(ids, dtype=torch.float32)
    launcher.launch(
        noise_kernel,
        (triton.cdiv(len(ids), _IDS_PER_PROGRAM),),
        ids=ids.contiguous(),
        out=out,
        first=first,
        second=second,
        count=len(ids),
        IDS=_IDS_PER_PROGRAM,
        **UNFUSED,
    )
    return out


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _filled(like: tl.tensor, value: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, value, tl.float32)


@triton.jit
def _log_ratio(s: tl.tensor) -> tl.tensor:
    """log((1 + s) / (1 - s)) for |s| < 0.18."""
    square = s * s
    series = tl.fma(_filled(s, 2 / 9), square, _filled(s, 2 / 7))
    series = tl.fma(series, square, _filled(s, 2 / 5))
    series = tl.fma(series, square, _filled(s, 2 / 3))
    series = tl.fma(series, square, _filled(s, 2.0))
    return series * s


@triton.jit
def _log_positive(x: tl.tensor) -> tl.tensor:
    # x = mantissa * 2**exponent, with the mantissa between the roots of a half and of two.
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    rest = _log_ratio(tl.div_rn(mantissa - 1, mantissa + 1))
    return tl.fma(exponent.to(tl.float32), _filled(x, 0.693147181), rest)


@triton.jit
def gumbel(first: tl.tensor, second: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The noise for token `ids` under two keys, of which the low 32 bits count."""
    bits = _scramble(ids.to(tl.uint32) ^ first.to(tl.uint32))
    bits = _scramble(bits + second.to(tl.uint32)) & 0x7FFFFFFF
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-31
    uniform = tl.minimum(uniform, 1 - 2.0**-24)
    # A small draw gives the winning noise, and 1 - uniform would round its bits away.
    from_small = _log_ratio(tl.div_rn(uniform, 2 - uniform))
    return -_log_positive(tl.where(uniform < 0.25, from_small, -_log_positive(1 - uniform)))


@triton.jit(do_not_specialize=["first", "second", "count"])
def noise_kernel(
    ids: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    count: tl.tensor,
    IDS: tl.constexpr,
) -> None:
    indices = tl.program_id(0) * IDS + tl.arange(0, IDS)
    is_id = indices < count
    tokens = tl.load(ids + indices, mask=is_id, other=0)
    tl.store(out + indices, gumbel(first, second, tokens), mask=is_id)
