"""Which serving engines will load a run's drafter, found before any of it is trained."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.methods.base import MethodConfig
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint
from foredraft.methods.checkpoint.engine_targets import Obstacle, target_obstacle
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.provenance import provenance_for
from foredraft.methods.checkpoint.serving import write_trtllm_file
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.methods.registry import method_config_of
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

_NOT_RUN = Obstacle("it is not known to run this method", "use --method eagle3")


def with_engine_defaults(
    method: str, options: Mapping[str, Any], engines: Sequence[str], source: TargetSource
) -> dict[str, Any]:
    """A new drafter's options, with those that the engines need wherever the user gave none."""
    method_config = method_config_of(method, options)
    defaults: dict[str, Any] = {}
    for engine in engines:
        defaults |= method_config.defaults_for(engine, source)
    return defaults | dict(options)


def check_new_drafter(
    method_config: MethodConfig, engines: Sequence[str], source: TargetSource
) -> None:
    """Refuse a drafter that one of `engines` would not load, or would misread."""
    for engine in engines:
        _refuse_if(_obstacle(method_config, engine, source), engine)


def report_engines(method_config: MethodConfig, source: TargetSource) -> None:
    """Say which engines will load a new drafter, and what the others need."""
    if method_config.engine_method(source) is None:  # the method says so itself
        return
    loading, with_flag, remarks = [], [], []
    for engine, name in ENGINES.items():
        if _obstacle(method_config, engine, source) is None:
            loading.append(name)
            continue
        defaults = method_config.defaults_for(engine, source)
        unset = {key: defaults[key] for key in defaults.keys() - method_config.model_fields_set}
        obstacle = _obstacle(method_config.model_copy(update=unset), engine, source)
        if obstacle is None:
            with_flag.append(engine)
        else:
            remarks.append(f"{name} will not load it: {obstacle.reason}.")
    summary = f"Engines that will load this drafter: {', '.join(loading) or 'none'}."
    if with_flag:
        names = ", ".join(ENGINES[engine] for engine in with_flag)
        summary += f" For {names}, add {' '.join(f'--for {engine}' for engine in with_flag)}."
    for line in (summary, *remarks):
        log.info("%s", line)


def report_gguf_target(engines: Sequence[str], source: TargetSource) -> None:
    if source.is_gguf and set(engines or ENGINES) != {"llamacpp"}:
        log.info("Engines other than llama.cpp serve safetensors; give export those as --target.")


def check_warm_start(saved: DrafterCheckpoint, engines: Sequence[str], may_fetch: bool) -> None:
    """Training keeps a warm start's architecture, so export it now as a trial.

    That reads the target's embedding and head, and without `may_fetch` only if they are here.
    """
    for engine in engines:
        method = saved.engine_method
        if method is None:
            _refuse_if(_NOT_RUN._replace(fix="drop --warm-start"), engine)
        _refuse_if(
            target_obstacle(engine, str(method), saved.source.spec, saved.aux_layers), engine
        )
    if not may_fetch and not saved.source.has_weights:
        log.info("The run itself will try an export of the warm start, which needs weights.")
        return
    target = saved.source.load_embedding_and_head()
    for engine in engines:
        differences = _trial_export(saved, engine, target)
        if differences:
            _refuse_if(Obstacle(differences[0], "drop --warm-start"), engine)


def _trial_export(saved: DrafterCheckpoint, engine: str, target: EmbeddingAndHead) -> list[str]:
    """The ways in which the engine would read its export unlike us."""
    package = saved.tidied(target).package(engine, target)
    if package.in_target:
        return []
    with TemporaryDirectory() as name:
        folder = Path(name)
        save_drafter(folder, *package.contents, provenance_for(saved))
        write_trtllm_file(folder, str(saved.engine_method), package.depth, name, package.trtllm)
        return open_checkpoint(folder, saved.source, Overrides()).differences(engine, target)


def _obstacle(method_config: MethodConfig, engine: str, source: TargetSource) -> Obstacle | None:
    method = method_config.engine_method(source)
    if method is None:
        return _NOT_RUN
    aux_layers = method_config.default_aux_layers(source)
    obstacle = target_obstacle(engine, method, source.spec, aux_layers)
    return obstacle or method_config.obstacle(engine, source)


def _refuse_if(obstacle: Obstacle | None, engine: str) -> None:
    if obstacle:
        fixes = ", or ".join(filter(None, (obstacle.fix, f"drop --for {engine}")))
        raise ForedraftError(
            f"{ENGINES[engine]} could not serve this drafter: {obstacle.reason}; {fixes}"
        )
