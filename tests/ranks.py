"""Running a function of a test file on several gloo ranks, on loopback."""

import os
import runpy
import subprocess
import sys
from pathlib import Path


def launch(function, count, folder, *arguments):
    """Each rank calls `function(folder, *arguments)`, with all of them as strings."""
    names = function.__code__.co_filename, function.__name__
    command = [sys.executable, __file__, *names, str(count), *map(str, (folder, *arguments))]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    (Path(folder) / "rendezvous").unlink(missing_ok=True)
    ranks = [
        subprocess.Popen(command, env=environment | {"TEST_RANK": str(n), "OMP_NUM_THREADS": "1"})
        for n in range(count)
    ]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    import torch.distributed as dist

    file, name, count, folder, *rest = sys.argv[1:]
    place = {"rank": int(os.environ["TEST_RANK"]), "world_size": int(count)}
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", **place)
    runpy.run_path(file)[name](Path(folder), *rest)
    dist.barrier()
    os._exit(0)
