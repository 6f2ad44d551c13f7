"""A chat's input and output, on a terminal or in a pipe."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from foredraft.data.chat.reply_parser import Part

# A terminal would obey these: the C0 controls but tab and newline, DEL, and the C1 controls.
_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")}
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}


class CtrlC:
    """Whether Ctrl-C was pressed since `pressed` was last reset."""

    def __init__(self) -> None:
        self.pressed = False

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Within the block, Ctrl-C sets `pressed` and raises nothing."""

        def note(*_: object) -> None:
            self.pressed = True

        previous_handler = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous_handler)


def typed_messages() -> Iterator[str]:
    """What the user enters, until Ctrl-D. Earlier entries are recalled from memory, not a file."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)  # standard output may go to a file
    session = PromptSession[str](
        "> ", key_bindings=keys, prompt_continuation="  ", output=output, wrap_lines=True
    )
    while True:
        try:
            yield session.prompt(handle_sigint=False)  # at the prompt, Ctrl-C is a key
        except KeyboardInterrupt:  # as in a shell, Ctrl-C discards the line
            continue
        except EOFError:
            return


def piped_messages() -> Iterator[str]:
    """The lines of standard input, each as soon as it arrives."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # a bad byte then costs its own line alone
        sys.stdin.reconfigure(errors="surrogateescape")
    for line in sys.stdin:
        yield line.rstrip("\r\n")


class AnswerPrinter:
    """Prints one answer: its content on standard output, and any thought on standard error."""

    def __init__(self) -> None:
        self._in_thought = False

    def show(self, part: Part) -> None:
        assert isinstance(part.value, str)
        if part.field == "content":
            self._end_thought()
            _write(sys.stdout, part.value)
        else:
            self._in_thought = True
            print_aside(part.value, end="")

    def end(self) -> None:
        self._end_thought()
        _write(sys.stdout, "\n")

    def _end_thought(self) -> None:
        if self._in_thought:
            print_aside("")
        self._in_thought = False


def print_aside(text: str, end: str = "\n") -> None:
    """Print on standard error, dimmed if that is a terminal."""
    _write(sys.stderr, text + end, dim=True)


def _write(stream: TextIO, text: str, dim: bool = False) -> None:
    """A terminal gets control characters spelled out. A pipe or a file gets the text as it is."""
    if stream.isatty():
        text = text.translate(_VISIBLE)
        if dim:
            text = f"\x1b[2m{text}\x1b[0m"
    stream.write(text)
    stream.flush()
