"""Finding a feature set's stored records in the data as it is now."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from foredraft.data.features.dumps import Dumps
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.readers.examples import Example, read_examples
from foredraft.datagen.storage import released
from foredraft.datagen.tasks import Origins, Tasks

# So many records are tokenized again, where no digest vouches for the chat template.
_ENCODED_RECORDS = 8


@dataclass
class StoredRecords:
    """The origins of the stored records, by what became of each."""

    found: set[int] = field(default_factory=set)  # in the data as they were stored
    reread: set[int] = field(
        default_factory=set
    )  # new origins of records that 0.1.0 read otherwise
    missing: set[int] = field(default_factory=set)
    encoded_otherwise: bool = False  # by today's tokenizer and chat template

    @property
    def done(self) -> Origins:
        """The origins of the records that need not be written."""
        return np.array(sorted(self.found | self.reread | self.missing), np.int64)


def find_stored_records(stored: FeatureSet, tasks: Tasks) -> StoredRecords:
    """Look for each stored record in the data, which is read only as far as the last of them."""
    origins = set(stored.origins.tolist())
    if tasks.data is None or not origins:  # the target wrote the prompts, and the seed fixes them
        return StoredRecords(found=origins)
    if isinstance(tasks.data, Dumps):
        names = tasks.data.names.keys()
        return StoredRecords(found=origins & names, missing=origins - names)

    manifest = stored.manifest
    records = StoredRecords(missing=origins)
    released_keys: Iterable[set[int]] = itertools.repeat(set())
    if manifest.released_data or not manifest.inputs:
        stored_data = manifest.released_data or manifest.settings.get("data")
        released_keys = released.released_origins(tasks.data, tasks.options, stored_data)
    verdicts: list[bool] = []
    examples = read_examples(tasks.data, tasks.options.columns, warn=False)
    for record, keys in zip(examples, released_keys, strict=False):
        origin = tasks.origin(record)
        if origin in records.missing:
            records.missing.remove(origin)
            records.found.add(origin)
            if (
                not manifest.inputs
                and isinstance(record, Example)
                and len(verdicts) < _ENCODED_RECORDS
            ):
                verdict = released.encodes_otherwise(stored, origin, record, tasks)
                if verdict is not None:
                    verdicts.append(verdict)
        elif stored_keys := keys & records.missing:
            records.missing -= stored_keys
            records.reread.add(origin)
        if not records.missing:
            break
    records.encoded_otherwise = bool(verdicts) and all(verdicts)
    return records
