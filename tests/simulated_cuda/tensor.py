"""Tensors on the simulated device, and how an op runs on them."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from simulated_cuda import graphs
from simulated_cuda.arguments import map_tensors, written_by
from simulated_cuda.rules import apply_rules

DEVICE = torch.device("cuda", 0)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The ops that make a tensor on the device without being given one. torch builds others on `empty`.
_FACTORIES = ["_to_copy", "empty", "empty_strided", "arange", "eye", "full", "ones", "zeros"]
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


class DeviceTensor(Tensor):
    """A tensor whose device is cuda:0. `backing` is a CPU tensor of its shape, with its values."""

    backing: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, backing: Tensor) -> "DeviceTensor":
        # A view is an inference tensor if its base is one, whatever the current mode.
        with torch._C._InferenceMode(backing.is_inference()):
            tensor = Tensor._make_wrapper_subclass(
                cls, *_geometry(backing), dtype=backing.dtype, device=DEVICE
            )
        tensor.backing = backing
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run_op(op, *args, **kwargs or {})

    # The members below do not go through torch's dispatcher.

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other: "DeviceTensor") -> None:
        Tensor.data.__set__(self, other)
        self.backing = other.backing

    def data_ptr(self) -> int:
        return self.backing.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.backing.untyped_storage()

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def __format__(self, specification: str) -> str:
        return format(self.detach().cpu(), specification)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.backing})"

    def __deepcopy__(self, memo: dict) -> "DeviceTensor":
        duplicate = DeviceTensor(self.backing).requires_grad_(self.requires_grad)
        duplicate.__dict__ = copy.deepcopy(self.__dict__, memo)  # with the mark of a parameter
        return duplicate


def backing_of(tensor: Tensor) -> Tensor:
    return tensor.backing if isinstance(tensor, DeviceTensor) else tensor


def register_factories() -> None:
    """Makes `device="cuda"` give a `DeviceTensor`. Ops on the CPU are left at their full speed."""
    for name in _FACTORIES:
        overloads = getattr(torch.ops.aten, name)
        for overload in overloads.overloads():
            op = getattr(overloads, overload)
            if any(parameter.name == "device" for parameter in op._schema.arguments):
                _library.impl(op, functools.partial(_run_op, op), "CUDA")


def _run_op(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    # Inference mode passes these on whole. Their parts show what they copy and read.
    if _is_composite(op):
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    apply_rules(op, args, kwargs)

    if op is torch.ops.aten.histc.default and not args[0].is_floating_point():
        return op(args[0].double(), *args[1:]).to(args[0].dtype)  # only CUDA takes integers

    written = written_by(op, args, kwargs)
    result = _run_on_backings(op, args, kwargs, written)
    if written:
        return _as_written(result, written)
    result_device = kwargs.get("device") or DEVICE
    return map_tensors(DeviceTensor, result) if result_device.type == "cuda" else result


def _run_on_backings(op: OpOverload, args: tuple, kwargs: dict, written: list[Tensor]) -> Any:
    if kwargs.get("device") and kwargs["device"].type == "cuda":
        kwargs = kwargs | {"device": torch.device("cpu")}
    if graphs.is_capturing() and not _changes_only_geometry(op):
        args, kwargs = map_tensors(_as_captured, (args, kwargs))
        return graphs.record(op, args, kwargs, map_tensors(backing_of, written))
    args, kwargs = map_tensors(backing_of, (args, kwargs))
    return op(*args, **kwargs)


def _as_captured(tensor: Tensor) -> Tensor:
    """A graph holds the address of a tensor on the device, but the value of a host's scalar."""
    return tensor.backing if isinstance(tensor, DeviceTensor) else tensor.clone()


def _as_written(result: Any, written: list[Tensor]) -> Any:
    """An in-place op's result, with the caller's own tensors in place of their backings."""
    for tensor in written:
        if _geometry(tensor) != _geometry(backing_of(tensor)):  # as after `squeeze_` or `out=`
            tensor.data = DeviceTensor(tensor.backing)
    owners = {id(backing_of(tensor)): tensor for tensor in written}

    def owner_of(backing: Tensor) -> Tensor:
        return owners[id(backing)] if id(backing) in owners else DeviceTensor(backing)

    return map_tensors(owner_of, result)


def _geometry(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _changes_only_geometry(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
