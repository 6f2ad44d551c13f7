"""Stand-ins for the functions of `torch.cuda` that would call the driver."""

import contextlib
from types import SimpleNamespace

import torch

# At import it would set up its CUDA back ends, if there seemed to be a device.
import torch._dynamo

from simulated_cuda import graphs, syncs

MEMORY_BYTES = 4 * 2**30  # transformers cannot load onto a device with less than 1.2 GiB free
# An H100's, apart from the memory. transformers chooses how to run a mixture of experts by the
# memory's clock rate, in kHz, and its bus width, in bits.
PROPERTIES = SimpleNamespace(
    name="Simulated CUDA device",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=MEMORY_BYTES,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    is_integrated=False,
)


class Stream:
    """Ops run as they are called, so no stream is ever ahead of another."""

    def wait_stream(self, other: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        synchronize()


def synchronize(device: object = None) -> None:
    syncs.report(syncs.WAIT, "synchronize")


def replace_cuda_runtime() -> None:
    constants = {
        "_lazy_init": None,
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": PROPERTIES,
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "current_stream": Stream(),
        "graph_pool_handle": (0, 1),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, _returning(value))
    torch.cuda.Stream = Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = synchronize
    torch.accelerator.synchronize = synchronize
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda.CUDAGraph = graphs.Graph
    torch.cuda.graph = graphs.capture
    torch.cuda.is_current_stream_capturing = graphs.is_capturing

    # `Module.to` would assign to each parameter's `data`, which cannot change its class.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # The device's own thread would not see a capture, and would outlive Python at exit.
    torch.autograd.set_multithreading_enabled(False)


def _returning(value):
    return lambda *args, **kwargs: value
