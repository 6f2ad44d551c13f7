"""A tensor subclass that sends the matmuls of an HF model's weight to the C kernels.

It poses as fp32, and is packed in its own precision when it is first multiplied. A GGUF file's
quantised blocks are packed at once. Any use that the kernels lack widens it to a real fp32 tensor
for good, so the result is right whatever the caller.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from foredraft.kernels.quantized import Weight
from foredraft.kernels.torch_ops import Kernels

# Properties and methods that read no values, and so need no widening.
_METADATA = {
    "__hash__",
    "__len__",
    "device",
    "dim",
    "dtype",
    "is_cpu",
    "is_cuda",
    "is_floating_point",
    "is_meta",
    "ndim",
    "numel",
    "requires_grad",
    "shape",
    "size",
}


class _Matrix:
    """A matrix's values, held in exactly one form: `stored`, then `packed`, or finally `wide`."""

    def __init__(self, weight: Weight, kernels: Kernels, columns: Tensor | None = None) -> None:
        """`columns` is for quantised blocks whose columns are out of order: which one each is."""
        self.kernels = kernels
        self.columns = columns
        self.shape = weight.shape
        self.stored: Tensor | None = None  # as the checkpoint has it
        self.packed: Any = None
        if isinstance(weight, Tensor):
            self.stored = weight
        else:  # quantised blocks run along rows, so there is only one way to pack them
            self.packed = kernels.pack(weight, None, False)
        self.packed_transposed = False
        self.wide: Tensor | None = None  # in fp32
        # All of a layer's experts, this one included. They are packed together, at load.
        self.siblings: list[_Matrix] = []

    def linear(self, x: Tensor, transposed: bool) -> Tensor:
        """`F.linear` with this matrix as the weight, or with its transpose."""
        if self.stored is not None:
            for matrix in self.siblings or [self]:
                matrix.pack(transposed)
        if self.packed is None or self.packed_transposed != transposed or x.dtype != torch.float32:
            return x @ (self.widen() if transposed else self.widen().T)
        outputs = self.shape[1] if transposed else self.shape[0]
        if not x.numel():
            return x.new_zeros(*x.shape[:-1], outputs)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if self.columns is not None:
            rows = rows.index_select(1, self.columns)
        return self.kernels.linear(rows, self.packed, None, None).view(*x.shape[:-1], outputs)

    def embedding(self, ids: Tensor) -> Tensor:
        if self.stored is not None:  # a table that is only looked up can stay on disk
            return F.embedding(ids, self.stored).float()
        if self.packed is None or self.packed_transposed or not ids.numel():
            return F.embedding(ids, self.widen())
        return self.kernels.gather(self.packed, ids.flatten()).view(*ids.shape, -1)

    def pack(self, transposed: bool) -> None:
        if self.stored is not None:
            weight = self.stored.T if transposed else self.stored
            self.packed = self.kernels.pack(weight, None, False)
            self.packed_transposed = transposed
        self.stored = None
        self.siblings = []

    def widen(self) -> Tensor:
        if self.wide is None:
            with torch.inference_mode(False):  # it outlives the pass
                self.wide = self._unpack() if self.stored is None else self.stored.float()
            self.stored = None
            self.packed = None
        return self.wide

    def _unpack(self) -> Tensor:
        if self.packed_transposed:
            return self.kernels.gather(self.packed, torch.arange(self.shape[1])).T.contiguous()
        values = self.kernels.gather(self.packed, torch.arange(self.shape[0]))
        return values if self.columns is None else values[:, self.columns.argsort()]


class LazyWeight(Tensor):
    """Stands in for a matrix, its transpose, or a stack of experts' matrices."""

    _matrices: list[_Matrix]
    _transposed: bool

    @staticmethod
    def of(stored: Tensor, kernels: Kernels) -> "LazyWeight":
        if stored.ndim != 3:
            return _wrap([_Matrix(stored, kernels)], stored.shape)
        experts = [_Matrix(expert, kernels) for expert in stored]
        for expert in experts:
            expert.siblings = experts
        return _wrap(experts, stored.shape)

    @staticmethod
    def packed(
        matrices: Iterable[Weight],
        shape: tuple[int, ...],
        kernels: Kernels,
        transposed: bool = False,
        columns: Tensor | None = None,
    ) -> "LazyWeight":
        """A quantised matrix or its transpose, or a stack of them, packed one at a time."""
        return _wrap([_Matrix(matrix, kernels, columns) for matrix in matrices], shape, transposed)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(args[0], LazyWeight):
                result = _try_view(func, args)
            else:
                result = _try_kernels(func, args, kwargs)
            if result is not None:
                return result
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
    """The name of a function, or of the property that it reads."""
    name: str = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return name


def _wrap(matrices: list[_Matrix], shape: Any, transposed: bool = False) -> LazyWeight:
    cpu = torch.device("cpu")
    weight = Tensor._make_wrapper_subclass(LazyWeight, shape, dtype=torch.float32, device=cpu)
    weight._matrices = matrices
    weight._transposed = transposed
    return weight


def _widen(weight: LazyWeight) -> Tensor:
    """The real fp32 tensor. Every call gives the same storage, so that in-place ops last."""
    first = weight._matrices[0].widen()
    if weight.ndim == 2:
        return first.T if weight._transposed else first
    stack = first._base
    if stack is None or stack.shape != (len(weight), *first.shape):  # not yet views of one stack
        with torch.inference_mode(False):
            stack = torch.stack([matrix.widen() for matrix in weight._matrices])
            for matrix, wide in zip(weight._matrices, stack, strict=True):
                matrix.wide = wide
    return stack.mT if weight._transposed else stack


def _try_view(func: Callable[..., Any], args: Any) -> Tensor | None:
    """The result if the call transposes the weight `args[0]`, or picks one of its experts."""
    weight = args[0]
    name = _name(func)
    if weight.ndim == 2 and name in ("t", "T"):
        return _wrap(weight._matrices, weight.shape[::-1], not weight._transposed)
    if weight.ndim == 3 and name == "__getitem__":
        index = args[1]
        if isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0):
            return _wrap([weight._matrices[index]], weight.shape[1:], weight._transposed)
    return None


def _try_kernels(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result if the call is a matmul or an embedding lookup that the kernels cover."""
    bias = None
    is_addmm = func is torch.addmm and not kwargs
    if is_addmm:
        bias, *args = args
    if len(args) < 2 or not isinstance(args[1], LazyWeight) or args[1].ndim != 2:
        return None
    x, weight = args[:2]
    matrix = weight._matrices[0]
    if func is F.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        out = matrix.linear(x, weight._transposed)
    elif is_addmm or _name(func) in ("matmul", "__matmul__"):
        out = matrix.linear(x, not weight._transposed)  # x @ w is F.linear(x, w.T)
    elif func is F.embedding and not weight._transposed and kwargs.get("max_norm") is None:
        return matrix.embedding(x)
    else:
        return None
    return out if bias is None else out.add_(bias)
