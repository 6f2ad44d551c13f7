"""A trained drafter's checkpoint, which decoding, training, export and doctor all start from."""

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
from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.training.objective import Objective
from foredraft.nn import weights
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.auto_config import auto_config_error
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

# The values of `export --to`, and each engine's name in messages.
ENGINES = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "trtllm": "TensorRT-LLM",
    "speculators": "speculators",
    "llamacpp": "llama.cpp",
}

# The contents of config.json and of model.safetensors.
Contents = tuple[dict[str, Any], dict[str, Tensor]]

# A fingerprint reads the first rows of a few tensors. KV transfer bytes depend on both numbers.
_FINGERPRINT_TENSORS = 8
_FINGERPRINT_ROWS = 8
_EMBEDDING_CHUNK_ROWS = 8192  # compared at a time, so that no whole table is held in fp32
_BFLOAT16_RTOL = 2**-7  # the relative spacing of bfloat16 values


@dataclass(frozen=True)
class Package:
    """What one serving engine needs in order to run a drafter."""

    contents: Contents
    depth: int  # the length of the chain that the engine should draft
    trtllm: dict[str, Any] = field(default_factory=dict)  # extra keys for its `speculative_config`
    in_target: bool = False  # the tensors replace some of the target's, and there is no config


@dataclass(frozen=True)
class Hypothesis:
    """A setting that may be wrong without causing any error, and other values for `doctor` to try.

    A reading is a function from a checkpoint to a copy of it that has one of those values.
    """

    setting: str
    readings: Mapping[str, Callable[[Any], Any]]  # by description
    possible: bool = True  # false if the value in the files is invalid, so another must be right


