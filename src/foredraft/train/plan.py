"""What a training run will do, worked out from its options before any slow work."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foredraft.core.digest import digest_file, digest_value
from foredraft.core.errors import ForedraftError
from foredraft.core.files import located, user_path
from foredraft.core.options import Options, flag
from foredraft.data.features.converter import StateConverter
from foredraft.data.features.dumps import DumpedFeatures, Dumps, dump_files
from foredraft.data.features.feature_set import FeatureSet, Manifest, embedding_fingerprint
from foredraft.data.features.samples import FeatureSource
from foredraft.data.features.stream import StreamedFeatures
from foredraft.data.remote import Server, is_url
from foredraft.datagen.collector import Collector
from foredraft.datagen.options import DataConfig, ParallelConfig
from foredraft.datagen.storage.identity import SERVER, Identity
from foredraft.datagen.storage.inputs import drafter_digest
from foredraft.distributed.group import Group
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.store import identify, open_drafter
from foredraft.methods.registry import DEFAULT_METHOD, METHOD_CONFIGS, NATIVE_NAME, method_config_of
from foredraft.methods.training.sizing import Sizing
from foredraft.targets.digests import target_digests
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train.loader import Online, Shared
from foredraft.train.metrics import check_trackers
from foredraft.train.options import TrainingConfig

log = logging.getLogger(__name__)

_EPOCHS_FOR_STEPS = 3
# These may change when a run is resumed.
_INCIDENTAL = {"accumulate", "precision", "compile", "nvtx", "save_steps", "track", "overwrite"}
_INCIDENTAL |= {"dry_run", "ignore_sanity", "max_bad_share", "write_batch_size", "disk_gb"}
# These say how to make conversations, and so do not apply to features that exist.
_FOR_ROWS = {"field", "answer_field", "answers", "answer_tokens", "answer_temperature", "prompts"}
_FOR_ROWS |= {"features", "storage", "disk_gb", "write_batch_size"}


@dataclass
class Given:
    """A run's options, each with its owner. `method_options` has those left for the method."""

    device_config: DeviceConfig
    data: DataConfig
    training: TrainingConfig
    parallelism: ParallelConfig
    method: str | None
    method_options: dict[str, Any]

    @classmethod
    def parse(cls, options: dict[str, Any]) -> "Given":
        kinds = DeviceConfig, DataConfig, TrainingConfig, ParallelConfig
        taken: list[Any] = [kind.take(options) for kind in kinds]
        return cls(*taken, options.pop("method", None), options)  # type: ignore[call-arg]


