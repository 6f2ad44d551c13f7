"""Converting between whole tensors and FSDP2's shards. Ordinary tensors pass through."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """The whole of `tensor`. If it is sharded this is a collective, so every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(reference: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, which every rank has whole, on `reference`'s device and sharded as that is."""
    if not isinstance(reference, DTensor):
        return tensor.to(reference.device)
    return distribute_tensor(
        tensor.contiguous(), reference.device_mesh, reference.placements, src_data_rank=None
    )
