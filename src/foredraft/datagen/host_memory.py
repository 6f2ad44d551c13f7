"""The memory that this process may still take, under the machine's and its cgroups' limits."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
from rich import filesize

from foredraft.core.errors import ForedraftError
from foredraft.distributed.group import Group

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps its memory figures."""

    mount: str  # under `_CGROUP_ROOT`
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # keys of memory.stat. The usage counts it, but it gives way


_CGROUP_V1 = _CgroupFiles(
    mount="memory",
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    page_cache=("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupFiles(
    mount="",
    limits=("memory.max", "memory.high"),
    usage="memory.current",
    page_cache=("active_file", "inactive_file"),
)


class HostMemory(NamedTuple):
    """The bytes that one rank may add to what it has."""

    free: int  # with no program swapped out. Work is sized by this
    most: int  # if other programs are swapped out. Work that needs more is refused

    def require(self, needed: int, work: str, fix: str) -> None:
        """Refuse `work` if the `needed` bytes cannot be had."""
        if needed > self.most:
            raise ForedraftError(
                f"{work} needs about {filesize.decimal(needed)} more memory, and "
                f"{filesize.decimal(self.most)} is available; close other programs, {fix}"
            )


def host_memory(world: Group) -> HostMemory:
    """The least that any rank has, so that all decide alike. Every rank must call it."""
    own = _process_memory()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))  # torchrun sets it
    each_rank = world.all_gather_object(own)
    return HostMemory(
        free=min(memory.free for memory in each_rank) // ranks_here,
        most=min(memory.most for memory in each_rank) // ranks_here,
    )


def resident_bytes() -> int:
    """What this process has in memory now."""
    return psutil.Process().memory_info().rss


def _process_memory() -> HostMemory:
    machine = psutil.virtual_memory()
    if sys.platform == "darwin":  # it compresses other programs, and adds swap as it needs it
        most = max(machine.available, machine.total - resident_bytes())
    else:
        most = machine.available + psutil.swap_memory().free
    room = min(map(_cgroup_room, _own_cgroups()), default=math.inf)
    return HostMemory(free=int(min(machine.available, room)), most=int(min(most, room)))


def _own_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """The folders of this process's cgroup and of those above it, whose limits hold too.

    In a container only the topmost may exist, and is then the container's own.
    """
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        own = PurePosixPath(name.lstrip("/"))
        for cgroup in (own, *own.parents):
            yield _CGROUP_ROOT / files.mount / cgroup, files


def _cgroup_room(cgroup: tuple[Path, _CgroupFiles]) -> float:
    """The bytes left under one cgroup's limit. Infinite if it has none, or cannot be read."""
    folder, files = cgroup
    try:
        limits = [(folder / name).read_text().strip() for name in files.limits]
        limit = min((int(text) for text in limits if text != "max"), default=math.inf)
        usage = int((folder / files.usage).read_text())
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        page_cache = sum(int(stats.get(key, 0)) for key in files.page_cache)
    except (OSError, ValueError):
        return math.inf
    return max(0, limit - usage + page_cache)
