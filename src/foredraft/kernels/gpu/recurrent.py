"""A hybrid model's ops: a short convolution, a linear recurrence, and an output gate.

All compute in fp32. A program of the recurrence keeps some columns of one head's matrix in
registers, and takes one request's steps in turn.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.kernels import state_operands
from foredraft.kernels.gpu import launcher
from foredraft.kernels.operands import Norm
from foredraft.kernels.state_operands import Conv, GateParameters, Scan, StatePass, Step

NONE = tl.constexpr(state_operands.NONE)
L2_NORM_EPS = tl.constexpr(state_operands.L2_NORM_EPS)
# The columns of `DevicePass.steps`.
LOAD, ROW, RECORD, SAVE = (tl.constexpr(index) for index in range(len(Step._fields)))
NUM_FIELDS = tl.constexpr(len(Step._fields))

_COLUMNS = 1024  # of one program of the convolution, or of a gate with no norm
_MATRIX_ENTRIES = 4096  # that one program of the recurrence holds


class DevicePass(NamedTuple):
    """A `StatePass` with all its arrays on the device."""

    states: Tensor
    records: Tensor
    earlier: Tensor
    own_records: Tensor
    steps: Tensor
    walks: Tensor


def send(state_pass: StatePass) -> DevicePass:
    """One transfer, which serves all layers."""
    arrays = (state_pass.earlier, state_pass.own_records, state_pass.steps, state_pass.walks)
    flat = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    parts = flat.to(state_pass.records.device).split([array.size for array in arrays])
    sent = [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
    return DevicePass(state_pass.states, state_pass.records, *sent)


def conv(plan: DevicePass, conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    launcher.launch(
        conv_kernel,
        (len(x), triton.cdiv(conv.channels, _COLUMNS)),
        x=x,
        weight=weight,
        bias=bias,
        out=out,
        records=plan.records,
        earlier=plan.earlier,
        own_records=plan.own_records,
        x_stride=x.stride(0),
        record_floats=plan.records.shape[1],
        record_offset=conv.record_offset,
        HISTORY=plan.earlier.shape[1],
        CHANNELS=conv.channels,
        WIDTH=conv.width,
        SILU=conv.silu,
        COLUMNS=min(_COLUMNS, launcher.padded(conv.channels)),
    )
    return out


def scan(
    plan: DevicePass, scan: Scan, qkv: Tensor, gates: Tensor, parameters: GateParameters | None
) -> Tensor:
    out = qkv.new_empty(len(qkv), scan.heads * scan.value_dim)
    keys = launcher.padded(scan.key_dim)
    columns = min(launcher.padded(scan.value_dim), max(1, _MATRIX_ENTRIES // keys))
    a_log, dt_bias = parameters or (None, None)
    launcher.launch(
        scan_kernel,
        (len(plan.walks) - 1, scan.heads, triton.cdiv(scan.value_dim, columns)),
        qkv=qkv,
        gates=gates,
        a_log=a_log,
        dt_bias=dt_bias,
        out=out,
        states=plan.states,
        records=plan.records,
        steps=plan.steps,
        walks=plan.walks,
        qkv_stride=qkv.stride(0),
        gates_stride=gates.stride(0),
        state_floats=plan.states.shape[1],
        state_offset=scan.state_offset,
        record_floats=plan.records.shape[1],
        record_offset=scan.record_offset,
        HEADS=scan.heads,
        KEY_HEADS=scan.key_heads,
        KEY_DIM=scan.key_dim,
        VALUE_DIM=scan.value_dim,
        DELTA_RULE=scan.delta_rule,
        KEYS=keys,
        COLUMNS=columns,
    )
    return out


def gate(x: Tensor, gates: Tensor, norm: Norm | None) -> Tensor:
    rows, width = x.shape
    group = len(norm.weight) if norm else min(width, _COLUMNS)
    out = x.new_empty(rows, width)
    launcher.launch(
        gate_kernel,
        (rows, triton.cdiv(width, group)),
        x=x,
        gates=gates,
        weight=norm.weight if norm else None,
        out=out,
        x_stride=x.stride(0),
        gates_stride=gates.stride(0),
        eps=norm.eps if norm else 0.0,
        WIDTH=width,
        GROUP=group,
        COLUMNS=launcher.padded(group),
        num_warps=1 if norm else 4,
    )
    return out


# The plan's arrays lie end to end, so their alignment changes from pass to pass.
@triton.jit(do_not_specialize_on_alignment=["earlier", "own_records"])
def conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    earlier: tl.tensor,
    own_records: tl.tensor,
    x_stride: tl.tensor,
    record_floats: tl.tensor,
    record_offset: tl.tensor,
    HISTORY: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    num_rows = tl.num_programs(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = columns < CHANNELS
    recorded = records + record_offset + columns

    own = tl.load(x + row * x_stride + columns, mask=in_row, other=0.0).to(tl.float32)
    total = own * tl.load(weight + (WIDTH - 1) * CHANNELS + columns, mask=in_row, other=0.0)
    for distance in tl.static_range(1, WIDTH):
        source = tl.load(earlier + (row + 1) * HISTORY - distance).to(tl.int64)
        in_pass = in_row & (source != NONE) & (source < num_rows)
        is_stored = in_row & (source >= num_rows)
        value = tl.load(x + source * x_stride + columns, mask=in_pass, other=0.0).to(tl.float32)
        value += tl.load(recorded + (source - num_rows) * record_floats, mask=is_stored, other=0.0)
        taps = weight + (WIDTH - 1 - distance) * CHANNELS + columns
        total += value * tl.load(taps, mask=in_row, other=0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask=in_row, other=0.0)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + row * CHANNELS + columns, total, mask=in_row)
    record = tl.load(own_records + row).to(tl.int64)
    tl.store(recorded + record * record_floats, own, mask=in_row & (record != NONE))


@triton.jit(do_not_specialize_on_alignment=["steps", "walks"])
def scan_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    records: tl.tensor,
    steps: tl.tensor,
    walks: tl.tensor,
    qkv_stride: tl.tensor,
    gates_stride: tl.tensor,
    state_floats: tl.tensor,
    state_offset: tl.tensor,
    record_floats: tl.tensor,
    record_offset: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    walk = tl.program_id(0)
    head = tl.program_id(1)
    keys = tl.arange(0, KEYS)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key = keys < KEY_DIM
    in_value = columns < VALUE_DIM
    in_matrix = in_key[:, None] & in_value[None, :]
    entries = state_offset + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + columns[None, :]
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + keys

    matrix = tl.zeros((KEYS, COLUMNS), tl.float32)
    for step in range(tl.load(walks + walk), tl.load(walks + walk + 1)):
        fields = steps + step * NUM_FIELDS
        load = tl.load(fields + LOAD).to(tl.int64)
        row = tl.load(fields + ROW).to(tl.int64)
        record = tl.load(fields + RECORD).to(tl.int64)
        save = tl.load(fields + SAVE).to(tl.int64)
        update = records + record * record_floats + record_offset + head * (KEY_DIM + VALUE_DIM + 1)
        if load != NONE:
            tl.debug_barrier()  # this program may have written the state and the records it replays
            stored = states + load * state_floats + entries
            matrix = tl.load(stored, mask=in_matrix & (load >= 0), other=0.0)

        if row == NONE:
            k = tl.load(update + keys, mask=in_key, other=0.0)
            u = tl.load(update + KEY_DIM + columns, mask=in_value, other=0.0)
            matrix = tl.load(update + KEY_DIM + VALUE_DIM) * matrix + k[:, None] * u[None, :]
        else:
            own = qkv + row * qkv_stride
            q = tl.load(own + key_columns, mask=in_key, other=0.0).to(tl.float32)
            own += KEY_HEADS * KEY_DIM
            k = tl.load(own + key_columns, mask=in_key, other=0.0).to(tl.float32)
            own += KEY_HEADS * KEY_DIM
            u = tl.load(own + head * VALUE_DIM + columns, mask=in_value, other=0.0).to(tl.float32)
            strength, decay = _gates(gates + row * gates_stride, a_log, dt_bias, head, HEADS)
            matrix *= decay
            if DELTA_RULE:
                q *= tl.rsqrt((tl.sum(q * q, 0) + L2_NORM_EPS) * KEY_DIM)
                k *= tl.rsqrt(tl.sum(k * k, 0) + L2_NORM_EPS)
                u -= tl.sum(k[:, None] * matrix, 0)
            u *= strength
            matrix += k[:, None] * u[None, :]
            outputs = out + (row * HEADS + head) * VALUE_DIM + columns
            tl.store(outputs, tl.sum(q[:, None] * matrix, 0), mask=in_value)
            if record != NONE:  # each program of a head writes the same key and decay
                tl.store(update + keys, k, mask=in_key)
                tl.store(update + KEY_DIM + columns, u, mask=in_value)
                tl.store(update + KEY_DIM + VALUE_DIM, decay)
        if save != NONE:
            tl.debug_barrier()  # every warp has loaded the state that this overwrites
            tl.store(states + save * state_floats + entries, matrix, mask=in_matrix)


@triton.jit
def _gates(
    gates: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One head's strength and decay, from its token's row of gates."""
    strength = tl.load(gates + head).to(tl.float32)
    log_decay = tl.load(gates + HEADS + head).to(tl.float32)
    if a_log is not None:
        strength = 1 / (1 + tl.exp(-strength))
        step = log_decay + tl.load(dt_bias + head)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        log_decay = -tl.exp(tl.load(a_log + head)) * softplus
    return strength, tl.exp(log_decay)


@triton.jit
def gate_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gates_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    members = tl.arange(0, COLUMNS)
    columns = tl.program_id(1) * GROUP + members
    in_group = (members < GROUP) & (columns < WIDTH)
    values = tl.load(x + row * x_stride + columns, mask=in_group, other=0.0).to(tl.float32)
    gate = tl.load(gates + row * gates_stride + columns, mask=in_group, other=0.0).to(tl.float32)
    if weight is not None:
        gains = tl.load(weight + members, mask=in_group, other=0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, 0) / GROUP + eps) * gains * gate
    tl.store(out + row * WIDTH + columns, values * tl.sigmoid(gate), mask=in_group)