class Plan:
    """A run's target, data and drafter, checked against each other."""

    def __init__(self, target: str | Path, out: Path, given: Given, world: Group) -> None:
        self._out = out
        self.given, self.ranks = given, given.parallelism.parallel_dims(world)
        check_trackers(given.training.track)
        data, self._name = given.data.data, str(target)
        folder = user_path(data) if data and user_path(data).is_dir() else None
        self.manifest = Manifest.read(folder) if folder else None  # if `data` is a feature set
        dumped = folder and not self.manifest and next(dump_files(folder), None)
        self.folder, self.dumps = folder, Dumps(folder) if folder and dumped else None
        self.streams = is_url(data)
        self.foreign = bool(self.manifest or self.dumps or self.streams)
        self._check_flags()
        if not given.training.warm_start:
            method_config_of(
                given.method or DEFAULT_METHOD, given.method_options
            )  # typos should not wait
        self.source = TargetSource(target, given.device_config)
        if given.training.nvtx and self.source.device.type != "cuda":
            raise ForedraftError(
                "--nvtx marks work on a CUDA device, and this run has none; drop it"
            )
        if self.folder and self.manifest:
            self._check_manifest(self.folder, self.manifest)
        self._choose_drafter()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The options that decide the result. Paths among them only say where the inputs lay."""
        given, settings = self.given, {"the target": located(self._name), "method": self.method}
        for options in (given.data, given.training, self._objective):
            settings |= options.model_dump(mode="json", exclude=_INCIDENTAL)
        for name in ("data", "prompts", "warm_start"):
            settings[name] = SERVER if is_url(settings[name]) else located(settings[name])
        if is_url(settings["answers"]):
            settings["answers"] = SERVER
        return settings | {"dtype": given.device_config.dtype, "adapter": located(self._adapter)}

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Digests of the target, the data, the warm start and the draft vocabulary."""
        if self.manifest:
            inputs = target_digests(self.source, with_weights=self.source.has_weights)
            made_with = [self.manifest.stamp, self.manifest.storage]
            inputs["data"] = digest_value([*made_with, self.feature_set.content_digest])
        else:
            inputs = self.collector.inputs(self._out)
        if self.foreign:  # the layers may not be here
            inputs["embedding"] = embedding_fingerprint(self.ends)
        if self.manifest:
            self._compare_target(self.manifest, inputs)
        start = self.given.training.warm_start
        if self._saved and start != NATIVE_NAME:
            # A run that goes on in its warm start's own folder replaces that drafter as it trains.
            in_place = located(start) == str(self._out.resolve())
            inputs["warm_start"] = "its own folder" if in_place else drafter_digest(self._saved)
        if vocabulary := self.settings.get("draft_vocab"):
            inputs["draft_vocab"] = digest_file(user_path(vocabulary))
        return inputs

    @cached_property
    def feature_set(self) -> FeatureSet:
        """The one that --data names."""
        assert self.folder and self.manifest
        stored = FeatureSet(self.folder, self.manifest, self.aux_layers)
        stored.check_tokens(self.source.spec)
        return stored

    @cached_property
    def collector(self) -> Collector:
        given, answers = self.given, self.given.data.answers
        server = None
        if is_url(answers) or (self.streams and answers == "target"):
            server = self._server(answers if is_url(answers) else given.data.data)
        rows = self.dumps or (given.training.prompts if self.streams else given.data.data)
        stores = given.training.features == "stored"
        if given.training.features == "auto" and not self.foreign:
            # Where the target writes, features are free. On a CPU, making them again is too slow.
            stores = answers == "target" or self.source.device.type == "cpu"
            stores |= self.source.spec.sees_images
        local = not self.foreign
        return Collector(
            self.source, rows, given.data, self.aux_layers, stores, local, server, self.ranks
        )

    @cached_property
    def ends(self) -> EmbeddingAndHead:
        if not self.foreign:
            return self.collector.target
        ends = self.source.load_embedding_and_head()
        if self.manifest and self.manifest.ends_fingerprint != embedding_fingerprint(ends):
            raise self._other_target()
        return ends

    @property
    def fingerprint(self) -> str | None:
        """None where it would take fetching weights that the run has no other use for."""
        known = self.manifest and self.manifest.target_fingerprint
        if self.foreign and not self.source.has_weights:
            return known or None
        if known and known != self.source.fingerprint:
            raise self._other_target()
        return self.source.fingerprint

    @property
    def batch_tokens(self) -> int:
        training, each = self.given.training, 512 if self.source.device.type == "cpu" else 8192
        return (
            training.batch_tokens
            or each * training.accumulate * self.ranks.drafter_data_parallel.size
        )

    @cached_property
    def limit(self) -> int | None:
        """Of rows."""
        data, training = self.given.data, self.given.training
        if training.seconds or self.dumps or data.limit:
            return data.limit
        if not training.steps:
            return self.collector.limit
        each = _EPOCHS_FOR_STEPS * data.answer_tokens
        if data.answers == "data":  # these cost nothing to write, so each is used once
            each = round(self.collector.size(None, counting=False, least=2).tokens_per_record)
        return max(8, training.steps * self.batch_tokens // each)

    def features(self, stored: FeatureSet) -> FeatureSource:
        if not (self.dumps or self.streams):
            return (
                stored
                if stored.manifest.storage
                else Online(self.collector.target, self.aux_layers)
            )
        needs_final = not self.aux_layers or self._objective.reads_final_state
        needs_final |= bool(self._saved and self._saved.reads_final_state)
        planes = StateConverter(
            self.ends, self.aux_layers, self.given.training.final_state, needs_final
        )
        if self.aux_layers:
            log.info("These features name no layers; assuming taps %s.", list(self.aux_layers))
        if self.dumps:
            return DumpedFeatures(self.dumps, planes)
        stream = StreamedFeatures(
            self._server(self.given.data.data), planes, self.given.data.prefetch
        )
        return Shared(stream, self.ranks.context_parallel)

    def trainable(self, token_counts: Tensor, fits_engines: bool = True) -> TrainableDrafter:
        """The drafter to train. `fits_engines` is that of the checkpoint being resumed."""
        ends, method_config = self.ends, self._objective
        if not fits_engines and isinstance(method_config, Sizing):
            method_config = method_config.copying_target_attention()
        with torch.random.fork_rng(devices=[]):  # the caller's generator is left as it was
            torch.default_generator.manual_seed(self.given.data.seed)
            if self._saved:
                return self._saved.trainable(ends, self._objective)
            return method_config.trainable(self.source, ends, token_counts)

    def _choose_drafter(self) -> None:
        given, options, start = (
            self.given,
            dict(self.given.method_options),
            self.given.training.warm_start,
        )
        self._saved: DrafterCheckpoint | None = None
        self._objective: Any
        if start is None:
            if given.training.set:
                raise ForedraftError("--set changes a saved drafter; add --warm-start, or drop it")
            self.method = given.method or DEFAULT_METHOD
            self._objective = method_config_of(self.method, options)
            if (
                self.manifest
                and self.manifest.taps
                and "taps" in METHOD_CONFIGS[self.method].model_fields
            ):
                usual = self._objective.taps or self._objective.default_aux_layers(self.source)
                if "taps" not in options and not set(usual) <= set(self.manifest.taps):
                    self._objective = method_config_of(
                        self.method, options | {"taps": self.manifest.taps}
                    )
            if self.dumps or self.streams:
                self._objective = self._objective.for_unnamed_aux_layers(self.source)
            self.aux_layers = self._objective.prepare(self.source)
        else:
            # Going on with a drafter for other weights is how one is fitted to a fine-tune.
            saved = open_drafter(start, self.source, None, given.training)
            self.method, ours = identify(start, given.training)
            if not isinstance(saved, DrafterCheckpoint) or given.method not in (None, self.method):
                raise ForedraftError(
                    f"--warm-start {start} is of the method {self.method}, not "
                    f"{given.method or 'one that is trained'}; give another, or drop --method"
                )
            fields = saved.objective.model_fields
            for name in options.keys() - fields.keys():
                raise ForedraftError(f"{flag(name)} does not apply to a warm start; drop it")
            # Another trainer's states were never drawn toward the target's, and need not be.
            usual = {"ttt_start": 0.0} | ({} if ours else {"feature_loss": 0.0})
            usual = {name: value for name, value in usual.items() if name in fields}
            self._saved, self._objective = saved, saved.objective.parse(usual | options)
            self.aux_layers = saved.aux_layers
        if self.manifest and not set(self.aux_layers) <= set(self.manifest.taps):
            raise ForedraftError(
                f"{self.folder} has the taps {list(self.manifest.taps)}, and the drafter reads "
                f"{list(self.aux_layers)}; collect again with "
                f"--taps {' '.join(map(str, self.aux_layers))}"
            )

    def _check_manifest(self, folder: Path, manifest: Manifest) -> None:
        spec = self.source.spec
        widths = (spec.shape.width, spec.end_widths[1])
        if manifest.widths != widths:
            raise ForedraftError(
                f"{folder} holds another target's features: their widths are {[*manifest.widths]}, "
                f"not {[*widths]}; name {manifest.target}, or collect again"
            )
        if max(manifest.taps, default=0) > spec.layers:
            raise ForedraftError(
                f"the manifest of {folder} has the taps {list(manifest.taps)}, and {spec.name} has "
                f"{spec.layers} layers; restore it, or name the target that it was made for"
            )

    def _compare_target(self, manifest: Manifest, inputs: dict[str, str]) -> None:
        """Another fingerprint is refused. Any lesser difference may be one of precision alone."""
        fingerprint = self.source.fingerprint if self.source.has_weights else None
        if fingerprint and manifest.target_fingerprint not in (None, fingerprint):
            raise self._other_target()
        made_from, here = Identity({}, manifest.inputs), Identity({}, inputs)
        if difference := made_from.difference(here, ignored=["data"]):
            log.warning(
                "%s was made with %s, so the drafter may suit %s less well.",
                *(self.folder, difference, self.source.spec.name),
            )

    def _check_flags(self) -> None:
        given = self.given
        named: set[str] = set()
        for options in (given.data, given.training):
            named |= _changed(options)
        unfit = {"prompts", "final_state"}
        if self.streams:
            unfit = {"features", "storage", "disk_gb"}
        elif self.foreign:
            own = {"limit", "max_length", "chat_template_kwargs", "final_state"}
            unfit = _FOR_ROWS | (own if self.manifest else set())
        if self.foreign and given.parallelism.tensor_parallel > 1:
            raise ForedraftError("no target runs with this --data; use --context-parallel instead")
        for name in sorted(named & unfit):
            raise ForedraftError(f"{flag(name)} does not apply to this kind of --data; drop it")
        if self.manifest and not self.manifest.storage:
            raise ForedraftError(f"{self.folder} holds no features; make them with collect")
        if self.manifest and not self.manifest.complete:
            raise ForedraftError(f"{self.folder} is unfinished; run its collect command again")

    def _server(self, url: str | None) -> Server:
        return self.given.data.server(str(url), self._name)

    @property
    def _adapter(self) -> str | None:
        return (
            None
            if self.given.device_config.adapter is None
            else str(self.given.device_config.adapter)
        )

    def _other_target(self) -> ForedraftError:
        assert self.manifest
        return ForedraftError(
            f"{self.folder} holds another target's features: those of {self.manifest.target}, "
            f"whose weights differ from these; name that target, or collect again"
        )


def _changed(options: Options) -> set[str]:
    return set(options.model_dump(exclude_defaults=True))
