"""The entry point, and the one place where an error becomes a line and an exit status."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

import torch

from foredraft.cli import bench, collect, doctor, export, generate, serve, train
from foredraft.cli.flags import Parser, leads
from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.stop import Stopped

_LESS_MEMORY = "use smaller batches, or spread the target over GPUs with --device all"


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps it to keep lines above itself.
        print(record.getMessage(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    log, handler = logging.getLogger("foredraft"), _ToStderr()
    log.setLevel(logging.INFO if leads() else logging.WARNING)
    log.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = vars(_parser().parse_args(argv))
        arguments.pop("run")(**arguments)
        sys.stdout.flush()
    except ForedraftError as error:
        return _fail(str(error), 2)
    except (torch.OutOfMemoryError, MemoryError) as error:
        return _fail(f"out of memory ({first_line(error):.100}); {_LESS_MEMORY}", 2)
    except Stopped as stopped:
        return _fail(str(stopped), stopped.status)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:
        # The reader has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
    return 0


def _parser() -> Parser:
    parser = Parser(prog="foredraft", description="Faster decoding with the same output.")
    parser.add_argument("--version", action="version", version=version("foredraft"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, collect, generate, bench, export, doctor, serve):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def _fail(message: str, status: int) -> int:
    print("foredraft:", *message.splitlines(), file=sys.stderr)
    return status
