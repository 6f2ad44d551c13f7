"""A real server process on loopback."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx


@contextmanager
def running(*arguments, program=("-m", "foredraft")):
    command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        reader = None
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if found := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", line):
                    break
            assert found, said
            # The log has a line for each request, and a full pipe would stop the server.
            reader = threading.Thread(target=said.extend, args=(process.stderr,), daemon=True)
            reader.start()
            yield SimpleNamespace(url=found[1], process=process, said=said, reader=reader)
        finally:
            process.kill()
            if reader:
                reader.join()


def logged(server, text):
    """The first line of the server's log that has this text. It may be a moment in coming."""
    deadline = time.monotonic() + 60
    while not (lines := [line for line in server.said if text in line]):
        assert time.monotonic() < deadline, server.said
        time.sleep(0.01)
    return lines[0]


def metrics(url, **headers):
    lines = httpx.get(f"{url}/metrics", headers=headers, timeout=60).text.splitlines()
    pairs = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name.removeprefix("foredraft_"): float(value) for name, _, value in pairs}
