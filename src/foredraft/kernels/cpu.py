"""The ops in C, for CPUs: packed weights in their own precision, and fp32 activations.

C sees only addresses, so every shape and stride that it relies on is checked here.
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
from foredraft.kernels.packing import Packed, pack
from foredraft.kernels.torch_ops import Kernels, Stack

LEVELS = ("portable", "AVX2", "AVX-512", "AVX-512 with VNNI")
_TAPE_ROWS = 32  # above this, Python's share of a pass is too small to matter


class CpuKernels(Kernels):
    exact = True

    def __init__(self, level: int) -> None:
        name = f"native {LEVELS[level]}"
        if not _cpu.has_threads():
            name += " (one thread: built without OpenMP)"
        super().__init__(torch.device("cpu"), torch.float32, name)
        self._level = level
        self._arena = Arena()
        self._recording: list[_Tape] = []  # empty, or the one; shared with `in_8_bits`

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool) -> Packed:
        return pack(weight, bias, gated, self.int8, self._arena)

    def in_8_bits(self) -> Kernels:
        other = copy.copy(self)
        other.int8, other._arena = True, Arena()
        return other

    def linear(
        self, x: Tensor, matrix: Packed, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        rows = x.shape[0]
        out = self._new(rows, matrix.outputs)
        op = _cpu.linear(
            matrix.fields,
            _address(x, rows, matrix.inputs),
            _gain(norm, matrix.inputs),
            0 if matrix.bias is None else matrix.bias.data_ptr(),
            _address(residual, rows, matrix.outputs),
            out.data_ptr(),
            matrix.outputs,
            matrix.gated,
            norm.eps if norm else 0.0,
        )
        self._launch(op, rows)
        return out

    def gather(self, matrix: Packed, ids: Tensor) -> Tensor:
        listed = ids.tolist()
        if not 0 <= min(listed) <= max(listed) < matrix.outputs:
            raise IndexError(f"a token id is outside the {matrix.outputs} rows of the embedding")
        ids, out = (
            ids.long().contiguous(),
            torch.empty(len(listed), matrix.inputs, dtype=torch.float32),
        )
        self._run(_cpu.gather(matrix.fields, ids.data_ptr(), out.data_ptr()), len(listed))
        return out

    def norm(self, parts: Sequence[tuple[Tensor, Norm]]) -> Tensor:
        rows, total = parts[0][0].shape[0], sum(x.shape[1] for x, _ in parts)
        out, column, ops = self._new(rows, total), 0, b""
        for x, norm in parts:
            width = x.shape[1]
            assert (x.dtype, x.shape[0], x.stride(1)) == (torch.float32, rows, 1)
            weight, to = _address(norm.weight, width), out.data_ptr() + 4 * column
            ops += _cpu.norm(x.data_ptr(), weight, to, width, x.stride(0), total, norm.eps)
            column += width
        self._launch(ops, rows)
        return out

    def noise(self, first: int, second: int, ids: Tensor) -> Tensor:
        assert ids.dtype is torch.int32 and ids.is_cpu and ids.is_contiguous()
        out = torch.empty(ids.shape, dtype=torch.float32)
        self._run(_cpu.noise(ids.data_ptr(), out.data_ptr(), first, second), ids.numel())
        return out

    def argmax(self, logits: Tensor) -> list[int]:
        return self._top_k(logits, 1, None).tolist()

    def top_k(self, logits: Tensor, k: int) -> tuple[list[list[int]], list[list[float]]]:
        probs = array("f", bytes(4 * k * logits.shape[0]))
        indices = self._top_k(logits, k, probs)
        starts = range(0, len(probs), k)
        return (
            [indices[at : at + k].tolist() for at in starts],
            [probs[at : at + k].tolist() for at in starts],
        )

    def _top_k(self, logits: Tensor, k: int, probs: "array[float] | None") -> "array[int]":
        rows, width = logits.shape
        assert 0 < k <= width
        indices = array("q", bytes(8 * k * rows))
        outputs = probs.buffer_info()[0] if probs else 0, indices.buffer_info()[0]
        self._run(_cpu.top_k(_address(logits, rows, width), *outputs, width, k), rows)
        return indices

    def new_blocks(self, layers: int, heads: int, blocks: int, dim: int) -> tuple[Tensor, Tensor]:
        # Keys lie transposed and values padded, so that both are strips to the matmul loop.
        new = partial(untouched_zeros, layers, heads, blocks)
        return new(dim, BLOCK).transpose(3, 4), new(BLOCK, dim + -dim % BLOCK)[..., :dim]

    def attend(self, pages: Pages, layout: Layout) -> Attend:
        return _CpuAttend(self, pages, layout)

    def compile(self, stack: Stack) -> Stack:
        """Record the stack's ops once and replay them in C, as a CUDA graph does on a GPU.

        `stack` may call only `linear`, `norm` and its `attend`, and take views: while it is
        recorded no op runs, so any other use of a tensor would read garbage.
        """
        tape: _Tape | None = None

        def replay(attend: _CpuAttend, *inputs: Tensor) -> tuple[Tensor, ...]:
            nonlocal tape
            rows = attend.rows
            if rows > _TAPE_ROWS:
                return stack(attend, *inputs)
            if tape is None:
                tape = self._record(stack, attend, inputs)
            buffers, outputs = tape.views(rows)
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor)
            self._run(tape.ops, rows, attend.paging)
            return outputs

        return replay

    def _record(self, stack: Stack, attend: Attend, inputs: Sequence[Tensor]) -> "_Tape":
        self._recording.append(tape := _Tape())
        try:
            tape.inputs = [tape.new(tensor.shape[1]) for tensor in inputs]
            tape.outputs = stack(attend, *tape.inputs)
        finally:
            self._recording.clear()
        return tape

    def _new(self, rows: int, width: int) -> Tensor:
        if self._recording:
            return self._recording[0].new(width)
        return torch.empty(rows, width, dtype=torch.float32)

    def _launch(self, ops: bytes, rows: int, paging: tuple[int, ...] = ()) -> None:
        if self._recording:
            self._recording[0].ops += ops
        else:
            self._run(ops, rows, paging)

    def _run(self, ops: bytes, rows: int, paging: tuple[int, ...] = ()) -> None:
        _cpu.run(self._level, ops, rows, torch.get_num_threads(), *paging)


class _Tape:
    """Ops on fixed buffers of _TAPE_ROWS rows. A replay may use any number of the first rows."""

    def __init__(self) -> None:
        self.ops = b""
        self.inputs: Sequence[Tensor] = ()
        self.outputs: Sequence[Tensor] = ()
        self._free: dict[int, list[Tensor]] = defaultdict(list)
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
        if rows not in self._views:
            inputs = tuple(tensor[:rows] for tensor in self.inputs)
            self._views[rows] = inputs, tuple(tensor[:rows] for tensor in self.outputs)
        return self._views[rows]


class _CpuAttend:
    def __init__(self, kernels: CpuKernels, pages: Pages, layout: Layout) -> None:
        rows, branches = array("i"), array("i")
        for slot, prefix, branch, ahead in layout:
            rows.extend((slot, prefix, len(branches), len(branch), ahead))
            branches.extend(branch)
        extent = max(branches) + 1
        assert extent <= min(len(pages.rope), pages.tables.shape[1] * BLOCK)
        assert pages.rope.shape[1] <= pages.keys.shape[4]
        self.kernels, self.rows, self.shape = kernels, len(layout), pages.keys.shape
        self._keep: Any = rows, branches, pages.tables, pages.rope, pages.keys, pages.values
        self.paging = (
            rows.buffer_info()[0],
            branches.buffer_info()[0],
            pages.tables.ctypes.data,
            pages.rope.data_ptr(),
            pages.keys.data_ptr(),
            pages.values.data_ptr(),
            pages.tables.shape[1],
            self.shape[2],
            extent,
            pages.rope.shape[1],
        )

    def __call__(self, heads: Heads, qkv: Tensor) -> Tensor:
        rows = _TAPE_ROWS if self.kernels._recording else self.rows
        assert heads.layer < self.shape[0] and (heads.kv, heads.dim) == self.shape[1::3]
        out = self.kernels._new(rows, heads.queries * heads.dim)
        op = _cpu.attention(
            _address(qkv, rows, (heads.queries + 2 * heads.kv) * heads.dim),
            _gain(heads.q_norm, heads.dim),
            _gain(heads.k_norm, heads.dim),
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
        self.kernels._launch(op, rows, self.paging)
        return out


def _gain(norm: Norm | None, width: int) -> int:
    return 0 if norm is None else _address(norm.weight, width)


def _address(tensor: Tensor | None, *shape: int) -> int:
    if tensor is None:
        return 0
    assert tensor.shape == shape, f"expected shape {shape}, got {tuple(tensor.shape)}"
    assert tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()
