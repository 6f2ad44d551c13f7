"""`collect`: storing a target's hidden states for later training runs."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from rich import filesize

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.core.keywords import DataKeywords
from foredraft.core.options import Options
from foredraft.core.python_api import python_api
from foredraft.data.features.feature_set import stored_bytes
from foredraft.data.remote import is_url
from foredraft.datagen.clock import Clock
from foredraft.datagen.collector import Collector
from foredraft.datagen.options import DataConfig, ParallelConfig, with_recipe
from foredraft.datagen.size import check_room
from foredraft.datagen.storage.feature_folder import check_feature_folder
from foredraft.datagen.storage.lock import claimed
from foredraft.distributed.world import distributed_world
from foredraft.methods.checkpoint.aux_layers import check_given_aux_layers
from foredraft.methods.registry import DEFAULT_METHOD, method_config_of
from foredraft.targets.source import DeviceConfig, TargetSource

log = logging.getLogger(__name__)


class CollectConfig(Options):
    """What to store."""

    taps: tuple[int, ...] | None = None
    """Target layers whose inputs are stored. Default: those of --method. Training may use fewer."""
    overwrite: bool = False
    """Replace features in the output folder that have other data, settings or weights."""
    dry_run: bool = False
    """Print the size, and write nothing."""


@dataclass(frozen=True)
class CollectResult:
    """What a feature set holds. After a dry run, these are estimates of the most that it will."""

    folder: Path
    conversations: int
    tokens: int
    bytes: int
    skipped: dict[str, int]  # records, by reason


@python_api
def collect_features(
    target: str | Path,
    out: str | Path,
    *,
    method: str | None = None,
    **keywords: Unpack[DataKeywords],
) -> CollectResult:
    """Store the features of `target` in the folder `out`, for `train_drafter(data=out)`.

    `keywords` are the flags of `foredraft collect`. Calling it again goes on where it stopped.
    """
    clock = Clock()
    options = with_recipe(keywords)
    folder = user_path(out)
    method = method or options.pop("method", DEFAULT_METHOD)
    device_config = DeviceConfig.take(options)
    data_config = DataConfig.take(options)
    parallel_config = ParallelConfig.take(options)
    config = CollectConfig.parse(options)
    if is_url(data_config.data):
        raise ForedraftError("collect runs the target itself; give a server's URL to train instead")
    with distributed_world(device_config.device) as world:
        ranks = parallel_config.parallel_dims(world)
        source = TargetSource(target, device_config)
        aux_layers = config.taps
        if aux_layers is None:
            aux_layers = method_config_of(method, {}).default_aux_layers(source)
        if aux_layers:
            aux_layers = check_given_aux_layers(aux_layers, source.spec)
        server = None
        if is_url(data_config.answers):
            server = data_config.server(data_config.answers, str(target))
        collector = Collector(
            source=source,
            data=data_config.data,
            options=data_config,
            aux_layers=aux_layers,
            stores=True,
            local=True,
            server=server,
            ranks=ranks,
        )
        return _collect(collector, folder, config, clock)


def _collect(
    collector: Collector, folder: Path, config: CollectConfig, clock: Clock
) -> CollectResult:
    ranks = collector.ranks
    limit = collector.limit
    size = collector.size(limit, counting=True, least=1)
    needed = collector.disk_bytes(size)
    log.info(
        "About %d rows and up to %d tokens: %s.",
        size.records,
        size.tokens,
        filesize.decimal(needed),
    )
    budget_gb = collector.options.disk_gb
    ranks.run_on_first_rank(lambda: check_feature_folder(folder))
    ranks.run_on_first_rank(lambda: check_room(folder, needed, budget_gb, "give a larger disk"))
    if config.dry_run:
        return CollectResult(folder, size.records or 0, size.tokens, bytes=needed, skipped={})
    with claimed(folder, ranks):
        opened = ranks.run_on_first_rank(
            lambda: collector.resume(folder, collector.inputs(folder), limit, config.overwrite)
        )
        manifest = opened.manifest
        clock.earlier = manifest.seconds
        collector.fill(folder, opened, clock, limit, size.records)
    return CollectResult(
        folder=folder,
        conversations=manifest.conversations,
        tokens=manifest.tokens,
        bytes=stored_bytes(folder),
        skipped=manifest.skipped,
    )
