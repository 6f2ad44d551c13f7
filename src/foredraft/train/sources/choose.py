"""The one place that tells the kinds of `--data` apart."""

from foredraft.data.features.dumps import dump_files
from foredraft.data.features.feature_set import Manifest
from foredraft.data.remote import is_url
from foredraft.train.config import RunConfig
from foredraft.train.sources.base import DataSource
from foredraft.train.sources.dumped import DumpedSource
from foredraft.train.sources.generated import GeneratedSource
from foredraft.train.sources.stored import StoredSource
from foredraft.train.sources.streamed import StreamedSource


def choose_source(config: RunConfig) -> type[DataSource]:
    """The class that reads what `--data` names."""
    if is_url(config.data.data):
        return StreamedSource
    folder = config.data_folder
    if folder and Manifest.read(folder):
        return StoredSource
    if folder and any(dump_files(folder)):
        return DumpedSource
    return GeneratedSource
