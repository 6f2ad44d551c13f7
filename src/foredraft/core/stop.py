"""Graceful shutdown: a long job notes Ctrl-C or SIGTERM, and stops once its work is saved."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist


class Stopped(KeyboardInterrupt):
    """A job stopped for the signal `number`, after saving its work."""

    def __init__(self, number: int, saved: str = "the work so far saved") -> None:
        super().__init__(f"stopped, with {saved}; run the same command to go on")
        self.status = 128 + number  # the exit status that a shell gives to a death by that signal


@dataclass
class StopRequest:
    """What a job polls to learn that it should stop."""

    number: int = 0  # of the last signal received, or 0 if there was none


@contextmanager
def on_signals(
    handle: Callable[[int], None], numbers: Iterable[int] = (signal.SIGINT, signal.SIGTERM)
) -> Iterator[None]:
    """Within the block, these signals call `handle` with their number.

    Only the main thread may set handlers, so on any other this does nothing.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            previous_handlers[number] = signal.signal(number, lambda received, _: handle(received))
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Note signals in the yielded request, and raise `Stopped` after the block if one came.

    A second Ctrl-C interrupts at once, except under torchrun, which repeats the terminal's.
    """
    request = StopRequest()

    def note(number: int) -> None:
        is_second_ctrl_c = number == signal.SIGINT and request.number == signal.SIGINT
        if is_second_ctrl_c and not dist.is_initialized():
            raise KeyboardInterrupt
        request.number = number

    with on_signals(note):
        yield request
    if request.number:
        raise Stopped(request.number)
