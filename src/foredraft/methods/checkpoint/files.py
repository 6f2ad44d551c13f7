"""A drafter's config and tensors as they lie, whichever tool wrote them."""

import copy
import itertools
import logging
import re
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic import field_validator
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, read_json, user_path
from foredraft.core.options import Options
from foredraft.nn import weights
from foredraft.nn.weights import Stored

log = logging.getLogger(__name__)

CONFIG = "config.json"
_WRAPPER = re.compile(r"^((model|draft_model|(eagle|dflash)_module)\.)+")
_MEGATRON_FILES = ("latest_checkpointed_iteration.txt", "iter_[0-9]*", "*.distcp", "mp_rank_*")
_TRAINER_FILES = re.compile(r"^train(er|ing)?[_.]|optim|schedul|rng_state|random_state|scaler")
# These hold the weights only where nothing else does.
_DOUBTFUL_FILES = re.compile("train|optim|schedul|rng|scaler|state")
# Sections that repeat top-level settings, and win over them.
_SECTIONS = ("dflash_config", "rope_parameters", "rope_scaling", "eagle_config")
_TWO_MEANINGS = "eagle_aux_hidden_state_layer_ids"  # numbered otherwise in its section


class Overrides(Options):
    """Changes to a drafter's config."""

    set: tuple[str, ...] = ()
    """KEY=VALUE, such as rope_theta=10000 or 'taps=[2,15,27]', in place of the drafter's own."""

    @field_validator("set", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            flow: dict[str, Any] = {"default_flow_style": True}
            return [f"{key}={yaml.safe_dump([v], **flow)[1:-2]}" for key, v in value.items()]
        return (value,) if isinstance(value, str) else value


class DrafterFiles:
    def __init__(
        self,
        name: str | Path,
        overrides: Collection[str] = (),
        strict: bool = True,
        raw: dict[str, Any] | None = None,
    ) -> None:
        """Unless `strict`, faults that an engine would load anyway are kept in `complaints`."""
        self.name, self.strict = str(name), strict
        self.complaints: dict[str, str] = {}  # by the setting that each concerns
        self.assumptions: list[str] = []
        self.quiet = False  # whether assumptions go unsaid
        self.raw = self._read() if raw is None else raw
        for pair in overrides:
            _override(self.raw, pair)
        # speculators keeps the layers' sizes in a section of their own.
        layer = self.raw.get("transformer_layer_config")
        given = {key: value for key, value in self.raw.items() if value is not None}
        self.config: dict[str, Any] = {**layer, **given} if isinstance(layer, dict) else self.raw
        self.speculator = self.raw.get("speculators_model_type")
        self.kind = f"{self.raw.get('architectures')} {self.speculator or ''}"

    def assume(self, text: str, notable: bool = True) -> None:
        self.assumptions.append(text)
        level = logging.DEBUG if self.quiet else logging.WARNING if notable else logging.INFO
        log.log(level, "Drafter %s: %s.", self.name, text)

    def complain(self, setting: str, cause: str, fatal: bool = True) -> None:
        self.complaints.setdefault(setting, f"it {cause}")
        if self.strict and fatal:
            raise ForedraftError(f"drafter {self.name} {cause}; run `foredraft doctor` on it")
        if self.strict:
            log.warning(
                "Drafter %s %s; `foredraft doctor` can tell which is right.", self.name, cause
            )

    def refuse(self, variant: str) -> ForedraftError:
        return ForedraftError(
            f"drafter {self.name} is {variant}, which is not supported; "
            "train an EAGLE-3 or DFlash drafter with `foredraft train`"
        )

    @cached_property
    def config_only(self) -> bool:
        path = user_path(self.name)
        return path.is_file() or (path.is_dir() and [*path.iterdir()] == [path / CONFIG])

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """By their names without the prefix of any module that wrapped the drafter."""
        found = {} if self.config_only else self._open()
        if any(re.search(r"\.linear_(qkv|fc1)\.", key) for key in found):
            raise self._megatron()
        return {_WRAPPER.sub("", key): tensor for key, tensor in found.items()}

    def has(self, file: str) -> bool:
        return not self.config_only and (locate(self.name, [file], "drafter") / file).exists()

    def checked(
        self, model: nn.Module, stored: Mapping[str, Stored], extra: Collection[str] = ()
    ) -> dict[str, Stored]:
        """Every tensor accounted for. For a config alone, random ones."""
        if not self.config_only:
            weights.check(model, stored, f"drafter {self.name}", extra)
            return dict(stored)
        self.assume("it has no weights, so it gets random ones, which serve only for timing")
        named = self.config.get("torch_dtype") or self.config.get("dtype")
        dtype = getattr(torch, named if named in ("float16", "float32") else "bfloat16")
        return {
            key: Stored(Path(self.name), key, tuple(t.shape), dtype, partial(_random, t, dtype, n))
            for n, (key, t) in enumerate(weights.checkpoint_tensors(model).items())
        }

    def _read(self) -> dict[str, Any]:
        path = user_path(self.name)
        if path.is_file() and path.suffix.lower() == ".json":
            return read_json(path)
        folder = locate(self.name, [CONFIG, _MEGATRON_FILES[0]], "drafter")
        if any(any(folder.glob(pattern)) for pattern in _MEGATRON_FILES):
            raise self._megatron()
        return read_json(folder / CONFIG)

    def _open(self) -> dict[str, Stored]:
        if weights.has_weights(self.name, "drafter"):
            return weights.open_weights(self.name, "drafter")
        patterns = "*.safetensors", "*.pt", "*.bin", "*.pth"
        for skipped, pattern in itertools.product((_DOUBTFUL_FILES, _TRAINER_FILES), patterns):
            files = sorted(locate(self.name, [pattern], "drafter").glob(pattern))
            found: dict[str, Stored] = {}
            for file in (file for file in files if not skipped.search(file.name)):
                for tensor in weights.open_file(file):
                    if (first := found.setdefault(tensor.name or file.stem, tensor)) is not tensor:
                        raise ForedraftError(
                            f"drafter {self.name} has {tensor.name} in both {first.file.name} and "
                            f"{file.name}; move one of them away"
                        )
            if found:
                return found
        raise ForedraftError(
            f"drafter {self.name} has no {weights.SINGLE}; restore it, or name its {CONFIG} to "
            "time random weights"
        )

    def _megatron(self) -> ForedraftError:
        return ForedraftError(
            f"drafter {self.name} is a Megatron checkpoint, which is not supported; "
            "export it to Hugging Face's layout with the tool that trained it"
        )


def _random(like: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    if like.ndim == 1:
        return torch.ones(like.shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator).mul_(like.shape[-1] ** -0.5).to(dtype)


def _override(config: dict[str, Any], pair: str) -> None:
    """A dotted key names one place. A plain one is also set wherever the config repeats it."""
    key, equals, text = pair.partition("=")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        equals = ""
    if not equals or not key.strip():
        raise ForedraftError(f"--set {pair} is not KEY=VALUE; write it as in rope_theta=10000")
    *parents, last = key.strip().split(".")
    if isinstance(layer := config.get("transformer_layer_config"), dict) and not parents:
        _override(layer, pair)
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    config[last] = value
    for section in map(config.get, () if parents or last == _TWO_MEANINGS else _SECTIONS):
        if isinstance(section, dict) and last in section:
            section[last] = copy.deepcopy(value)
