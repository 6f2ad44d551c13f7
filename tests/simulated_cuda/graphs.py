"""CUDA graphs: kernels that are recorded once, and run again on the same memory.

Every tensor here is the backing of one on the device.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulated_cuda.arguments import map_tensors, tensors_in


class _Launch(NamedTuple):
    kernel: Callable
    args: tuple
    kwargs: dict
    outputs: list[Tensor]


class _Capture:
    """A capture in progress.

    CUDA runs nothing while it captures. Here each kernel must run, to give its outputs' shapes,
    so what the kernels overwrite is kept and put back.
    """

    def __init__(self) -> None:
        self.launches: list[_Launch] = []
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}  # by address: memory, and its copy

    def keep_original(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._originals:
            memory = torch.empty(0, dtype=torch.uint8).set_(storage)
            self._originals[storage.data_ptr()] = (memory, memory.clone())

    @torch.inference_mode()
    def undo_writes(self) -> None:
        for memory, original in self._originals.values():
            memory.copy_(original)


class _ThreadState(threading.local):
    capture: _Capture | None = None


_thread = _ThreadState()


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.launches: list[_Launch] | None = None

    @torch.inference_mode()  # a kernel may write to any memory
    def replay(self) -> None:
        if self.launches is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        for kernel, args, kwargs, outputs in self.launches:
            results = tensors_in(kernel(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


@contextlib.contextmanager
def capture(
    graph: Graph, pool: Any = None, stream: Any = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`. It captures the calling thread alone."""
    _thread.capture = _Capture()
    try:
        yield
        graph.launches = _thread.capture.launches
    finally:
        _thread.capture.undo_writes()
        _thread.capture = None


def is_capturing() -> bool:
    return _thread.capture is not None


def record(kernel: Callable, args: tuple, kwargs: dict, written: list[Tensor]) -> Any:
    """Runs a kernel that may change `written`, and adds it to the graph that is being captured."""
    for tensor in written:
        _thread.capture.keep_original(tensor)
    result = kernel(*args, **kwargs)
    # Aliases keep the present shapes, even if the tensors are later reshaped in place.
    aliases = map_tensors(Tensor.detach, (args, kwargs, tensors_in(result)))
    _thread.capture.launches.append(_Launch(kernel, *aliases))
    return result
