"""The hidden folder in which an export is written and checked, before it moves to --out."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.core.files import atomic_folder


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """`atomic_folder`, with logs and errors that name `folder` in place of the staging folder.

    The export is loaded from the staging folder to be checked and benchmarked, and loaders name
    the path that they are given. The user never chose that path, and it is gone afterwards.
    """
    with atomic_folder(folder) as staging, ExitStack() as cleanup:

        def rename(record: logging.LogRecord) -> bool:
            message = record.getMessage()
            if str(staging) in message:
                record.msg = message.replace(str(staging), str(folder))
                record.args = ()
            return True

        # A logger's own filters do not see its children's records, but its handlers' filters do.
        for handler in _handlers():
            handler.addFilter(rename)
            cleanup.callback(handler.removeFilter, rename)
        try:
            yield staging
        except ForedraftError as error:
            error.for_command_line = error.for_command_line.replace(str(staging), str(folder))
            error.args = (error.for_command_line,)
            raise


def _handlers() -> list[logging.Handler]:
    """The handlers that our log records can reach."""
    handlers = [*logging.getLogger("foredraft").handlers, *logging.getLogger().handlers]
    if logging.lastResort is not None:  # it prints warnings when logging is not configured
        handlers.append(logging.lastResort)
    return handlers
