"""Digests of what a run or a feature set is made from. They do not depend on any path."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from foredraft.core.digest import digest_file, digest_large_files, digest_value
from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.data.chat.images import image_sources
from foredraft.data.features.dumps import Dumps
from foredraft.data.features.samples import key_of
from foredraft.data.readers.examples import BadRecord, Columns, Example, read_examples
from foredraft.data.readers.records import data_files
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint

# A hub data set is streamed and may be too long to read through, so its first rows stand for it.
_HUB_ROWS = 1000


def data_digest(rows: str | Dumps, columns: Columns, images: bool, out: Path) -> str | None:
    """None if the data is gone. With `images`, it covers the image files that the rows name.

    The folder `out` is left out, since it may lie inside the data's folder.
    """
    if isinstance(rows, Dumps):
        names = [*rows.names.values()]
        files = [Path(rows.where(key)) for key in rows.names]
        return digest_value([names, digest_large_files([*files, *rows.mask_files])])
    if not user_path(rows).exists():
        return _hub_digest(rows, columns)
    own = out.resolve()
    files = [path for path in data_files(user_path(rows)) if not path.resolve().is_relative_to(own)]
    digests: list[object] = [digest_file(path) for path in files]
    if images:
        named = (image_sources(row.prompt) for row in _readable_rows(rows, columns))
        digests.append([key_of(sources) for sources in named if sources])
    return digest_value(digests)


def drafter_digest(drafter: DrafterCheckpoint) -> str:
    """Its config and weights, without the section that names its target's path."""
    files = drafter.files
    config = {key: value for key, value in files.raw.items() if key != "foredraft"}
    weights = sorted({tensor.file for tensor in files.stored.values()})
    return digest_value([config, digest_large_files(weights)])


def _readable_rows(rows: str, columns: Columns) -> Iterator[Example]:
    """In the data's own order, and in silence: problems are reported when the rows are used."""
    read = read_examples(rows, columns, warn=False)
    return (row for row in read if not isinstance(row, BadRecord))


def _hub_digest(name: str, columns: Columns) -> str | None:
    try:
        first = itertools.islice(_readable_rows(name, columns), _HUB_ROWS)
        return digest_value([key_of(row.prompt, row.followups, row.answer) for row in first])
    except ForedraftError:
        return None
