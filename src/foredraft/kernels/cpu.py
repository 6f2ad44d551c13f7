"""The ops in C, for CPUs: packed weights in their own precision, and fp32 activations.

Each `_cpu.NAME(...)` call only encodes an op as bytes, whose fields are those of its struct in
csrc/ops.h. `_cpu.run` executes any number of them. C sees only addresses, so every shape and stride
that it relies on is checked here.
"""

import copy
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foredraft.core.layout import Layout
from foredraft.kernels import _cpu
from foredraft.kernels.memory import Arena, untouched_zeros
from foredraft.kernels.operands import BLOCK, Attend, Heads, Norm, Pages
from foredraft.kernels.packing import DTYPE_CODES, Packed, pack
from foredraft.kernels.quantized import Weight
from foredraft.kernels.state_operands import Conv, GateParameters, Recur, Scan, StatePass
from foredraft.kernels.torch_ops import Kernels, Stack

LEVELS = _cpu.instruction_sets()  # those that this processor runs, slowest first
# The most tokens for which a recorded pass is replayed. With more, Python's share of the time is
# too small to matter.
_TAPE_ROWS = 32
_FLOAT_BYTES = 4
_INDEX_BYTES = 8
_NO_PAGING = (0,) * 11  # in place of `_CpuAttend.paging`


