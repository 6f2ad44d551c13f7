"""A real server process on loopback."""

import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import httpx


@contextmanager
def running(*arguments, program=("-m", "foredraft")):
    command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if found := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", line):
                    break
            assert found, said
            yield SimpleNamespace(url=found[1], process=process, said=said)
        finally:
            process.kill()


def metrics(url, **headers):
    lines = httpx.get(f"{url}/metrics", headers=headers, timeout=60).text.splitlines()
    pairs = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name.removeprefix("foredraft_"): float(value) for name, _, value in pairs}
