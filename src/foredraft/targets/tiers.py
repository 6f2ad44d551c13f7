"""Choosing how to run a target: the fastest tier that gives transformers' own logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.team import Team
from foredraft.kernels.twin import Kernels
from foredraft.targets.checkpoint import Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.dense import DenseConfig, DenseTarget, DenseWeights
from foredraft.targets.hooked import HookedTarget
from foredraft.targets.interface import Target, TargetSpec, Unfit
from foredraft.targets.loading import load_model
from foredraft.targets.opaque import OpaqueTarget, Rollback
from foredraft.targets.probe import Probe
from foredraft.targets.quiet import summary
from foredraft.targets.stock import Stock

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
    team: Team
    rounded: Kernels | None  # if given, the tier that passes the check is loaded again on these
    hub_kernels: bool

    def choose(self, wanted: str) -> tuple[Target, str]:
        """The target, and a few words on which tier it is and why."""
        builders = {"dense": self._dense, "hooked": self._hooked, "opaque": self._opaque}
        reasons: dict[str, str] = {}
        if self.team.size > 1:
            return self._sharded(wanted), f"dense tier, split over {self.team.size} ranks"
        for tier in builders if wanted == "auto" else [wanted]:
            try:
                target, detail = builders[tier]()
            except Unfit as reason:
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
                raise Unfit(f"--tier {wanted} was given")
            return self._dense()[0]
        except Unfit as reason:
            raise ForedraftError(
                f"--tensor-parallel needs the dense tier, which cannot run {self.spec.name} since "
                f"{reason}; drop it, and spread the model with --device all"
            ) from None

    def _dense(self) -> tuple[Target, str]:
        config = DenseConfig.read(self.config, self.spec)
        if self.adapter or len(self.devices) > 1:
            raise Unfit("it has an adapter" if self.adapter else "it is spread over several GPUs")
        weights = DenseWeights(config, self.checkpoint.stored, self.spec.name)
        layers = min(_CHECKED_LAYERS, self.spec.layers)
        probe = self._probed(layers)[1]
        target = DenseTarget(
            self.spec, weights, self.rounded or self.kernels, self.dtype, self.team
        )
        if self.rounded:
            weights.config = replace(weights.config, windows=config.windows[:layers])
            probe.check(DenseTarget(self.spec, weights, self.kernels, self.dtype, self.team))
        else:
            probe.check(target.first_layers(layers))
        return target, ""

    def _hooked(self) -> tuple[Target, str]:
        stock, probe = self._stock
        with _ruling_out("its forward fails with our attention"):
            probe.check(target := HookedTarget(stock))
        return HookedTarget(self._load_stock(self.rounded)) if self.rounded else target, ""

    def _opaque(self) -> tuple[Target, str]:
        stock, probe = self._stock
        for rollback in Rollback:
            try:
                with _ruling_out("its forward fails"):
                    probe.check(target := OpaqueTarget(stock, rollback))
                break
            except Unfit:
                if rollback is Rollback.RERUN:
                    raise
        target = OpaqueTarget(self._load_stock(self.rounded), rollback) if self.rounded else target
        return target, f" (one chain at a time, undone by {rollback.value})"

    @cached_property
    def _stock(self) -> tuple[Stock, Probe]:
        return self._probed()

    def _probed(self, layers: int | None = None) -> tuple[Stock, Probe]:
        stock = self._load_stock(self.kernels, layers)
        with self._refusing():
            return stock, Probe(stock)

    def _load_stock(self, kernels: Kernels, layers: int | None = None) -> Stock:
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
            return Stock(model, self.config, self.spec, kernels, self.dtype)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with _ruling_out("its forward fails on plain text"):
                yield
        except Unfit as reason:  # with no reference, no tier can be admitted
            raise self.config.refusal(str(reason)) from None


@contextmanager
def _ruling_out(reason: str) -> Iterator[None]:
    try:
        yield
    except (Unfit, ForedraftError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # another's model, run in a way that it did not expect
        raise Unfit(f"{reason} ({summary(error):.100})") from error
