"""A stand-in for another library's weight, which sends its matmuls to the native kernels.

It poses as fp32, and is packed in its own precision when it is first multiplied. Any use that the
kernels lack widens it to a real fp32 tensor for good, so the result is right whatever the caller.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from foredraft.kernels.torch_ops import Kernels

_METADATA = {"dtype", "device", "shape", "ndim", "is_meta", "is_cuda", "is_cpu", "requires_grad"}
_METADATA |= {"size", "dim", "numel", "is_floating_point", "__len__", "__hash__"}


class _Matrix:
    """One copy of the values: as stored, packed, or widened."""

    def __init__(self, stored: Tensor, kernels: Kernels) -> None:
        self.kernels, self.shape = kernels, stored.shape
        self.stored: Tensor | None = stored
        self.packed: Any = None
        self.flipped = False  # whether the packed matrix is the transpose
        self.wide: Tensor | None = None
        self.siblings: list[_Matrix] = []  # a layer's experts are packed at once, at load

    def multiply(self, x: Tensor, flipped: bool) -> Tensor:
        """x @ self.T, or x @ self if `flipped`."""
        if self.stored is not None:
            for matrix in self.siblings or [self]:
                if matrix.stored is not None:
                    source = matrix.stored.T if flipped else matrix.stored
                    matrix.packed, matrix.flipped = self.kernels.pack(source, None, False), flipped
                matrix.stored, matrix.siblings = None, []
        if self.packed is None or self.flipped != flipped or x.dtype != torch.float32:
            return x @ (self.widen() if flipped else self.widen().T)
        outputs = self.shape[flipped]
        if not x.numel():
            return x.new_zeros(*x.shape[:-1], outputs)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self.kernels.linear(rows, self.packed, None, None).view(*x.shape[:-1], outputs)

    def rows(self, ids: Tensor) -> Tensor:
        if self.stored is not None:  # a table that is only looked up can stay on disk
            return F.embedding(ids, self.stored).float()
        if self.packed is None or self.flipped or not ids.numel():
            return F.embedding(ids, self.widen())
        return self.kernels.gather(self.packed, ids.flatten()).view(*ids.shape, -1)

    def widen(self) -> Tensor:
        if self.wide is None:
            with torch.inference_mode(False):  # it outlives the pass
                if self.stored is not None:
                    self.wide = self.stored.float()
                else:
                    rows = self.kernels.gather(self.packed, torch.arange(self.shape[self.flipped]))
                    self.wide = rows.T.contiguous() if self.flipped else rows
            self.stored = self.packed = None
        return self.wide


class LazyWeight(Tensor):
    """A matrix, its transpose, or a stack of experts' matrices."""

    _matrices: list[_Matrix]
    _transposed: bool

    @staticmethod
    def of(stored: Tensor, kernels: Kernels) -> "LazyWeight":
        matrices = [_Matrix(each, kernels) for each in (stored if stored.ndim == 3 else [stored])]
        for matrix in matrices if stored.ndim == 3 else ():
            matrix.siblings = matrices
        return _wrap(matrices, stored.shape)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (native := _native(func, args, kwargs)) is not None:
                return native
            if _name(func) in _METADATA:
                return func(*args, **kwargs)
            return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(LazyWeight, _widen, (args, kwargs or {}))
        return func(*args, **kwargs)


def _name(func: Any) -> str:
    """Of a function, or of the property that it reads."""
    name: str = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return name


def _wrap(matrices: list[_Matrix], shape: Any, transposed: bool = False) -> LazyWeight:
    cpu = torch.device("cpu")
    weight = Tensor._make_wrapper_subclass(LazyWeight, shape, dtype=torch.float32, device=cpu)
    weight._matrices, weight._transposed = matrices, transposed
    return weight


def _widen(weight: LazyWeight) -> Tensor:
    if weight.ndim == 2:
        wide = weight._matrices[0].widen()
        return wide.T if weight._transposed else wide
    if (stack := weight._matrices[0].widen()._base) is None or stack.shape != weight.shape:
        with torch.inference_mode(False):
            stack = torch.stack([matrix.widen() for matrix in weight._matrices])
            for matrix, wide in zip(weight._matrices, stack, strict=True):
                matrix.wide = wide
    return stack


def _native(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call that the kernels cover."""
    first, name = args[0] if args else None, _name(func)
    if isinstance(first, LazyWeight):
        if first.ndim == 2 and name in ("t", "T"):
            return _wrap(first._matrices, first.shape[::-1], not first._transposed)
        index = args[1] if name == "__getitem__" and first.ndim == 3 else None
        if isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0):
            return _wrap([first._matrices[index]], first.shape[1:])
        return None

    bias = None
    if func is torch.addmm and not kwargs:
        bias, *args = args
    weight = args[1] if len(args) > 1 else None
    if not isinstance(weight, LazyWeight) or weight.ndim != 2:
        return None
    matrix, flipped = weight._matrices[0], weight._transposed
    if func is F.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
    elif bias is not None or name in ("matmul", "__matmul__"):
        flipped = not flipped
    elif func is F.embedding and not flipped and kwargs.get("max_norm") is None:
        return matrix.rows(args[0])
    else:
        return None
    out = matrix.multiply(args[0], flipped)
    return out if bias is None else out.add_(bias)
