"""Choosing how to run a target: the fastest tier that gives transformers' own logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from foredraft.core.errors import ForedraftError
from foredraft.distributed.group import Group
from foredraft.kernels.torch_ops import Kernels
from foredraft.targets.checkpoint import Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.loading import load_model
from foredraft.targets.hf.model import HFModel
from foredraft.targets.hf.paged import HFPagedTarget
from foredraft.targets.hf.sequential import HFSequentialTarget, Rollback
from foredraft.targets.interface import Target, TargetSpec, UnsupportedModel
from foredraft.targets.native.decoder import NativeConfig, NativeTarget, NativeWeights
from foredraft.targets.probe import Probe
from foredraft.targets.quiet import summary

# The dense layers are all alike, so these stand for the rest, and no second model is loaded whole.
_CHECKED_LAYERS = 2


@dataclass
class Tiers:
    config: ModelConfig
    spec: TargetSpec
    checkpoint: Checkpoint
    kernels: Kernels
    dtype: torch.dtype
    devices: Sequence[torch.device]
    adapter: Path | None
    group: Group
    rounded: Kernels | None  # if given, the tier that passes the check is loaded again on these
    hub_kernels: bool

    def choose(self, wanted: str) -> tuple[Target, str]:
        """The target, and a few words on which tier it is and why."""
        builders = {"dense": self._dense, "hooked": self._hooked, "opaque": self._opaque}
        reasons: dict[str, str] = {}
        if self.group.size > 1:
            return self._sharded(wanted), f"dense tier, split over {self.group.size} ranks"
        for tier in builders if wanted == "auto" else [wanted]:
            try:
                target, detail = builders[tier]()
            except UnsupportedModel as reason:
                reasons[tier] = str(reason)
                continue
            whys = [f"not {name}, since {reason}" for name, reason in reasons.items()]
            return target, "; ".join([f"{tier} tier{detail}", *whys])
        if wanted == "auto":
            raise self.config.refusal(reasons["opaque"])
        raise ForedraftError(
            f"--tier {wanted} cannot run {self.spec.name}, since {reasons[wanted]}; drop that flag"
        )

    def _sharded(self, wanted: str) -> Target:
        try:
            if wanted not in ("auto", "dense"):
                raise UnsupportedModel(f"--tier {wanted} was given")
            return self._dense()[0]
        except UnsupportedModel as reason:
            raise ForedraftError(
                f"--tensor-parallel needs the dense tier, which cannot run {self.spec.name} since "
                f"{reason}; drop it, and spread the model with --device all"
            ) from None

    def _dense(self) -> tuple[Target, str]:
        config = NativeConfig.read(self.config, self.spec)
        if self.adapter or len(self.devices) > 1:
            raise UnsupportedModel(
                "it has an adapter" if self.adapter else "it is spread over several GPUs"
            )
        weights = NativeWeights(config, self.checkpoint.stored, self.spec.name)
        layers = min(_CHECKED_LAYERS, self.spec.layers)
        probe = self._probed(layers)[1]
        target = NativeTarget(
            self.spec, weights, self.rounded or self.kernels, self.dtype, self.group
        )
        if self.rounded:
            weights.config = replace(weights.config, windows=config.windows[:layers])
            probe.check(NativeTarget(self.spec, weights, self.kernels, self.dtype, self.group))
        else:
            probe.check(target.first_layers(layers))
        return target, ""

    def _hooked(self) -> tuple[Target, str]:
        hf_model, probe = self._hf_model
        with _ruling_out("its forward fails with our attention"):
            probe.check(target := HFPagedTarget(hf_model))
        return HFPagedTarget(self._load_hf_model(self.rounded)) if self.rounded else target, ""

    def _opaque(self) -> tuple[Target, str]:
        hf_model, probe = self._hf_model
        for rollback in Rollback:
            try:
                with _ruling_out("its forward fails"):
                    probe.check(target := HFSequentialTarget(hf_model, rollback))
                break
            except UnsupportedModel:
                if rollback is Rollback.RERUN:
                    raise
        target = (
            HFSequentialTarget(self._load_hf_model(self.rounded), rollback)
            if self.rounded
            else target
        )
        return target, f" (one chain at a time, undone by {rollback.value})"

    @cached_property
    def _hf_model(self) -> tuple[HFModel, Probe]:
        return self._probed()

    def _probed(self, layers: int | None = None) -> tuple[HFModel, Probe]:
        hf_model = self._load_hf_model(self.kernels, layers)
        with self._refusing():
            return hf_model, Probe(hf_model)

    def _load_hf_model(self, kernels: Kernels, layers: int | None = None) -> HFModel:
        model = load_model(
            self.config,
            self.checkpoint,
            kernels,
            self.dtype,
            self.devices,
            self.adapter,
            layers,
            # A model with fewer layers is only the reference for the dense tier.
            hub_kernels=self.hub_kernels and layers is None,
        )
        with self._refusing():
            return HFModel(model, self.config, self.spec, kernels, self.dtype)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with _ruling_out("its forward fails on plain text"):
                yield
        except UnsupportedModel as reason:  # with no reference, no tier can be admitted
            raise self.config.refusal(str(reason)) from None


@contextmanager
def _ruling_out(reason: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedModel, ForedraftError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # another's model, run in a way that it did not expect
        raise UnsupportedModel(f"{reason} ({summary(error):.100})") from error