class CpuKernels(Kernels):
    """The C kernels for the instruction set `LEVELS[level]`."""

    exact = True
    reads_blocks = True

    def __init__(self, level: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32, f"native {LEVELS[level]}")
        self._level = level
        self._arena = Arena()
        # The tape being recorded, if any. It is in a list so that copies of these kernels share it.
        self._recording: list[_Tape] = []

    def pack(self, weight: Weight, bias: Tensor | None, gated: bool) -> Packed:
        return pack(weight, bias, gated, self.bits, self._arena)

    def quantizing(self, bits: int) -> Kernels:
        other = copy.copy(self)
        other.bits = bits
        other._arena = Arena()
        return other

    def caching_in(self, dtype: torch.dtype) -> Kernels:
        other = copy.copy(self)
        other.cache_dtype = dtype
        return other

    def linear(
        self, x: Tensor, matrix: Packed, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        rows = x.shape[0]
        out = self._new(rows, matrix.outputs)
        inputs = _address(x, rows, matrix.inputs)
        residuals = _address(residual, rows, matrix.outputs)
        ops = b""
        for part in matrix.parts:
            offset = _FLOAT_BYTES * part.column
            adds_residual = residual is not None and part.is_final
            ops += _cpu.linear(
                part.fields,
                inputs,
                _norm_address(norm, matrix.inputs),
                0 if part.bias is None else part.bias.data_ptr(),
                residuals + offset if adds_residual else 0,
                out.data_ptr() + offset,
                part.outputs,
                part.gate,
                matrix.outputs,
                norm.eps if norm else 0.0,
            )
        self._launch(ops, rows)
        return out

    def gather(self, matrix: Packed, ids: Tensor) -> Tensor:
        (part,) = matrix.parts  # an embedding is of one type
        listed = ids.tolist()
        if not 0 <= min(listed) <= max(listed) < matrix.outputs:
            raise IndexError(f"a token id is outside the {matrix.outputs} rows of the embedding")
        ids = ids.long().contiguous()
        out = torch.empty(len(listed), matrix.inputs, dtype=torch.float32)
        self._run(_cpu.gather(part.fields, ids.data_ptr(), out.data_ptr()), len(listed))
        return out

    def norm(self, parts: Sequence[tuple[Tensor, Norm]]) -> Tensor:
        rows = parts[0][0].shape[0]
        out_width = sum(x.shape[1] for x, _ in parts)
        out = self._new(rows, out_width)
        ops = b""
        column = 0
        for x, norm in parts:
            width = x.shape[1]
            assert x.dtype is torch.float32 and x.shape[0] == rows and x.stride(1) == 1
            weight = _address(norm.weight, width)
            destination = out.data_ptr() + _FLOAT_BYTES * column
            ops += _cpu.norm(
                x.data_ptr(), weight, destination, width, x.stride(0), out_width, norm.eps
            )
            column += width
        self._launch(ops, rows)
        return out

    def gate(self, x: Tensor, gates: Tensor, norm: Norm | None) -> Tensor:
        rows, width = x.shape
        group = len(norm.weight) if norm else width
        assert width % group == 0
        out = self._new(rows, width)
        op = _cpu.gating(
            _address(x, rows, width),
            _address_of_columns(gates, rows, width),
            _norm_address(norm, group),
            out.data_ptr(),
            width,
            group,
            gates.stride(0),
            norm.eps if norm else 0.0,
        )
        self._launch(op, rows)
        return out

    def noise(self, first: int, second: int, ids: Tensor) -> Tensor:
        assert ids.dtype is torch.int32 and ids.is_cpu and ids.is_contiguous()
        out = torch.empty(ids.shape, dtype=torch.float32)
        self._run(_cpu.noise(ids.data_ptr(), out.data_ptr(), first, second), ids.numel())
        return out

    def argmax(self, logits: Tensor) -> list[int]:
        return self._top_k(logits, 1, None).tolist()

    def top_k(self, logits: Tensor, k: int) -> tuple[list[list[int]], list[list[float]]]:
        probs = array("f", bytes(_FLOAT_BYTES * k * logits.shape[0]))
        indices = self._top_k(logits, k, probs)
        starts = range(0, len(probs), k)
        return (
            [indices[start : start + k].tolist() for start in starts],
            [probs[start : start + k].tolist() for start in starts],
        )

    def _top_k(self, logits: Tensor, k: int, probs: "array[float] | None") -> "array[int]":
        """The indices [rows * k]. Their probabilities are written to `probs`, if it is given."""
        rows, width = logits.shape
        assert 0 < k <= width
        indices = array("q", bytes(_INDEX_BYTES * k * rows))
        probs_address = probs.buffer_info()[0] if probs else 0
        indices_address = indices.buffer_info()[0]
        op = _cpu.top_k(_address(logits, rows, width), probs_address, indices_address, width, k)
        self._run(op, rows)
        return indices

    def new_blocks(self, layers: int, heads: int, blocks: int, dim: int) -> tuple[Tensor, Tensor]:
        # Keys are stored transposed and values padded, so that one inner loop reads both.
        padded_dim = dim + -dim % BLOCK
        keys = untouched_zeros((layers, heads, blocks, dim, BLOCK), self.cache_dtype)
        values = untouched_zeros((layers, heads, blocks, BLOCK, padded_dim), self.cache_dtype)
        return keys.transpose(3, 4), values[..., :dim]

    def attend(self, pages: Pages, layout: Layout) -> Attend:
        return _CpuAttend(self, pages, layout)

    def recur(self, state_pass: StatePass) -> Recur:
        return _CpuRecur(self, state_pass)

    def compile(self, stack: Stack) -> Stack:
        """Record the stack's ops once and replay them in C, as a CUDA graph does on a GPU.

        `stack` may call only `linear`, `norm`, `gate`, its `attend` and its `recur`, and take
        views: while it is recorded no op runs, so any other use of a tensor would read garbage.
        """
        tape: _Tape | None = None

        def replay(
            attend: _CpuAttend, *inputs: Tensor, recur: _CpuRecur | None = None
        ) -> tuple[Tensor, ...]:
            nonlocal tape
            rows = attend.rows
            layers = partial(stack, recur=recur) if recur else stack
            if rows > _TAPE_ROWS:
                return layers(attend, *inputs)
            if tape is None:
                tape = self._record(layers, attend, inputs)
            buffers, outputs = tape.views(rows)
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor)
            self._run(tape.ops, rows, attend.paging + recur.fields if recur else attend.paging)
            return outputs

        return replay

    @torch.inference_mode(False)  # the buffers outlive the pass, and the next may be in any mode
    @torch.no_grad()
    def _record(self, stack: Stack, attend: Attend, inputs: Sequence[Tensor]) -> "_Tape":
        tape = _Tape()
        self._recording.append(tape)
        try:
            tape.inputs = [tape.new(tensor.shape[1]) for tensor in inputs]
            tape.outputs = stack(attend, *tape.inputs)
        finally:
            self._recording.clear()
        return tape

    def _new(self, rows: int, width: int) -> Tensor:
        """An op's output: a new tensor, or while recording one of the tape's buffers."""
        if self._recording:
            return self._recording[0].new(width)
        return torch.empty(rows, width, dtype=torch.float32)

    def _launch(self, ops: bytes, rows: int, paging: tuple[int, ...] = ()) -> None:
        """Run the ops, or while recording add them to the tape."""
        if self._recording:
            self._recording[0].ops += ops
        else:
            self._run(ops, rows, paging)

    def _run(self, ops: bytes, rows: int, paging: tuple[int, ...] = ()) -> None:
        _cpu.run(self._level, ops, rows, torch.get_num_threads(), *paging)


