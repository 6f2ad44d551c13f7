"""Parquet files and the `datasets` library's data sets, streamed."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path


def is_saved_dataset(folder: Path) -> bool:
    """Whether the folder is one that `save_to_disk` wrote."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def saved_dataset(folder: Path) -> Any:
    """A folder from `save_to_disk`, whose records are plain Python values."""
    return _import_optional("datasets", folder).load_from_disk(folder).with_format(None)


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a Parquet file, read a few at a time."""
    parquet = _import_optional("pyarrow.parquet", path)
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                yield from batch.to_pylist()
    except ValueError as error:
        raise ForedraftError(f"cannot read {path} ({first_line(error):.120}); restore it") from None


def dataset_records(name: str | Path) -> Iterator[dict[str, Any]]:
    """`name` is a folder from `save_to_disk`, or OWNER/NAME[:SPLIT] or OWNER/NAME:CONFIG:SPLIT."""
    try:
        dataset = _load_split(name)
        if not hasattr(dataset, "decode"):  # only a streamed data set has it
            dataset = dataset.to_iterable_dataset()
        if dataset.features:
            # Images stay as bytes: a decoded one has no content that is the same on each run, and
            # a record's key is a hash of its content.
            dataset = dataset.with_format(None).decode(False)
        yield from dataset
    except ForedraftError:
        raise
    except Exception as error:  # its errors and the hub client's share no base class
        raise ForedraftError(
            f"{name} is no file, and no data set that loads ({first_line(error):.150}); "
            "check the path, or the name, your login and the connection"
        ) from None


def _load_split(name: str | Path) -> Any:
    """The split that the name gives, or else the only one, or else `train`."""
    datasets = _import_optional("datasets", name)
    repository, *suffixes = str(name).split(":")
    if user_path(name).is_dir():
        split = None
        loaded = datasets.load_from_disk(user_path(name))
    else:
        split = suffixes[-1] if suffixes else None
        config = suffixes[-2] if len(suffixes) > 1 else None
        loaded = datasets.load_dataset(repository, config or None, streaming=True)
    if not isinstance(loaded, dict):
        return loaded
    first_split = next(iter(loaded))
    if not split:
        split = "train" if len(loaded) > 1 else first_split
    if split not in loaded:
        raise ForedraftError(
            f"data set {repository} has the splits {', '.join(loaded)}; "
            f"name one, as in {repository}:{first_split}"
        )
    return loaded[split]


def _import_optional(module: str, source: str | Path) -> Any:
    """Import a module of the `data` extra, which `source` needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ForedraftError(
            f"{source} is no text file; if it is Parquet or a data set, run `pip install datasets`"
        ) from None
