"""Running tests on several CPU ranks, with every socket on loopback.

`launch` runs a test file's function within a process group that this file has made, as a caller's
own would be. `torchrun` leaves the start-up to foredraft.
"""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

TIMEOUT_SECONDS = 400


def launch(function, count, folder, *arguments):
    """Each of `count` ranks calls `function(folder, *arguments)`, with the arguments as strings."""
    command = [sys.executable, __file__, "rank", function.__code__.co_filename, function.__name__]
    command += [str(count), str(folder), *map(str, arguments)]
    (Path(folder) / "rendezvous").unlink(missing_ok=True)
    processes = [
        subprocess.Popen(command, env=_environment() | {"TEST_RANK": str(rank)})
        for rank in range(count)
    ]
    try:
        assert [process.wait(timeout=TIMEOUT_SECONDS) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()


def torchrun(count, *arguments):
    """Run `torchrun --nproc-per-node COUNT ARGUMENTS`, and return its stdout and its stderr."""
    command = [sys.executable, __file__, "torchrun", f"--nproc-per-node={count}"]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        env=_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its ranks
    assert process.returncode == 0, stderr
    return stdout, stderr


def _environment():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}


def _be_a_rank(file, function_name, count, folder, *arguments):
    import torch.distributed as dist

    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=int(os.environ["TEST_RANK"]),
        world_size=int(count),
    )
    runpy.run_path(file)[function_name](Path(folder), *arguments)
    dist.barrier()
    os._exit(0)


def _be_torchrun(*arguments):
    """torchrun's store would listen on every interface, whatever address it is given.

    So the store's server is started here, on a loopback socket. A static rendezvous shares a
    multi-tenant server that its process has on its port, and the ranks are that server's clients.
    """
    from torch.distributed import TCPStore, run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    server = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    rendezvous = ["--rdzv-backend=static", f"--master-addr={host}", f"--master-port={server.port}"]
    run.main([*rendezvous, *arguments])


if __name__ == "__main__":
    roles = {"rank": _be_a_rank, "torchrun": _be_torchrun}
    roles[sys.argv[1]](*sys.argv[2:])
