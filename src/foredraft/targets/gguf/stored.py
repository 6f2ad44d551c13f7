"""A model's tensor that lies in a GGUF file."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from foredraft.kernels.quantized import Blocks, Stacked, Weight, stack, widen
from foredraft.nn.weights import Stored
from foredraft.targets.gguf.file import FLOAT_TYPES
from foredraft.targets.gguf.header import TensorEntry
from foredraft.targets.gguf.tensors import first, matrices_of, read_rows


@dataclass(frozen=True, kw_only=True)
class GgufStored(Stored):
    """A tensor under transformers' name and shape. `read` gives its values, widened.

    A matrix is described by where its rows and columns lie, so that it can stay quantised. Any
    other change to a tensor is left to `make`.
    """

    # One, unless the model fuses what the file keeps apart, as it does experts' gate and up.
    entries: tuple[TensorEntry, ...]
    rows: Tensor | None = field(default=None, compare=False)  # the file's row for each of ours
    columns: Tensor | None = field(default=None, compare=False)  # ours for each of the file's
    transposed: bool = False  # after `rows` and `columns`
    cast: torch.dtype | None = None  # what --dtype asks for. Otherwise nothing is rounded again

    @property
    def keeps_blocks(self) -> bool:
        """Whether the kernels can be given `read_matrices`, and some of those are quantised."""
        is_quantised = any(entry.ggml_type not in FLOAT_TYPES for entry in self.entries)
        is_matrices = len(self.shape) == len(self.entries[0].shape) > 1
        return is_quantised and is_matrices and not self.make and not self.cast

    def read_matrices(self) -> Iterator[Weight]:
        """The matrix, or each of a stack, with `rows` applied and nothing else."""
        if len(self.entries[0].shape) == 3:
            groups = list(zip(*map(matrices_of, self.entries), strict=True))
        else:
            groups = [self.entries]
        for group in groups:
            matrix = stack([read_rows(entry) for entry in group])
            if self.rows is None:
                yield matrix
            elif isinstance(matrix, Stacked):  # rows of two types cannot be interleaved
                yield widen(matrix)[self.rows]
            else:
                yield matrix[self.rows]

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.make:
            return super().read(rows)
        _, stop, _ = rows.indices(self.shape[0])
        part = self._first(stop)
        matrices = [widen(matrix) for matrix in part.read_matrices()]
        values = matrices[0] if len(matrices) == 1 else torch.stack(matrices)
        if self.columns is not None:
            values = values[..., self.columns.argsort()]
        if self.transposed:
            values = values.mT
        return values.reshape(part.shape)[rows]

    def _first(self, count: int) -> "GgufStored":
        """Its first `count` rows or matrices, if those can be read alone. Otherwise all of it."""
        ndim = len(self.entries[0].shape)
        is_plain_matrix = ndim == 2 and self.rows is None and not self.transposed
        if len(self.shape) != ndim or not (ndim == 3 or is_plain_matrix):
            return self
        entries = tuple(first(entry, count) for entry in self.entries)
        return replace(self, entries=entries, shape=(count, *self.shape[1:]))

    def read_first_columns(self, count: int) -> Tensor:
        """Of a plain matrix. Only the blocks that hold them are widened."""
        (matrix,) = self.read_matrices()
        if isinstance(matrix, Blocks):
            block_size, block_bytes = GGML_QUANT_SIZES[self.entries[0].ggml_type]
            num_blocks = math.ceil(count / block_size)
            data = matrix.data[:, : num_blocks * block_bytes]
            matrix = Blocks(matrix.type_name, data, num_blocks * block_size)
        return widen(matrix)[:, :count].contiguous()

    def read_weight(self, dtype: torch.dtype | None) -> Tensor | Blocks:
        """`dtype` is not used: it only stands for the file's mix of types."""
        if self.keeps_blocks and self.columns is None and not self.transposed:
            (matrix,) = self.read_matrices()
            assert isinstance(matrix, Blocks)
            return matrix
        return super().read_weight(self.cast)

    def derived(self, change: Callable[[Tensor], Tensor]) -> Stored:  # type: ignore[override]
        """A change needs the values, so the result is an ordinary tensor."""
        return Stored(self.file, self.name, self.shape, self.dtype, self.read).derived(change)
