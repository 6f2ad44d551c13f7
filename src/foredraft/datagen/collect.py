"""`collect`: storing a target's features for later training runs."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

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
    folder: Path
    conversations: int
    tokens: int
    bytes: int
    skipped: dict[str, int]  # rows, by reason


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
    options: dict[str, Any] = dict(keywords)
    options, folder, clock = with_recipe(options), user_path(out), Clock()
    method = method or options.pop("method", DEFAULT_METHOD)
    device_config, data = DeviceConfig.take(options), DataConfig.take(options)
    parallelism = ParallelConfig.take(options)
    run = CollectConfig.parse(options)
    if is_url(data.data):
        raise ForedraftError("collect runs the target itself; give a server's URL to train instead")
    with distributed_world(device_config.device) as world:
        ranks, source = parallelism.parallel_dims(world), TargetSource(target, device_config)
        aux_layers = (
            method_config_of(method, {}).default_aux_layers(source)
            if run.taps is None
            else run.taps
        )
        aux_layers = aux_layers and check_given_aux_layers(aux_layers, source.spec)
        server = data.server(data.answers, str(target)) if is_url(data.answers) else None
        collector = Collector(
            source, data.data, data, aux_layers, stores=True, local=True, server=server, ranks=ranks
        )
        limit = collector.limit
        size = collector.size(limit, counting=True, least=1)
        needed = size.bytes(collector.manifest)
        log.info(
            "About %d rows and up to %d tokens: %s.",
            size.records,
            size.tokens,
            filesize.decimal(needed),
        )
        ranks.run_on_first_rank(lambda: check_feature_folder(folder))
        ranks.run_on_first_rank(
            lambda: check_room(folder, needed, data.disk_gb, "give a larger disk")
        )
        if run.dry_run:
            return CollectResult(folder, size.records or 0, size.tokens, needed, {})
        with claimed(folder, ranks):
            begun = ranks.run_on_first_rank(
                lambda: collector.resume(folder, collector.inputs(folder), limit, run.overwrite)
            )
            manifest = begun.manifest
            clock.earlier = manifest.seconds
            collector.fill(folder, begun, clock, limit, size.records)
    stored = stored_bytes(folder)
    return CollectResult(folder, manifest.conversations, manifest.tokens, stored, manifest.skipped)
