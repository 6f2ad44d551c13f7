"""Finding a feature set's stored rows in the data as it is now."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foredraft.data.dumps import Dumps
from foredraft.data.features import FeatureSet
from foredraft.train import released
from foredraft.train.inputs import readable_rows
from foredraft.train.tasks import Tasks

Origins = NDArray[np.int64]  # sorted

_ENCODED_ROWS = 8  # that are tokenized again, where no digest vouches for the chat template


@dataclass
class StoredRows:
    """The origins of the stored rows, by what became of each."""

    found: set[int] = field(default_factory=set)  # in the data as they were stored
    reread: set[int] = field(default_factory=set)  # new origins of rows that 0.1.0 read otherwise
    missing: set[int] = field(default_factory=set)
    encoded_otherwise: bool = False  # by today's tokenizer and chat template

    @property
    def done(self) -> Origins:
        """Those of the rows that need not be written."""
        return np.array(sorted(self.found | self.reread | self.missing), np.int64)


def find_stored_rows(stored: FeatureSet, tasks: Tasks, may_be_released: bool) -> StoredRows:
    """It reads the data only as far as the last stored row.

    With `may_be_released`, a row is also known by the key that release 0.1.0 gave it.
    """
    origins = set(stored.origins.tolist())
    if tasks.rows is None or not origins:  # the target wrote the prompts, and the seed fixes them
        return StoredRows(found=origins)
    if isinstance(tasks.rows, Dumps):
        names = tasks.rows.names.keys()
        return StoredRows(found=origins & names, missing=origins - names)

    rows = StoredRows(missing=origins)
    verdicts: list[bool] = []
    for row in readable_rows(tasks.rows, tasks.options):
        origin = tasks.origin(row)
        if origin in rows.missing:
            rows.missing.remove(origin)
            rows.found.add(origin)
            if not stored.manifest.inputs and len(verdicts) < _ENCODED_ROWS:
                verdict = released.encodes_otherwise(stored, origin, row, tasks)
                if verdict is not None:
                    verdicts.append(verdict)
        elif may_be_released and origin not in rows.found and origin not in rows.reread:
            keys = released.released_origins(row, tasks, stored.manifest.settings.get("data"))
            if (key := next((key for key in keys if key in rows.missing), None)) is not None:
                rows.missing.remove(key)
                rows.reread.add(origin)
        if not rows.missing:
            break
    rows.encoded_otherwise = bool(verdicts) and all(verdicts)
    return rows
