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

# A hub data set is streamed and may be too long to read through, so its first records stand for it.
_HUB_RECORDS = 1000


def data_digest(data: str | Dumps, columns: Columns, images: bool, out: Path) -> str | None:
    """A digest of the data's content, or None if the data is gone.

    With `images`, it covers the image files that the records name. The folder `out` is left
    out, since it may lie inside the data's folder.
    """
    if isinstance(data, Dumps):
        names = [*data.names.values()]
        return digest_value([names, digest_large_files([*data.files, *data.mask_files])])
    if not user_path(data).exists():
        return _hub_digest(data, columns)
    own = out.resolve()
    files = [path for path in data_files(user_path(data)) if not path.resolve().is_relative_to(own)]
    digests: list[object] = [digest_file(path) for path in files]
    if images:
        named = (image_sources(record.prompt) for record in _readable_examples(data, columns))
        digests.append([key_of(sources) for sources in named if sources])
    return digest_value(digests)


def drafter_digest(drafter: DrafterCheckpoint) -> str:
    """Its config and weights, without the section that names its target's path."""
    files = drafter.files
    config = {key: value for key, value in files.raw.items() if key != "foredraft"}
    weights = sorted({tensor.file for tensor in files.stored.values()})
    return digest_value([config, digest_large_files(weights)])


def _readable_examples(data: str, columns: Columns) -> Iterator[Example]:
    """In the data's own order, and in silence: problems are reported when the records are used."""
    read = read_examples(data, columns, warn=False)
    return (record for record in read if not isinstance(record, BadRecord))


def _hub_digest(name: str, columns: Columns) -> str | None:
    try:
        first = itertools.islice(_readable_examples(name, columns), _HUB_RECORDS)
        return digest_value(
            [key_of(record.prompt, record.followups, record.answer) for record in first]
        )
    except ForedraftError:
        return None