class _Tape:
    """Recorded ops, on fixed buffers of _TAPE_ROWS rows. A replay uses only the first rows."""

    def __init__(self) -> None:
        self.ops = b""
        self.inputs: Sequence[Tensor] = ()
        self.outputs: Sequence[Tensor] = ()
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # buffers, by width
        self._views: dict[int, tuple[tuple[Tensor, ...], tuple[Tensor, ...]]] = {}

    def new(self, width: int) -> Tensor:
        """A buffer that is reused once the stack drops it, so that all layers share a few."""
        free = self._free[width]
        buffer = free.pop() if free else torch.empty(_TAPE_ROWS, width, dtype=torch.float32)
        # The array lives exactly as long as the tensor made from it, or any view of that.
        lease = buffer.numpy()
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)

    def views(self, rows: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The first `rows` rows of the inputs, and of the outputs."""
        if rows not in self._views:
            inputs = tuple(tensor[:rows] for tensor in self.inputs)
            outputs = tuple(tensor[:rows] for tensor in self.outputs)
            self._views[rows] = inputs, outputs
        return self._views[rows]


class _CpuAttend:
    """Paged tree attention for one pass, in C."""

    def __init__(self, kernels: CpuKernels, pages: Pages, layout: Layout) -> None:
        tokens = array("i")  # a `Row` of csrc/ops.h for each
        branches = array("i")  # their branches, end to end
        for slot, prefix, branch, ahead in layout:
            tokens.extend((slot, prefix, len(branches), len(branch), ahead))
            branches.extend(branch)
        extent = max(branches) + 1
        self._num_layers, self._kv_heads, num_blocks, _, self._head_dim = pages.keys.shape
        assert extent <= min(len(pages.rope), pages.tables.shape[1] * BLOCK)
        assert pages.rope.shape[1] <= self._head_dim
        self._kernels = kernels
        self.rows = len(layout)
        # `paging` points into these, and the KV cache may replace its own when it grows.
        self._keep_alive: Any = tokens, branches, pages.tables, pages.rope, pages.keys, pages.values
        # The fields of `Pass` in csrc/ops.h, from `layout` on.
        self.paging = (
            tokens.buffer_info()[0],
            branches.buffer_info()[0],
            pages.tables.ctypes.data,
            pages.rope.data_ptr(),
            pages.keys.data_ptr(),
            pages.values.data_ptr(),
            pages.tables.shape[1],
            num_blocks,
            extent,
            pages.rope.shape[1],
            DTYPE_CODES[pages.keys.dtype],
        )

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        rows = _TAPE_ROWS if self._kernels._recording else self.rows
        assert heads.layer < self._num_layers
        assert heads.kv == self._kv_heads and heads.dim == self._head_dim
        out = self._kernels._new(rows, heads.queries * heads.dim)
        op = _cpu.attention(
            _address(qkv, rows, (heads.queries + 2 * heads.kv) * heads.dim),
            _norm_address(heads.q_norm, heads.dim),
            _norm_address(heads.k_norm, heads.dim),
            _address(heads.sinks, heads.queries),
            out.data_ptr(),
            heads.layer,
            heads.queries,
            heads.kv,
            heads.dim,
            heads.window or 0,
            heads.chunked,
            heads.causal,
            heads.q_norm.eps if heads.q_norm else 0.0,
            heads.scale or heads.dim**-0.5,
            heads.cap or 0.0,
        )
        self._kernels._launch(op, rows, self.paging)
        return out


class _CpuRecur:
    """The convolutions and recurrences of one pass, in C."""

    def __init__(self, kernels: CpuKernels, state_pass: StatePass) -> None:
        self._kernels = kernels
        self._pass = state_pass  # `fields` points into it
        states, records = state_pass.states, state_pass.records
        arrays = (state_pass.earlier, state_pass.own_records, state_pass.steps, state_pass.walks)
        # Those of `StatePass` in csrc/ops.h.
        self.fields = (
            _address(states, *states.shape),
            _address(records, *records.shape),
            *(each.ctypes.data for each in arrays),
            states.shape[1],
            records.shape[1],
            state_pass.earlier.shape[1],
            len(state_pass.walks) - 1,
        )

    def conv(self, conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = self._rows
        assert conv.width - 1 <= self._pass.earlier.shape[1]
        assert conv.record_offset + conv.channels <= self._pass.records.shape[1]
        out = self._kernels._new(rows, conv.channels)
        op = _cpu.conv(
            _address_of_columns(x, rows, conv.channels),
            _address(weight, conv.width, conv.channels),
            _address(bias, conv.channels),
            out.data_ptr(),
            x.stride(0),
            *conv,
        )
        self._kernels._launch(op, rows, _NO_PAGING + self.fields)
        return out

    def scan(
        self, scan: Scan, qkv: Tensor, gates: Tensor, parameters: GateParameters | None
    ) -> Tensor:
        rows = self._rows
        value_width = scan.heads * scan.value_dim
        assert scan.heads % scan.key_heads == 0
        assert scan.state_offset + scan.key_dim * value_width <= self._pass.states.shape[1]
        assert scan.record_offset + scan.heads * scan.update_size <= self._pass.records.shape[1]
        a_log, dt_bias = parameters or (None, None)
        out = self._kernels._new(rows, value_width)
        op = _cpu.scan(
            _address(qkv, rows, sum(scan.qkv_widths)),
            _address_of_columns(gates, rows, 2 * scan.heads),
            _address(a_log, scan.heads),
            _address(dt_bias, scan.heads),
            out.data_ptr(),
            gates.stride(0),
            *scan,
        )
        self._kernels._launch(op, rows, _NO_PAGING + self.fields)
        return out

    @property
    def _rows(self) -> int:
        return _TAPE_ROWS if self._kernels._recording else len(self._pass.earlier)


def _address_of_columns(tensor: Tensor, rows: int, width: int) -> int:
    """The address of an fp32 matrix that may be some columns of a wider one."""
    assert tensor.shape == (rows, width), f"expected {(rows, width)}, got {tuple(tensor.shape)}"
    assert tensor.dtype is torch.float32 and tensor.is_cpu and tensor.stride(1) == 1
    return tensor.data_ptr()


def _norm_address(norm: Norm | None, width: int) -> int:
    return 0 if norm is None else _address(norm.weight, width)


def _address(tensor: Tensor | None, *shape: int) -> int:
    """The address of a contiguous fp32 tensor of this shape, or NULL for None."""
    if tensor is None:
        return 0
    assert tensor.shape == shape, f"expected shape {shape}, got {tuple(tensor.shape)}"
    assert tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()
