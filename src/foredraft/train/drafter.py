"""Which drafter a run trains: a new one, or a saved one as its warm start."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.options import flag
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.store import identify, open_drafter
from foredraft.methods.registry import DEFAULT_METHOD, METHOD_CONFIGS, method_config_of
from foredraft.methods.training.sizing import Sizing
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource
from foredraft.train import engines
from foredraft.train.config import RunConfig
from foredraft.train.sources.base import DataSource


@dataclass(frozen=True)
class DrafterChoice:
    """The drafter to train, as far as it is known before any weights are made."""

    method: str
    options: Any  # the method's `MethodConfig`, or for a warm start only its `Objective`
    aux_layers: tuple[int, ...]
    warm_start: DrafterCheckpoint | None = None

    @property
    def needs_final_state(self) -> bool:
        """Whether training reads the target's final hidden states."""
        if not self.aux_layers or self.options.reads_final_state:
            return True
        return self.warm_start is not None and self.warm_start.reads_final_state

    def build(
        self,
        target_source: TargetSource,
        embedding_and_head: EmbeddingAndHead,
        token_counts: Tensor,
        fits_engines: bool,
        slim: bool,
    ) -> TrainableDrafter:
        """Make its weights. `fits_engines` and `slim` are those of the run's `Progress`."""
        if self.warm_start:
            return self.warm_start.trainable(embedding_and_head, self.options)
        method_config = self.options
        if not fits_engines and isinstance(method_config, Sizing):
            method_config = method_config.copying_target_attention()
        if slim and isinstance(method_config, Sizing):
            method_config = method_config.slim()
        return method_config.trainable(target_source, embedding_and_head, token_counts)


def choose_drafter(
    config: RunConfig, target_source: TargetSource, data: DataSource
) -> DrafterChoice:
    if config.training.warm_start is None:
        return _new_drafter(config, target_source, data)
    return _warm_start(config.training.warm_start, config, target_source)


def _new_drafter(config: RunConfig, target_source: TargetSource, data: DataSource) -> DrafterChoice:
    if config.training.set:
        raise ForedraftError("--set changes a saved drafter; add --warm-start, or drop it")
    method = config.method or DEFAULT_METHOD
    wanted_engines = config.training.for_
    options = engines.with_engine_defaults(
        method, config.method_options, wanted_engines, target_source
    )
    has_own_aux_layers = data.stored_aux_layers or not data.names_aux_layers
    if has_own_aux_layers and "taps" not in config.method_options:  # an engine cannot choose them
        options.pop("taps", None)
    method_config: Any = method_config_of(method, options)

    # A feature set that lacks the method's default aux layers decides them, unless the user has.
    if data.stored_aux_layers and "taps" in METHOD_CONFIGS[method].model_fields:
        wanted = method_config.taps or method_config.default_aux_layers(target_source)
        if "taps" not in options and not set(wanted) <= set(data.stored_aux_layers):
            method_config = method_config_of(method, options | {"taps": data.stored_aux_layers})
    if not data.names_aux_layers:
        method_config = method_config.for_unnamed_aux_layers(target_source)
    aux_layers = method_config.prepare(target_source)
    engines.check_new_drafter(method_config, wanted_engines, target_source)
    return DrafterChoice(method, method_config, aux_layers)


def _warm_start(name: str, config: RunConfig, target_source: TargetSource) -> DrafterChoice:
    # A drafter for other weights is allowed, since that is how one is fitted to a fine-tune.
    saved = open_drafter(name, target_source, None, config.training)
    method, trained_by_us = identify(name, config.training)
    if not isinstance(saved, DrafterCheckpoint) or config.method not in (None, method):
        raise ForedraftError(
            f"--warm-start {name} is of the method {method}, not "
            f"{config.method or 'one that is trained'}; give another, or drop --method"
        )
    saved.check_trainable()
    fields = saved.objective.model_fields
    inapplicable = config.method_options.keys() - fields.keys()
    if inapplicable:
        raise ForedraftError(f"{flag(min(inapplicable))} does not apply to a warm start; drop it")

    defaults = {}
    if "ttt_start" in fields:
        defaults["ttt_start"] = 0.0
    # Another trainer's hidden states were never drawn toward the target's, and need not be.
    if "feature_loss" in fields and not trained_by_us:
        defaults["feature_loss"] = 0.0
    objective = saved.objective.parse(defaults | config.method_options)
    return DrafterChoice(method, objective, saved.aux_layers, warm_start=saved)
