"""The number of CPU threads. It is PyTorch's setting, which the native kernels follow too."""

import logging
import math
import os
from pathlib import Path

import torch

log = logging.getLogger(__name__)

# More than any processor has. OpenMP aborts the process when it cannot start a thread.
MAX_THREADS = 1024

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # torchrun sets the first
_CGROUP = Path("/sys/fs/cgroup")  # in a container, this is the container's own group


def set_threads(count: int | None) -> None:
    """Use this many threads from now on, in the whole process. None changes nothing."""
    if count is None or count == torch.get_num_threads():
        return
    available = available_cpus()
    if count > available:
        log.warning("%d threads will be slow: this process may use %d CPUs.", count, available)
    torch.set_num_threads(count)


def limit_default_threads() -> None:
    """Lower PyTorch's default to what the process may use, unless the environment has set it.

    That default is the machine's physical cores, or on Apple silicon its performance cores. It
    ignores a container's CPU quota, and in some builds the affinity mask.
    """
    if not any(os.environ.get(name) for name in _THREAD_VARIABLES):
        set_threads(min(torch.get_num_threads(), available_cpus()))


def available_cpus() -> int:
    """The logical CPUs that this process may keep busy."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    return min(count, _cpu_quota() or count)


def _cpu_quota() -> int | None:
    """The control group's limit in CPUs, rounded up. None if it has none."""
    version_2 = ["cpu.max"]
    version_1 = ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
    for names in (version_2, version_1):
        try:
            words = [word for name in names for word in (_CGROUP / name).read_text().split()]
            quota, period = map(int, words)
        except (OSError, ValueError):  # there is no such file, or its quota is "max"
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None
