"""Which kernels run on which device."""

import importlib.util
import logging

import torch

from foredraft.core.errors import ForedraftError, first_line
from foredraft.kernels.torch_ops import Kernels

log = logging.getLogger(__name__)

_FORCED_LEVELS = {"portable": "portable", "avx2": "AVX2"}  # their names in `cpu.LEVELS`


def choose_devices(names: str) -> list[torch.device]:
    """The devices that `--device` names: one of any type, or the GPUs to spread a model over."""
    if names == "auto":
        names = "cuda" if torch.cuda.is_available() else "cpu"
    elif names == "all":
        names = ",".join(f"cuda:{index}" for index in range(torch.cuda.device_count())) or "cuda"
    devices = list(dict.fromkeys(_checked_device(name.strip()) for name in names.split(",")))
    if len(devices) > 1 and any(device.type != "cuda" for device in devices):
        raise ForedraftError(f"--device {names} mixes devices; list only GPUs, as in cuda:0,cuda:1")
    return devices


def _checked_device(name: str) -> torch.device:
    """The device with its index filled in, once an op and a transfer have worked on it."""
    try:
        return torch.ones(1, device=name).add(1).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ForedraftError(
            f"cannot use device {name!r} ({first_line(error):.100}); try --device cpu"
        ) from None


def native_kernels_built() -> bool:
    return importlib.util.find_spec("foredraft.kernels._cpu") is not None


def choose_kernels(device: torch.device, dtype: torch.dtype, wanted: str = "auto") -> Kernels:
    """The fastest ops for weights of `dtype`, unless `wanted` is "avx2", "portable" or "torch"."""
    built = native_kernels_built()
    if wanted in _FORCED_LEVELS and not (built and device.type == "cpu"):
        raise ForedraftError(
            f"--kernels {wanted} needs --device cpu and an install made with a C compiler"
        )
    if device.type == "cuda" and wanted == "auto":
        return _gpu_kernels(device, dtype)
    if device.type != "cpu":
        return Kernels(device, dtype)
    if wanted == "torch" or not built:
        if wanted == "auto":
            log.warning(
                "The native CPU kernels were not built, so decoding is slow and drafting gains "
                "little. Install GCC or Clang and reinstall foredraft."
            )
        # PyTorch's 16-bit matmul is hundreds of times slower than fp32 on most processors.
        return Kernels(device, torch.float32, "PyTorch (weights widened to fp32)")

    # torch is loaded by now, so the extension binds to its OpenMP runtime and shares its threads.
    from foredraft.kernels import cpu

    level = _FORCED_LEVELS.get(wanted, cpu.LEVELS[-1])
    if level not in cpu.LEVELS:
        raise ForedraftError(f"this processor has no {level}; drop --kernels")
    return cpu.CpuKernels(cpu.LEVELS.index(level))


def _gpu_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    try:
        from foredraft.kernels.gpu.ops import GpuKernels
    except ImportError as error:
        log.warning(
            "Triton cannot be imported (%.100s), so decoding uses PyTorch's ops, which are slower. "
            "Install the triton package that belongs to this torch.",
            first_line(error),
        )
        return Kernels(device, dtype)
    return GpuKernels(device, dtype)
