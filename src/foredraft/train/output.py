"""Which folder a training run writes to."""

from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.core.python_api import check_is_a_name
from foredraft.methods.checkpoint.cache import cache_folder, cached_drafter
from foredraft.methods.checkpoint.store import identify
from foredraft.methods.registry import DEFAULT_METHOD, method_config_of
from foredraft.targets.source import TargetSource
from foredraft.train.config import RunConfig
from foredraft.train.sources.choose import choose_source


def output_folder(out: str | Path | None, config: RunConfig) -> Path:
    """`out`, or without one the place in the user's cache for the run's target and method."""
    if out is not None:
        check_is_a_name("out", out)
        return user_path(out)
    if config.training.warm_start:
        method, _ = identify(config.training.warm_start, config.training)
    else:
        method = config.method or DEFAULT_METHOD
        method_config_of(method, config.method_options)  # a mistake should not wait for a download
    source = TargetSource(config.target, config.device)
    if config.training.dry_run and not source.has_weights:
        return cache_folder() / "unknown" / method  # it is never made
    if not choose_source(config).runs_target and not source.has_weights:
        raise ForedraftError(
            "the cache knows a target by its weights, and this run does not fetch them; pass --out"
        )
    return cached_drafter(source, method)
