"""The group of all ranks: the caller's own default process group, or else torchrun's ranks."""

import atexit
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from foredraft.core.errors import ForedraftError, first_line
from foredraft.distributed.group import SINGLE_RANK, Group

# One rank may go on generating answers for hours after another has begun to wait for it.
COLLECTIVE_TIMEOUT = timedelta(hours=12)
# What gloo and NCCL say when the process at the other end has gone.
_LOST_PEER = "Connection (closed|reset)|Broken pipe|NCCL.*remote"


def launched_by_torchrun() -> bool:
    """Whether this is one of several ranks. A stray RANK variable alone does not count."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and "MASTER_ADDR" in os.environ


def init_world(device: str) -> Group:
    """The group of all ranks. If this call initialises it, it lasts until the process exits."""
    if launched_by_torchrun() and not dist.is_initialized():
        _init_process_group(device)
        atexit.register(dist.destroy_process_group)
    return _world_group()


@contextmanager
def distributed_world(device: str) -> Iterator[Group]:
    """The group of all ranks. If this call initialises it, it is destroyed when the block ends.

    Within the block, the loss of another rank is raised as a `ForedraftError`.
    """
    owns_group = launched_by_torchrun() and not dist.is_initialized()
    try:
        if owns_group:
            _init_process_group(device)
        yield _world_group()
    except RuntimeError as error:
        if not re.search(_LOST_PEER, str(error)):
            raise
        raise ForedraftError("another rank has stopped; see its message, then run again") from None
    finally:
        if owns_group and dist.is_initialized():
            dist.destroy_process_group()


def _world_group() -> Group:
    if not dist.is_available() or not dist.is_initialized():
        return SINGLE_RANK
    return Group(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)


def _init_process_group(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise ForedraftError(f"under torchrun each rank takes one GPU; drop --device {device}")
    try:
        backend = "gloo"
        if device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            # With gloo beside NCCL, pickled objects stay on the CPU.
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise ForedraftError(
            f"cannot join the other ranks ({first_line(error):.120}); check torchrun's options"
        ) from None
