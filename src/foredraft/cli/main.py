"""The entry point, and the one place where an error becomes a line and an exit status."""

import importlib
import io
import logging
import os
import sys
import tomllib
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from foredraft.cli.parser import Parser
from foredraft.core.errors import ForedraftError, first_line

# Only the command that is named gets imported, since PyTorch takes seconds.
_COMMANDS = {
    "train": "Train a drafter for a model.",
    "collect": "Store a model's features, to train on without running it again.",
    "generate": "Generate text, with a drafter or without.",
    "chat": "Chat with a model in the terminal.",
    "bench": "Measure a drafter's speed-up, and check that the output is unchanged.",
    "export": "Write a drafter for another engine, and print the command that serves it.",
    "doctor": "Find out why a drafter's tokens are not accepted, and repair it.",
    "serve": "Serve a model over OpenAI's API.",
}
_LESS_MEMORY = "use smaller batches, or spread the target over GPUs with --device all"


class _ToStderr(logging.Handler):
    """Prints each log message as a bare line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps it to keep lines above itself.
        print(record.getMessage(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    log = logging.getLogger("foredraft")
    level = log.level
    handler = _ToStderr()
    log.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        status = _run(vars(_parser(words[:1]).parse_args(words)), log)
        sys.stdout.flush()
    except ForedraftError as error:
        return _fail(error.for_command_line, 2)
    except KeyboardInterrupt as stop:  # a job that has saved its work says so
        return _fail(str(stop) or "interrupted", getattr(stop, "status", 130))
    except BrokenPipeError:
        # The reader has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return status


def _run(arguments: dict[str, Any], log: logging.Logger) -> int:
    import torch

    from foredraft.cli.flags import is_first_rank
    from foredraft.core.threads import limit_default_threads

    limit_default_threads()
    log.setLevel(logging.INFO if is_first_rank() else logging.WARNING)
    try:
        return arguments.pop("run")(**arguments) or 0
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ForedraftError(f"out of memory ({first_line(error):.100}); {_LESS_MEMORY}") from None


def _parser(named: Sequence[str]) -> Parser:
    parser = Parser(prog="foredraft", description="Faster decoding with the same output.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in _COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        if name in named:
            module = importlib.import_module(f"foredraft.cli.{name}")
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser


def _version() -> str:
    """The installed version, or that of the source tree if the package is run from one."""
    try:
        return version("foredraft")
    except PackageNotFoundError:
        pass
    try:
        pyproject = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))
    except FileNotFoundError:
        return "unknown (not installed)"
    project = pyproject.get("project", {})
    # The package may have been copied into another project's tree.
    return project["version"] if project.get("name") == "foredraft" else "unknown (not installed)"


def _fail(message: str, status: int) -> int:
    print("foredraft:", *message.splitlines(), file=sys.stderr)
    return status