@dataclass(frozen=True)
class DrafterCheckpoint:
    """A trained drafter's config and tensors, checked against a target. Tensors are read on use.

    Each method has a subclass, which must define `skeleton`, `load`, `trainable` and `write`. It
    may define `package` and `as_read_by` for export, and `hypotheses` for `doctor`.
    """

    files: DrafterFiles
    source: TargetSource
    config: Any  # the method's frozen dataclass
    stored: Mapping[str, Stored]  # by the names that our model gives its tensors
    vocabulary: Tensor  # [Vd]: the target's token id for each row of the head
    borrowed: tuple[str, ...] = ()  # names of heads that the files lack, and the target supplies

    objective: ClassVar[type[Objective]] = Objective  # the options that a warm start takes
    # The tensors that have a row for each token of the draft vocabulary.
    head_tensors: ClassVar[tuple[str, ...]] = ("lm_head.weight",)

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target layers whose inputs it reads."""
        return getattr(self.config, "taps", ())

    @property
    def rope(self) -> Rope | None:
        """Its RoPE. None if it has no attention, or uses that of a target's layer."""
        return getattr(self.config, "rope", None)

    @property
    def reads_final_state(self) -> bool:
        """Whether training it needs the target's final hidden state, whatever the objective."""
        return False

    @property
    def engine_method(self) -> str | None:
        """Its name in vLLM, from which the other engines' follow. None if they do not run it."""
        return None

    @property
    def trained_depth(self) -> int | None:
        """The chain length that its block, heads or modules are made for. None if it has none."""
        return None

    @property
    def fingerprint(self) -> str:
        """A digest of the config and of a sample of the weights, which tells drafters apart."""
        digest = hashlib.sha256(repr(self.config).encode())
        stride = len(self.stored) // _FINGERPRINT_TENSORS + 1
        for name in sorted(self.stored)[::stride]:
            rows = self.stored[name].read(slice(_FINGERPRINT_ROWS))
            digest.update(rows.float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def skeleton(self) -> Any:
        """Its `nn.Module` on the meta device, with no weights."""
        raise NotImplementedError

    def load(self, target: Any) -> Any:
        """Load it for decoding, as a `Drafter`."""
        raise NotImplementedError

    def trainable(self, target: EmbeddingAndHead, objective: Any) -> Any:
        """Load it for training, as a `TrainableDrafter`."""
        raise NotImplementedError

    def check_trainable(self) -> None:
        """Raise now what `trainable` would raise, so that a run writes no data in vain."""

    def write(self, target: EmbeddingAndHead) -> Contents:
        """Its config and tensors in foredraft's own layout."""
        raise NotImplementedError

    def package(self, engine: str, target: EmbeddingAndHead) -> Package:
        """Its config and tensors in the layout that one of `ENGINES` loads."""
        raise self.unserved(engine, "no current engine runs this method")

    def as_gguf(self, target: EmbeddingAndHead) -> GgufContents | None:
        """Its GGUF file for llama.cpp. None leaves that to llama.cpp's own converter."""
        return None

    def as_read_by(self, engine: str, target: EmbeddingAndHead) -> Any:
        """The config that the engine would make of these files, or why it would not load them."""
        return "it does not run this method"

    def standalone(self, target: EmbeddingAndHead) -> Any:
        """A module that holds all that it borrows from the target, and has a `batched` method."""
        raise self.unserved("PyTorch", "only EAGLE-3 and DFlash stand alone")

    def differences(self, engine: str, target: EmbeddingAndHead) -> list[str]:
        """A clause for each way in which the engine would read these files unlike us."""
        engine_config = self.as_read_by(engine, target)
        if isinstance(engine_config, str):
            return [engine_config]
        has_whole_vocabulary = len(self.vocabulary) == target.spec.vocabulary
        if engine == "vllm" and has_whole_vocabulary and (self.vocabulary.diff() < 0).any():
            return ["it ignores the d2t of a whole vocabulary"]

        differences = []
        rejection = auto_config_error(self.files.name, self.files.raw)
        if rejection:
            differences.append(rejection)
        theirs = _flat_settings(engine_config)
        for key, ours in _flat_settings(self.config).items():
            if theirs[key] != ours:
                differences.append(
                    f"it takes {key} to be {json.dumps(theirs[key])}, not {json.dumps(ours)}"
                )
        return differences

    def with_embedding(self, target: EmbeddingAndHead) -> Self:
        """This checkpoint with a copy of the target's embedding, unless it has its own."""
        if self.config.own_embedding:
            return self
        table = target.embed(torch.arange(target.spec.vocabulary)).to("cpu", target.dtype)
        stored = {**self.stored, "embed_tokens.weight": Stored.of(Path(), "embed_tokens", table)}
        return replace(self, stored=stored).changed(own_embedding=True)

    def tidied(self, target: EmbeddingAndHead) -> Self:
        """This checkpoint with its head sorted by token id, and no copy of the target's embedding.

        It computes the same function.
        """
        tidy = self
        if self.head_tensors:
            ids, order = self.vocabulary.sort()
            stored = dict(self.stored)
            for name in stored.keys() & self.head_tensors:
                stored[name] = stored[name].derived(lambda rows: rows[order])
            tidy = replace(self, stored=stored, vocabulary=ids)
        if getattr(self.config, "own_embedding", False) and self.embedding_scale(target) == 1:
            tidy = tidy.changed(own_embedding=False)
        return tidy

    def hypotheses(self, target: EmbeddingAndHead) -> list[Hypothesis]:
        """The settings for which `doctor` should try other values."""
        return []

    def changed(self, **settings: Any) -> Self:
        """A copy with these fields of the config replaced."""
        return replace(self, config=replace(self.config, **settings))

    def unserved(self, engine: str, reason: str, fix: str = "use it in foredraft") -> Exception:
        """The error to raise when it cannot be exported for an engine."""
        return ForedraftError(
            f"cannot export {self.files.name} for {ENGINES.get(engine, engine)}: {reason}; {fix}"
        )

    def filled(self, target: EmbeddingAndHead) -> dict[str, Stored]:
        """Exactly the tensors that the model has, with the borrowed heads among them."""
        available = dict(self.stored)
        if self.borrowed:
            head = target.head(self.vocabulary).weight.to("cpu", target.dtype)
            for name in self.borrowed:
                available[name] = Stored.of(Path(), name, head)
        filled = {}
        for name, placeholder in weights.checkpoint_tensors(self.skeleton()).items():
            if name in available:
                filled[name] = available[name]
            else:  # only a norm that one of doctor's readings switched on can be missing
                filled[name] = Stored.of(Path(), name, torch.ones(placeholder.shape))
        return filled

    def tensors(self, target: EmbeddingAndHead) -> dict[str, Tensor]:
        """Read all of the model's tensors into memory."""
        return {name: stored.read().clone() for name, stored in self.filled(target).items()}

    def for_decoding(self, target: EmbeddingAndHead) -> Any:
        """The model, with its weights packed for the target's kernels and quantized if asked."""
        kernels = target.kernels
        if self.source.drafter_bits:
            kernels = kernels.quantizing(self.source.drafter_bits)
        model = self.skeleton()
        weights.load(model, self.filled(target), kernels)
        return model

    def as_module(self, target: EmbeddingAndHead) -> Any:
        """The model, with ordinary PyTorch parameters on the target's device."""
        return weights.fill(self.skeleton(), self.filled(target), target.kernels.device)

    def embedding_scale(self, target: EmbeddingAndHead) -> float | None:
        """The factor by which its embedding is a multiple of the target's, or None if it is not.

        A drafter without an embedding reads the target's, so its factor is 1.
        """
        embedding = self.stored.get("embed_tokens.weight")
        if embedding is None or not self.config.own_embedding:
            return 1.0
        if embedding.shape[1] != target.spec.end_widths[0]:
            return None
        scale = 1.0
        for start in range(0, embedding.shape[0], _EMBEDDING_CHUNK_ROWS):
            ours = embedding.read(slice(start, start + _EMBEDDING_CHUNK_ROWS)).float()
            theirs = target.embed(torch.arange(start, start + len(ours))).float().cpu()
            if start == 0:
                scale = float(ours.norm() / theirs.norm())
            if not ours.allclose(scale * theirs, rtol=_BFLOAT16_RTOL, atol=1e-6):
                return None
        return 1.0 if abs(scale - 1) < _BFLOAT16_RTOL else scale


def _flat_settings(config: Any) -> dict[str, Any]:
    """A drafter's config by field name, with the fields of its shape and its RoPE among them."""
    settings = dict(vars(config))
    for section in ("shape", "rope"):
        if section in settings:
            settings |= vars(settings.pop(section))
    return settings
