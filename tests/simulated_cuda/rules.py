"""What CUDA does with a call besides computing it: refuse it, or make the host wait."""

import functools

import torch
from torch import Tensor
from torch._ops import OpOverload

from simulated_cuda import syncs
from simulated_cuda.arguments import tensors_in, written_by

aten = torch.ops.aten

_INDEXED_WRITES = {aten.index_put, aten.index_put_, aten._index_put_impl_}


def apply_rules(op: OpOverload, args: tuple, kwargs: dict) -> None:
    """Raises if CUDA would, and reports each sync. The call involves the device in some way."""
    name = op.overloadpacket
    if name is aten._to_copy:
        _copy(op, args[0].device, kwargs.get("device") or args[0].device)
    elif name is aten.copy_:
        _copy(op, args[1].device, args[0].device)
    elif name is aten.index:
        _index(op, *args)
    elif name in _INDEXED_WRITES:
        _indexed_write(op, *args[:4])
    else:
        _compute(op, args, kwargs)


def refuse_host_tensors(caller: object, tensors: list[Tensor]) -> None:
    if any(tensor.is_cpu for tensor in tensors):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({caller})"
        )


def _copy(op: OpOverload, source: torch.device, destination: torch.device) -> None:
    if source.type == "cpu":
        syncs.report(syncs.TO_DEVICE, op)
    elif destination.type == "cpu":
        syncs.report(syncs.TO_HOST, op)


def _index(op: OpOverload, indexed: Tensor, indices: list[Tensor | None]) -> None:
    refuse_host_tensors(op, [indexed])
    for index in tensors_in(indices):
        if index.is_cpu:
            syncs.report(syncs.TO_DEVICE, op)
        elif index.dtype == torch.bool:  # the mask is turned into indices, whose number is read
            syncs.report(syncs.TO_HOST, op)


def _indexed_write(
    op: OpOverload,
    indexed: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> None:
    is_host_scalar = values.is_cpu and values.ndim == 0
    kinds = [(index.device, index.dtype) for index in tensors_in(indices)]
    if is_host_scalar and kinds == [(indexed.device, torch.bool)] and not accumulate:
        return  # torch makes a `masked_fill_` of it
    _index(op, indexed, indices)
    if is_host_scalar:
        syncs.report(syncs.TO_DEVICE, op)
    else:
        refuse_host_tensors(op, [values])


def _compute(op: OpOverload, args: tuple, kwargs: dict) -> None:
    # A scalar on the host may be read, since it is passed to the kernel by value.
    arrays = [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim > 0]
    refuse_host_tensors(op, arrays + written_by(op, args, kwargs))
    if kwargs.get("generator") is not None:  # the simulated device has none of its own
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({op})")
    if _reads_a_value(op) and kwargs.get("output_size") is None:
        syncs.report(syncs.TO_HOST, op)


@functools.cache
def _reads_a_value(op: OpOverload) -> bool:
    """Whether the host needs one, either as the result or to allocate the result."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
