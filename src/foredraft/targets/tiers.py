"""Choosing how to run a target: the fastest tier that gives transformers' own logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.progress import ReportProgress, ignore_progress
from foredraft.distributed.group import Group
from foredraft.kernels.torch_ops import Kernels
from foredraft.targets.checkpoint import Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.gguf.weights import top_left_corners
from foredraft.targets.hf.loading import load_model
from foredraft.targets.hf.model import HFModel
from foredraft.targets.hf.paged import HFPagedTarget
from foredraft.targets.hf.sequential import HFSequentialTarget, Rollback
from foredraft.targets.interface import Target, TargetSpec, UnsupportedModel
from foredraft.targets.native import qwen3_5
from foredraft.targets.native.decoder import NativeConfig, NativeTarget, NativeWeights
from foredraft.targets.native.vision import VisionTower
from foredraft.targets.probe import Probe
from foredraft.targets.quiet import summary

# A GGUF model is probed in full precision, for which it must be widened. To keep that cheap, its
# vocabulary and its MLPs are cut down too. Neither size changes what the layers do.
_PROBED_GGUF_SIZES = {"vocab_size": 1024, "intermediate_size": 256}


class Tier(Enum):
    """The ways to run a target, fastest first.

    Each value is the tier's spelling in `--tier`, in stored settings and in messages.
    """

    NATIVE = "dense"  # our own decoder
    HF_PAGED = "hooked"  # transformers' forward, with our attention and paged KV cache
    HF_SEQUENTIAL = "opaque"  # transformers' forward and KV cache, one chain at a time

    @classmethod
    def from_flag(cls, value: str) -> Self | None:
        """The tier that `--tier` names, by its value or its own name. None for "auto"."""
        for tier in cls:
            if value in (tier.value, tier.name.lower()):
                return tier
        return None


@dataclass(kw_only=True)
class TierSelector:
    """Loads a target on one tier after another, until one passes the `Probe`."""

    config: ModelConfig
    spec: TargetSpec
    checkpoint: Checkpoint
    kernels: Kernels
    dtype: torch.dtype
    devices: Sequence[torch.device]
    adapter: Path | None
    group: Group  # the tensor-parallel group
    # If given, the target runs on these. It is still probed on `kernels`, in full precision.
    lossy_kernels: Kernels | None
    progress: ReportProgress = ignore_progress

    def select(self, forced: Tier | None) -> tuple[Target, str]:
        """The target, and a few words for the log on which tier it is and why."""
        if self.group.size > 1:
            target = self._load_tensor_parallel(forced)
            return target, f"{Tier.NATIVE.value} tier, split over {self.group.size} ranks"
        failures: dict[Tier, str] = {}
        for tier in [forced] if forced else list(Tier):
            try:
                target = self._load(tier)
            except UnsupportedModel as reason:
                failures[tier] = str(reason)
            else:
                return target, _describe_choice(target, tier, failures)
        if forced is None:
            raise self.config.refusal(failures[Tier.HF_SEQUENTIAL])
        raise ForedraftError(
            f"--tier {forced.value} cannot run {self.spec.name}, since {failures[forced]}; "
            "drop that flag"
        )

    def _load(self, tier: Tier) -> Target:
        """The target on this tier, once it has passed the probe. Else `UnsupportedModel`."""
        match tier:
            case Tier.NATIVE:
                return self._load_native()
            case Tier.HF_PAGED:
                return self._load_hf_paged()
            case Tier.HF_SEQUENTIAL:
                return self._load_hf_sequential()

    def _load_tensor_parallel(self, forced: Tier | None) -> Target:
        try:
            if forced is not None and forced is not Tier.NATIVE:
                raise UnsupportedModel(f"--tier {forced.value} was given")
            if self.spec.family in qwen3_5.FAMILIES:
                raise UnsupportedModel("its recurrent layers cannot be split over ranks")
            return self._load_native()
        except UnsupportedModel as reason:
            raise ForedraftError(
                f"--tensor-parallel needs the {Tier.NATIVE.value} tier, which cannot run "
                f"{self.spec.name} since {reason}; drop it, and spread the model with --device all"
            ) from None

    def _load_native(self) -> Target:
        is_hybrid = self.spec.family in qwen3_5.FAMILIES
        config = (qwen3_5.HybridConfig if is_hybrid else NativeConfig).read(self.config, self.spec)
        target_class = qwen3_5.HybridTarget if is_hybrid else NativeTarget
        if self.adapter:
            raise UnsupportedModel("it has an adapter")
        if len(self.devices) > 1:
            raise UnsupportedModel("it is spread over several GPUs")
        try:
            weights = NativeWeights(config, self.checkpoint.stored, self.spec.name)
        except ForedraftError as mismatch:
            if not is_hybrid:
                raise
            # Its checkpoints carry parts beside the decoder, so transformers judges one more.
            raise UnsupportedModel(str(mismatch).partition(";")[0]) from None
        kernels = self.lossy_kernels or self.kernels
        # The first few layers stand for the rest, so the HF model need not be loaded whole.
        num_probed = config.num_typical_layers
        if self.config.gguf:
            self._probe_cut_down_gguf(num_probed)
            return target_class(self.spec, weights, kernels, self.dtype, self.group, self.progress)
        # The reference model is freed here, before the target takes its memory.
        probe = self._make_probe(self._load_hf_model(self.kernels, num_probed))
        target = target_class(self.spec, weights, kernels, self.dtype, self.group, self.progress)
        if self.lossy_kernels:
            # Load the first layers again, in full precision. `windows` has an entry for each layer.
            weights.config = replace(weights.config, windows=config.windows[:num_probed])
            probe.check(target_class(self.spec, weights, self.kernels, self.dtype, self.group))
        else:
            probe.check(target.first_layers(num_probed))
        if isinstance(target, qwen3_5.HybridTarget) and self.config.sees_images:
            target.vision = VisionTower(self.config, self.checkpoint.stored, self.kernels)
        return target

    def _probe_cut_down_gguf(self, num_layers: int) -> None:
        """Probe our decoder on a widened corner of the model, before the target takes memory."""
        config = self.config.cut_down(num_hidden_layers=num_layers, **_PROBED_GGUF_SIZES)
        config.rounds_activations = False
        spec = config.spec()
        stored = top_left_corners(self.checkpoint.stored, config.skeleton())
        small = replace(
            self,
            config=config,
            spec=spec,
            checkpoint=Checkpoint(stored, None),
            progress=ignore_progress,
        )
        probe = small._make_probe(small._load_hf_model(self.kernels))
        weights = NativeWeights(NativeConfig.read(config, spec), stored, spec.name)
        kernels = self.kernels.caching_in(self.kernels.dtype)
        probe.check(NativeTarget(spec, weights, kernels, torch.float32))

    def _load_hf_paged(self) -> Target:
        hf_model, probe = self._hf_model_and_probe
        with _unsupported_on_error("its forward fails with our attention"):
            target = HFPagedTarget(hf_model)
            probe.check(target)
        if self.lossy_kernels:
            return HFPagedTarget(self._load_hf_model(self.lossy_kernels))
        return target

    def _load_hf_sequential(self) -> Target:
        """With the fastest kind of rollback that passes the probe."""
        hf_model, probe = self._hf_model_and_probe
        for rollback in Rollback:
            try:
                with _unsupported_on_error("its forward fails"):
                    target = HFSequentialTarget(hf_model, rollback)
                    probe.check(target)
                break
            except UnsupportedModel:
                if rollback is Rollback.RERUN:  # the last resort
                    raise
        if self.lossy_kernels:
            return HFSequentialTarget(self._load_hf_model(self.lossy_kernels), rollback)
        return target

    @cached_property
    def _hf_model_and_probe(self) -> tuple[HFModel, Probe]:
        """Loaded once for both HF tiers."""
        hf_model = self._load_hf_model(self.kernels)
        return hf_model, self._make_probe(hf_model)

    def _make_probe(self, hf_model: HFModel) -> Probe:
        with self._refuse_on_error():
            return Probe(hf_model)

    def _load_hf_model(self, kernels: Kernels, num_layers: int | None = None) -> HFModel:
        model = load_model(
            self.config,
            self.checkpoint,
            kernels=kernels,
            dtype=self.dtype,
            devices=self.devices,
            adapter=self.adapter,
            num_layers=num_layers,
            # A model with fewer layers is only the reference for the native tier.
            hub_kernels=self.config.hub_kernels and num_layers is None,
            progress=self.progress if num_layers is None else ignore_progress,
        )
        with self._refuse_on_error():
            return HFModel(model, self.config, self.spec, kernels, self.dtype)

    @contextmanager
    def _refuse_on_error(self) -> Iterator[None]:
        """Refuse the target if the HF model itself fails, since no tier can then be checked."""
        try:
            with _unsupported_on_error("its forward fails on plain text"):
                yield
        except UnsupportedModel as reason:
            raise self.config.refusal(str(reason)) from None


def _describe_choice(target: Target, tier: Tier, failures: dict[Tier, str]) -> str:
    chosen = f"{tier.value} tier"
    if isinstance(target, HFSequentialTarget):
        chosen += f" (one chain at a time, undone by {target.rollback.value})"
    why_not = [f"not {faster.value}, since {reason}" for faster, reason in failures.items()]
    return "; ".join([chosen, *why_not])


@contextmanager
def _unsupported_on_error(reason: str) -> Iterator[None]:
    """Turn an error from an HF model's code into `UnsupportedModel`, which rules out one tier."""
    try:
        yield
    except (UnsupportedModel, ForedraftError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a model that is run in a way it did not expect may raise anything
        raise UnsupportedModel(f"{reason} ({summary(error):.100})") from error
