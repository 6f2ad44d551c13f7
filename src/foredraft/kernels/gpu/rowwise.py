"""RMS norm and SwiGLU. Both compute in fp32, and round once."""

import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels.gpu import launcher
from foredraft.kernels.operands import Norm

_SWIGLU_COLUMNS = 1024  # of one program
_COLUMNS_PER_WARP = 512


def rms_norm(x: Tensor, norm: Norm, out: Tensor, copy: Tensor | None = None) -> None:
    """Norm `x` [T, width] into `out`, and copy it to the contiguous `copy` on the way."""
    rows, width = x.shape
    columns = launcher.padded(width)
    launcher.launch(
        rms_norm_kernel,
        (rows,),
        x=x,
        weight=norm.weight,
        out=out,
        copy=copy,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        eps=norm.eps,
        WIDTH=width,
        COLUMNS=columns,
        num_warps=min(16, max(1, columns // _COLUMNS_PER_WARP)),
    )


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, from a contiguous [T, 2 * width]."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _SWIGLU_COLUMNS))
    launcher.launch(
        swiglu_kernel, grid, gate_up=gate_up, out=out, WIDTH=width, COLUMNS=_SWIGLU_COLUMNS
    )
    return out


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    in_row = columns < WIDTH
    stored = tl.load(x + row * x_stride + columns, mask=in_row, other=0.0)
    if copy is not None:
        tl.store(copy + row * WIDTH + columns, stored, mask=in_row)
    values = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    gains = tl.load(weight + columns, mask=in_row, other=0.0).to(tl.float32)
    tl.store(out + row * out_stride + columns, values * scale * gains, mask=in_row)


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = columns < WIDTH
    gates = gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, mask=in_row, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=in_row, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=in_row)
