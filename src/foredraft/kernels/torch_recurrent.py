"""Convolutions and linear recurrences over stored states, in plain PyTorch. They run in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.state_operands import (
    EMPTY,
    L2_NORM_EPS,
    NONE,
    Conv,
    GateParameters,
    Scan,
    StatePass,
    Step,
)


class TorchRecur:
    """`Recur` in torch ops, one token at a time. It is the other kernels' reference."""

    def __init__(self, state_pass: StatePass) -> None:
        self._states = state_pass.states
        self._records = state_pass.records
        self._steps = [Step(*step) for step in state_pass.steps.tolist()]
        device = state_pass.records.device
        num_rows = len(state_pass.earlier)

        # A convolution gathers from the pass's rows, then the records that it reads, then zeros.
        earlier = torch.from_numpy(state_pass.earlier).long()
        is_stored = earlier >= num_rows
        stored, order = earlier[is_stored].unique(return_inverse=True)
        earlier[is_stored] = num_rows + order
        self._read_records = (stored - num_rows).to(device)
        self._windows = torch.cat([earlier, torch.arange(num_rows)[:, None]], dim=1).to(device)

        own_records = torch.from_numpy(state_pass.own_records).long()
        (recorded_rows,) = torch.where(own_records != NONE)
        self._recorded_rows = recorded_rows.to(device)
        self._written_records = own_records[recorded_rows].to(device)

    def conv(self, conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = self._records[:, conv.record_offset : conv.record_offset + conv.channels]
        zeros = inputs.new_zeros(1, conv.channels)  # last, so that NONE indexes it
        sources = torch.cat([x.float(), inputs[self._read_records], zeros])
        out = (sources[self._windows[:, -conv.width :]] * weight).sum(1)
        inputs[self._written_records] = sources[self._recorded_rows]
        if bias is not None:
            out = out + bias
        return (F.silu(out) if conv.silu else out).to(x.dtype)

    def scan(
        self, scan: Scan, qkv: Tensor, gates: Tensor, parameters: GateParameters | None
    ) -> Tensor:
        q, k, v = _split_heads(scan, qkv.float())
        strengths, decays = _gates(gates.float(), parameters)
        states = _part(self._states, scan.state_offset, scan.heads, scan.key_dim, scan.value_dim)
        records = _part(self._records, scan.record_offset, scan.heads, scan.update_size)

        out = torch.empty_like(v)
        empty = v.new_zeros(scan.heads, scan.key_dim, scan.value_dim)
        state = empty
        for load, row, record, save in self._steps:
            if load != NONE:
                state = empty if load == EMPTY else states[load]
            if row == NONE:
                key, update, decay = records[record].split([scan.key_dim, scan.value_dim, 1], dim=1)
            else:
                key, update, decay = k[row], v[row], decays[row]
                if scan.delta_rule:
                    update = update - decay * (key[:, None] @ state)[:, 0]
                update = strengths[row] * update
            state = decay[:, None] * state + key[:, :, None] * update[:, None]
            if row != NONE:
                out[row] = (q[row, :, None] @ state)[:, 0]
                if record != NONE:
                    records[record] = torch.cat([key, update, decay], dim=1)
            if save != NONE:
                states[save] = state
        return out.flatten(1).to(qkv.dtype)


def _split_heads(scan: Scan, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [T, heads, its size]."""
    q, k, v = qkv.split(scan.qkv_widths, dim=1)
    q, k = (x.unflatten(1, (scan.key_heads, -1)) for x in (q, k))
    if scan.delta_rule:
        q, k = (x * (x.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt() for x in (q, k))
        q = q * scan.key_dim**-0.5
    q, k = (x.repeat_interleave(scan.heads // scan.key_heads, dim=1) for x in (q, k))
    return q, k, v.unflatten(1, (scan.heads, -1))


def _gates(gates: Tensor, parameters: GateParameters | None) -> tuple[Tensor, Tensor]:
    """The strengths and the decays, each [T, heads, 1]."""
    strengths, log_decays = gates.chunk(2, dim=1)
    if parameters:
        strengths = strengths.sigmoid()
        log_decays = -parameters.a_log.exp() * F.softplus(log_decays + parameters.dt_bias)
    return strengths[..., None], log_decays.exp()[..., None]


def _part(storage: Tensor, offset: int, *shape: int) -> Tensor:
    """A view [rows, *shape] of each row's floats from `offset` on."""
    return storage[:, offset : offset + torch.Size(shape).numel()].unflatten(1, shape)
