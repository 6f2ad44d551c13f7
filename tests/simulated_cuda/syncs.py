"""The points where the host and the device wait for each other. A capture may have none."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from simulated_cuda import graphs

TO_HOST = "transfer to the host"
TO_DEVICE = "transfer to the device"
WAIT = "wait for the device"


class Sync(NamedTuple):
    kind: str
    op: str
    caller: str  # the innermost line of foredraft, for the message of a test that fails


_logs: list[list[Sync]] = []


@contextlib.contextmanager
def watch_syncs() -> Iterator[list[Sync]]:
    """Yields a list that gets each sync inside the block, from any thread."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def report(kind: str, op: object) -> None:
    if graphs.is_capturing():
        raise RuntimeError(f"operation not permitted when stream is capturing: a {kind} ({op})")
    for log in _logs:
        log.append(Sync(kind, str(op), _caller()))


def _caller() -> str:
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("foredraft."):
            return f"{module}:{line}"
    return "outside foredraft"
