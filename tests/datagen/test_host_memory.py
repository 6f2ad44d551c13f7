"""The free memory, under made-up cgroups."""

from types import SimpleNamespace

import psutil
import pytest

from foredraft.datagen import host_memory
from foredraft.distributed.group import SINGLE_RANK


def version_2(limit, high="max"):
    stat = "anon 250\nactive_file 20\ninactive_file 30\n"
    return {"memory.max": limit, "memory.high": high, "memory.current": 300, "memory.stat": stat}


VERSION_1 = {
    "memory.limit_in_bytes": 900,
    "memory.usage_in_bytes": 300,
    "memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
}
CASES = {
    "no cgroups": (None, {}, (5000, 7000)),
    "no limit": ("0::/a", {"a": version_2("max")}, (5000, 7000)),
    "its own": ("0::/a/b", {"a/b": version_2(1000)}, (750, 750)),
    "a parent's": ("0::/a/b", {"a/b": version_2(1000), "a": version_2("max", 600)}, (350, 350)),
    "a container's": ("0::/not/mounted", {"": version_2(6250)}, (5000, 6000)),
    "version 1": ("5:cpu:/b\n4:memory:/a\n0::/", {"memory/a": VERSION_1}, (700, 700)),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    memory = SimpleNamespace(available=5000, total=16000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=2000))
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "sys", SimpleNamespace(platform="linux"))
    return tmp_path


@pytest.mark.parametrize(("own", "cgroups", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(own, cgroups, expected, machine):
    if own:
        (machine / "own").write_text(own + "\n")
    for name, files in cgroups.items():
        (machine / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (machine / name / file).write_text(f"{content}\n".replace("\n\n", "\n"))
    assert host_memory.host_memory(SINGLE_RANK) == expected


def test_macos_makes_room_by_itself(machine, monkeypatch):
    host_memory.sys.platform = "darwin"
    monkeypatch.setattr(host_memory, "resident_bytes", lambda: 1000)
    assert host_memory.host_memory(SINGLE_RANK) == (5000, 15000)


def test_the_ranks_of_one_machine_share_it(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert host_memory.host_memory(SINGLE_RANK) == (2500, 3500)
