"""The process of a round, and keeping it off the engine's device while that has work."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_COMMAND = (sys.executable, "-P", "-m", "foredraft.learn")
# OpenMP's threads would otherwise spin for milliseconds while they wait for each other. Beside any
# other busy program, that makes a step several times slower.
_ENVIRONMENT_DEFAULTS = {"GOMP_SPINCOUNT": "5000"}
_LOG = "trainer.log"
# The engine counts as idle after this long, so that a client's next request finds the cores free.
_IDLE_SECONDS = 0.5


class Exit(NamedTuple):
    """How a round's process ended."""

    failure: str | None  # in a few words, or None if it succeeded


class TrainerProcess:
    """At most one process at a time. `set_busy` suits any thread, and the rest are for one other.

    Pausing is the operating system's, so it takes effect at once, even in the middle of a step.
    """

    def __init__(self, shares_device: bool) -> None:
        self._shares_device = shares_device
        self._lock = threading.Lock()  # guards all of the following
        self._process: psutil.Popen | None = None
        self._log = Path()
        self._is_paused = False
        self._idle_since: float | None = time.monotonic()  # None while the engine has work

    @property
    def exists(self) -> bool:
        return self._process is not None

    @property
    def may_run(self) -> bool:
        since = self._idle_since
        is_idle = since is not None and time.monotonic() - since >= _IDLE_SECONDS
        return is_idle or not self._shares_device

    def set_busy(self, busy: bool) -> None:
        """Say that the engine has got work, or has finished the last of it."""
        with self._lock:
            self._idle_since = None if busy else time.monotonic()
            self._pause_or_resume()

    def start(self, folder: Path) -> None:
        """Start the round whose order is in `folder`."""
        self._log = folder / _LOG
        with self._lock, self._log.open("wb") as log:
            # In a process group of its own, it gets no Ctrl-C from the terminal.
            self._process = psutil.Popen(
                [*_COMMAND, str(folder), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_ENVIRONMENT_DEFAULTS | os.environ,
                process_group=0,
            )
            self._is_paused = False
            self._pause_or_resume()

    def poll(self) -> Exit | None:
        """Resume the process if it may run. If it has ended, forget it and say how."""
        with self._lock:
            status = self._process.poll() if self._process else None
            if status is None:
                self._pause_or_resume()
                return None
            self._process = None
        return Exit(self._describe(status) if status else None)

    def kill(self) -> None:
        with self._lock:
            process = self._process
            self._process = None
        if process:
            process.kill()
            process.wait()

    def _pause_or_resume(self) -> None:
        should_pause = not self.may_run
        if self._process is None or should_pause == self._is_paused:
            return
        with suppress(psutil.NoSuchProcess):  # it has just ended, which `poll` will see
            if should_pause:
                self._process.suspend()
            else:
                self._process.resume()
        self._is_paused = should_pause

    def _describe(self, status: int) -> str:
        if status < 0:
            hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
            return f"it was ended by signal {-status}{hint}"
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return f"{lines[-1]:.200}" if lines else f"its exit status was {status}"
