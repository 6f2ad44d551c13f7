"""The pool of threads that a build without OpenMP has, as on macOS."""

import ctypes
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src/foredraft/kernels/csrc/threads.c"
FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    library = tmp_path_factory.mktemp("pool") / "pool.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", SOURCE, "-o", library], check=True)
    return ctypes.CDLL(library)


def run(pool, threads):
    """The id of each thread, by its index. They must all be running at once to pass the barrier."""
    barrier = threading.Barrier(threads, timeout=60)
    ids = {}

    def work(_, index, count):
        barrier.wait()
        time.sleep(0.002 * index)  # so the caller is done first, and has to wait
        ids[index, count] = threading.get_native_id()

    pool.run_on_threads(FUNCTION(work), None, threads)
    assert sorted(ids) == [(index, threads) for index in range(threads)]
    return [ids[key] for key in sorted(ids)]


def test_threads_run_at_once_and_are_woken_again(pool):
    first = run(pool, 4)
    assert first[0] == threading.get_native_id()
    assert len(set(first)) == 4
    assert run(pool, 2) == first[:2]
    time.sleep(0.05)  # they fall asleep
    assert run(pool, 5)[:4] == first


def test_callers_on_several_threads_take_turns(pool):
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda threads: run(pool, threads), [3, 1, 2, 4, 2, 3]))
    assert [len(set(ids)) for ids in results] == [3, 1, 2, 4, 2, 3]
