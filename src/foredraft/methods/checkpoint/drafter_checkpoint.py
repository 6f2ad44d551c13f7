"""A trained drafter's files, read and checked: what decoding, training, export and doctor share."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.training.objective import Objective
from foredraft.nn import weights
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.auto_config import auto_config_error
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
ENGINES |= {"speculators": "speculators", "llamacpp": "llama.cpp"}

Contents = tuple[dict[str, Any], dict[str, Tensor]]  # of config.json and model.safetensors


@dataclass(frozen=True)
class Package:
    """What one engine needs to serve a drafter."""

    contents: Contents
    depth: int  # of the chain to draft
    trtllm: dict[str, Any] = field(default_factory=dict)  # more of its `speculative_config`
    in_target: bool = False  # the tensors replace some of the target's, and there is no config


@dataclass(frozen=True)
class Hypothesis:
    """A setting that is known to go wrong silently, with its other readings."""

    setting: str
    readings: Mapping[str, Callable[[Any], Any]]  # by description: the network, so changed
    possible: bool = True  # whether the files' own reading is


@dataclass(frozen=True)
class DrafterCheckpoint:
    files: DrafterFiles
    source: TargetSource
    config: Any  # a frozen dataclass
    stored: Mapping[str, Stored]  # by our names
    vocabulary: Tensor  # the target's id for each row of the head
    borrowed: tuple[str, ...] = ()  # heads that the files lack, and that are the target's

    objective: ClassVar[type[Objective]] = Objective
    head_tensors: ClassVar[tuple[str, ...]] = ("lm_head.weight",)  # with a row for each draft token

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return getattr(self.config, "taps", ())

    @property
    def rope(self) -> Rope | None:
        """None if it has no attention, or that of a target's layer."""
        return getattr(self.config, "rope", None)

    @property
    def reads_final_state(self) -> bool:
        """Whether training it needs the target's final state, whatever the objective."""
        return False

    @property
    def engine_method(self) -> str | None:
        """Its name in vLLM, from which the other engines' follow. None if they do not run it."""
        return None

    @property
    def trained_depth(self) -> int | None:
        """The chain length that its shape is made for: its block, heads or modules. Else None."""
        return None

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.config).encode())
        for name in sorted(self.stored)[:: len(self.stored) // 8 + 1]:
            digest.update(self.stored[name].read(slice(8)).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def skeleton(self) -> Any:
        """The model, on the meta device."""
        raise NotImplementedError

    def load(self, target: Any) -> Any:
        """Its `Drafter`."""
        raise NotImplementedError

    def trainable(self, target: EmbeddingAndHead, objective: Any) -> Any:
        """Its `TrainableDrafter`."""
        raise NotImplementedError

    def write(self, target: EmbeddingAndHead) -> Contents:
        """In our own layout."""
        raise NotImplementedError

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        raise self.unserved(engine, "no current engine runs this method")

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        """The config that the engine would make of these files, or why it would not load them."""
        return "it does not run this method"

    def standalone(self, target: EmbeddingAndHead) -> Any:
        """A model with all that it borrows inside it, and a `batched` method."""
        raise self.unserved("PyTorch", "only EAGLE-3 and DFlash stand alone")

    def differences(self, engine: str, target: EmbeddingAndHead) -> list[str]:
        """Between the engine's reading of the files and ours."""
        if isinstance(read := self.as_read_by(engine, target), str):
            return [read]
        whole = len(self.vocabulary) == target.spec.vocabulary
        if engine == "vllm" and whole and (self.vocabulary.diff() < 0).any():
            return ["it ignores the d2t of a whole vocabulary"]
        ours, theirs = _flat_settings(self.config), _flat_settings(read)
        rejected = auto_config_error(self.files.name, self.files.raw)
        return ([rejected] if rejected else []) + [
            f"it takes {key} to be {json.dumps(theirs[key])}, not {json.dumps(value)}"
            for key, value in ours.items()
            if theirs[key] != value
        ]

    def with_embedding(self, target: EmbeddingAndHead) -> Self:
        if self.config.own_embedding:
            return self
        table = target.embed(torch.arange(target.spec.vocabulary)).to("cpu", target.dtype)
        stored = {**self.stored, "embed_tokens.weight": Stored.of(Path(), "embed_tokens", table)}
        return replace(self, stored=stored).changed(own_embedding=True)

    def tidied(self, target: EmbeddingAndHead) -> Self:
        """Without a copy of the target's embedding, and with the head's rows in the ids' order."""
        ids, order = self.vocabulary.sort()
        stored = dict(self.stored)
        for name in stored.keys() & self.head_tensors:
            stored[name] = stored[name].derived(lambda rows: rows[order])
        tidy = replace(self, stored=stored, vocabulary=ids) if self.head_tensors else self
        copied = getattr(self.config, "own_embedding", False) and self.embedding_scale(target) == 1
        return tidy.changed(own_embedding=False) if copied else tidy

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        return []

    def changed(self, **settings: Any) -> Self:
        return replace(self, config=replace(self.config, **settings))

    def unserved(self, engine: str, reason: str, fix: str = "use it in foredraft") -> Exception:
        return ForedraftError(
            f"cannot export {self.files.name} for {ENGINES.get(engine, engine)}: {reason}; {fix}"
        )

    def filled(self, target: EmbeddingAndHead) -> dict[str, Stored]:
        """Exactly the model's tensors. Only a doctor's reading can lack a norm, which is then 1."""
        stored = dict(self.stored)
        if self.borrowed:
            head = target.head(self.vocabulary).weight.to("cpu", target.dtype)
            stored |= {name: Stored.of(Path(), name, head) for name in self.borrowed}
        return {
            name: stored.get(name) or Stored.of(Path(), name, torch.ones(like.shape))
            for name, like in weights.checkpoint_tensors(self.skeleton()).items()
        }

    def tensors(self, target: EmbeddingAndHead) -> dict[str, Tensor]:
        return {name: each.read().clone() for name, each in self.filled(target).items()}

    def for_decoding(self, target: EmbeddingAndHead) -> Any:
        kernels = target.kernels if self.source.quantize == "none" else target.kernels.in_8_bits()
        weights.load(model := self.skeleton(), self.filled(target), kernels)
        return model

    def as_module(self, target: EmbeddingAndHead) -> Any:
        return weights.fill(self.skeleton(), self.filled(target), target.kernels.device)

    def embedding_scale(self, target: EmbeddingAndHead) -> float | None:
        """Of its own embedding, if that is a multiple of the target's. It is 1 if it has none."""
        own = self.stored.get("embed_tokens.weight")
        if own is None or not self.config.own_embedding:
            return 1.0
        if own.shape[1] != target.spec.end_widths[0]:
            return None
        scale = 1.0
        for start in range(0, own.shape[0], 8192):
            ours = own.read(slice(start, start + 8192)).float()
            theirs = target.embed(torch.arange(start, start + len(ours))).float().cpu()
            scale = scale if start else float(ours.norm() / theirs.norm())
            if not ours.allclose(scale * theirs, rtol=2**-7, atol=1e-6):
                return None
        return 1.0 if abs(scale - 1) < 2**-7 else scale


def _flat_settings(config: Any) -> dict[str, Any]:
    """A drafter's config by field name, with the fields of its shape and its RoPE among them."""
    settings = dict(vars(config))
    for section in ("shape", "rope"):
        if section in settings:
            settings |= vars(settings.pop(section))
    return settings
