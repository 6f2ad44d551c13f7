"""Finding a feature set's stored rows in the data as it is now."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foredraft.data.features.dumps import Dumps
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.readers.examples import Example, read_examples
from foredraft.datagen.storage import released
from foredraft.datagen.tasks import Tasks

Origins = NDArray[np.int64]  # sorted

_ENCODED_ROWS = 8  # that are tokenized again, where no digest vouches for the chat template


@dataclass
class StoredRecords:
    """The origins of the stored rows, by what became of each."""

    found: set[int] = field(default_factory=set)  # in the data as they were stored
    reread: set[int] = field(default_factory=set)  # new origins of rows that 0.1.0 read otherwise
    missing: set[int] = field(default_factory=set)
    encoded_otherwise: bool = False  # by today's tokenizer and chat template

    @property
    def done(self) -> Origins:
        """Those of the rows that need not be written."""
        return np.array(sorted(self.found | self.reread | self.missing), np.int64)


def find_stored_records(stored: FeatureSet, tasks: Tasks) -> StoredRecords:
    """It reads the data only as far as the last stored row."""
    origins = set(stored.origins.tolist())
    if tasks.rows is None or not origins:  # the target wrote the prompts, and the seed fixes them
        return StoredRecords(found=origins)
    if isinstance(tasks.rows, Dumps):
        names = tasks.rows.names.keys()
        return StoredRecords(found=origins & names, missing=origins - names)

    manifest, rows = stored.manifest, StoredRecords(missing=origins)
    released_keys: Iterable[set[int]] = itertools.repeat(set())
    if manifest.released_data or not manifest.inputs:
        stored_data = manifest.released_data or manifest.settings.get("data")
        released_keys = released.released_origins(tasks.rows, tasks.options, stored_data)
    verdicts: list[bool] = []
    examples = read_examples(tasks.rows, tasks.options.columns, warn=False)
    for row, keys in zip(examples, released_keys, strict=False):
        origin = tasks.origin(row)
        if origin in rows.missing:
            rows.missing.remove(origin)
            rows.found.add(origin)
            if not manifest.inputs and isinstance(row, Example) and len(verdicts) < _ENCODED_ROWS:
                verdict = released.encodes_otherwise(stored, origin, row, tasks)
                if verdict is not None:
                    verdicts.append(verdict)
        elif stored_keys := keys & rows.missing:
            rows.missing -= stored_keys
            rows.reread.add(origin)
        if not rows.missing:
            break
    rows.encoded_otherwise = bool(verdicts) and all(verdicts)
    return rows
