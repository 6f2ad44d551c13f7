"""The devices that a run is planned for: those that --plan-for names, or this machine's."""

import re
from dataclasses import dataclass, replace

import psutil
import torch

from foredraft.core.errors import ForedraftError
from foredraft.train.forecast import seconds_of

GPUS_PER_NODE = 8
_MAX_GPUS = 4096
# The shares of a data sheet's rates, or of a plain matmul's and a plain read's, that a run reaches.
ARITHMETIC_SHARE = 0.4
BANDWIDTH_SHARE = 0.6

# From NVIDIA's data sheets: GB, dense bf16 TFLOP/s with fp32 sums, and GB/s.
_GPUS = {
    "A10G": (24, 70, 600),
    "A100": (80, 312, 2039),
    "A100-40GB": (40, 312, 1555),
    "B200": (180, 2250, 7700),
    "H100": (80, 989, 3350),
    "H200": (141, 989, 4800),
    "L4": (24, 121, 300),
    "L40S": (48, 362, 864),
    "RTX4090": (24, 165, 1008),
    "RTX5090": (32, 209, 1792),
}
_NAME = re.compile(r"(?:(?P<count>\d{1,9})[X*])?(?P<gpu>.+)")
_TIMED_WIDTH = {"cpu": 1024, "cuda": 8192}  # of the square matrices
_TIMED_BYTES = 1 << 27  # more than a cache holds


@dataclass(frozen=True)
class Hardware:
    """Devices of one kind. The sizes and the peak rates are each one's."""

    name: str
    count: int
    is_gpu: bool
    memory: int  # bytes
    flops: float  # a second
    bandwidth: float  # bytes a second

    def seconds(self, flops: float = 0, num_bytes: float = 0) -> float:
        """For work on one device that is bound by its arithmetic or by what it reads."""
        arithmetic = flops / (ARITHMETIC_SHARE * self.flops)
        return max(arithmetic, num_bytes / (BANDWIDTH_SHARE * self.bandwidth))


def named_hardware(name: str) -> Hardware:
    """From a name such as 8xH100."""
    match = _NAME.fullmatch(name.upper().replace(" ", "").removesuffix("-80GB"))
    if match is None or match["gpu"] not in _GPUS:
        raise ForedraftError(
            f"--plan-for {name} is not known; write it as in 8xH100, with one of {', '.join(_GPUS)}"
        )
    count = int(match["count"] or 1)
    if not 1 <= count <= _MAX_GPUS or (count > GPUS_PER_NODE and count % GPUS_PER_NODE):
        raise ForedraftError(
            f"--plan-for cannot lay out {count} GPUs; give 1 to {GPUS_PER_NODE}, or a multiple of "
            f"{GPUS_PER_NODE} up to {_MAX_GPUS}"
        )
    gigabytes, teraflops, bandwidth = _GPUS[match["gpu"]]
    return Hardware(match["gpu"], count, True, gigabytes * 10**9, teraflops * 1e12, bandwidth * 1e9)


def local_hardware(device: torch.device, num_ranks: int) -> Hardware:
    """This device's rates, from a timed matmul and a timed read."""
    is_gpu = device.type != "cpu"
    width = _TIMED_WIDTH["cuda" if is_gpu else "cpu"]
    matrix = torch.ones(width, width, dtype=torch.bfloat16 if is_gpu else None, device=device)
    values = torch.ones(_TIMED_BYTES // 4, device=device)
    # Reading a result waits for the device.
    matmul = min(seconds_of(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(3))
    read = min(seconds_of(lambda: values.sum().item()) for _ in range(3))
    hardware = Hardware(
        name="this machine",
        count=num_ranks,
        is_gpu=is_gpu,
        memory=psutil.virtual_memory().total // num_ranks,
        flops=2 * width**3 / matmul,
        bandwidth=_TIMED_BYTES / read,
    )
    if device.type != "cuda":
        return hardware
    return replace(hardware, memory=torch.cuda.get_device_properties(device).total_memory)
