"""Ctrl-C and SIGTERM as requests, which a long job grants once its work is safe."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__("stopped, with the work so far saved; run the same command to go on")
        self.status = 128 + number


@dataclass
class StopRequest:
    number: int = 0  # of the signal, once there is one


@contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Off the main thread, which alone may set handlers, this does nothing."""
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {n: signal.signal(n, lambda number, _: handle(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C does not wait, except under torchrun, which repeats the terminal's."""
    request = StopRequest()

    def note(number: int) -> None:
        if request.number == number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt
        request.number = number

    with on_signals(note):
        yield request
    if request.number:
        raise Stopped(request.number)
