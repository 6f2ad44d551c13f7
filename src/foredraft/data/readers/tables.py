"""Parquet files and the `datasets` library's data sets, streamed."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    parquet = _library("pyarrow.parquet", path)
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                yield from batch.to_pylist()
    except ValueError as error:
        raise ForedraftError(f"cannot read {path} ({first_line(error):.120}); restore it") from None


def saved_dataset(folder: Path) -> Any:
    return _library("datasets", folder).load_from_disk(folder).with_format(None)


def dataset_records(name: str | Path) -> Iterator[dict[str, Any]]:
    """`name` is a folder from `save_to_disk`, or OWNER/NAME[:SPLIT] or OWNER/NAME:CONFIG:SPLIT."""
    datasets = _library("datasets", name)
    repository, *rest = str(name).split(":")
    config, split = [None, None, *rest][-2:]
    try:
        if user_path(name).is_dir():
            found, split = datasets.load_from_disk(user_path(name)), None
        else:
            found = datasets.load_dataset(repository, config or None, streaming=True)
        if isinstance(found, dict):
            split = split or ("train" if len(found) > 1 else next(iter(found)))
            if split not in found:
                raise ForedraftError(
                    f"data set {repository} has the splits {', '.join(found)}; "
                    f"name one, as in {repository}:{next(iter(found))}"
                )
            found = found[split]
        # Decoded, an image would have no content that names its row from one run to the next.
        streamed = found if hasattr(found, "decode") else found.to_iterable_dataset()
        yield from streamed.with_format(None).decode(False) if streamed.features else streamed
    except ForedraftError:
        raise
    except Exception as error:  # its errors and the hub client's share no base class
        raise ForedraftError(
            f"{name} is no file, and no data set that loads ({first_line(error):.150}); "
            "check the path, or the name, your login and the connection"
        ) from None


def _library(module: str, source: str | Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ForedraftError(
            f"{source} is no text file; if it is Parquet or a data set, run `pip install datasets`"
        ) from None
