"""Opening a drafter's config and tensors, whichever tool wrote them and for whichever method."""

import copy
import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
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
from foredraft.targets.gguf.find import find_gguf

log = logging.getLogger(__name__)

CONFIG = "config.json"
_MISTRAL_CONFIG = "params.json"  # in its place, in Mistral's own layout
# A GGUF drafter is an ordinary language model, which is opened as a target is.
_GGUF_CONFIG = {"model_type": "gguf"}

# Trainers save a drafter from inside modules of these names, which then prefix its tensors' names.
_WRAPPER_PREFIX = re.compile(r"^((model|draft_model|(eagle|dflash)_module)\.)+")
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_MEGATRON_FILES = (_MEGATRON_TRACKER, "iter_[0-9]*", "*.distcp", "mp_rank_*")
_MEGATRON_TENSOR = re.compile(r"\.linear_(qkv|fc1)\.")

_WEIGHT_PATTERNS = ("*.safetensors", "*.pt", "*.bin", "*.pth")  # in order of preference
# Files with these names hold a trainer's state, and never the weights.
_TRAINER_FILES = re.compile(r"^train(er|ing)?[_.]|optim|schedul|rng_state|random_state|scaler")
# Files with these names probably do, so they are read only if no other file holds any tensor.
_LIKELY_TRAINER_FILES = re.compile("train|optim|schedul|rng|scaler|state")

# speculators keeps the layers' sizes in this section of the config.
_LAYER_SECTION = "transformer_layer_config"
# Sections that repeat top-level settings, and take precedence over them.
_OVERRIDING_SECTIONS = ("dflash_config", "rope_parameters", "rope_scaling", "eagle_config")
# This key numbers layers differently in its section than at the top level.
_KEY_WITH_TWO_MEANINGS = "eagle_aux_hidden_state_layer_ids"


class Overrides(Options):
    """Changes to a drafter's config."""

    set: tuple[str, ...] = ()
    """KEY=VALUE, such as rope_theta=10000 or 'taps=[2,15,27]', in place of the drafter's own."""

    @field_validator("set", mode="before")
    @classmethod
    def _as_pairs(cls, given: Any) -> Any:
        """From Python, a mapping or a single pair is accepted too."""
        if isinstance(given, Mapping):
            return [f"{key}={_as_yaml(value)}" for key, value in given.items()]
        if isinstance(given, str):
            return (given,)
        return given


class DrafterFiles:
    """A drafter's config and the headers of its tensors, and the faults found in reading them.

    `name` is a folder, a hub id, a config file or a GGUF model. `overrides` are the KEY=VALUE pairs
    of `--set`. `raw` is a config to use in place of the file's. `doctor` turns `strict` off, and
    then faults that an engine would load anyway raise no error, and are only kept in `complaints`.
    """

    def __init__(
        self,
        name: str | Path,
        overrides: Collection[str] = (),
        strict: bool = True,
        raw: dict[str, Any] | None = None,
    ) -> None:
        self.name = str(name)
        self.strict = strict
        self.complaints: dict[str, str] = {}  # faults, by the setting that each concerns
        self.assumptions: list[str] = []  # what was assumed where the files do not say
        self.quiet = False  # whether assumptions are logged only at the debug level
        self.raw = self._read_config() if raw is None else raw  # config.json, with the overrides
        for pair in overrides:
            _override(self.raw, pair)
        self.config = _with_layer_section(self.raw)
        # The method's name if the files have the speculators library's layout, and else None.
        self.speculator = self.raw.get("speculators_model_type")
        # All that the config says of its type, as one string for methods to search.
        self.kind = f"{self.raw.get('architectures')} {self.speculator or ''}"

    def assume(self, text: str, notable: bool = True) -> None:
        """Record and log an assumption about the files. A notable one is logged as a warning."""
        self.assumptions.append(text)
        if self.quiet:
            level = logging.DEBUG
        elif notable:
            level = logging.WARNING
        else:
            level = logging.INFO
        log.log(level, "Drafter %s: %s.", self.name, text)

    def complain(self, setting: str, cause: str, fatal: bool = True) -> None:
        """Record a fault. If the files are strict, also raise an error, or warn if it is not fatal.

        `cause` completes the sentence "The drafter ...".
        """
        self.complaints.setdefault(setting, f"it {cause}")
        if not self.strict:
            return
        if fatal:
            raise ForedraftError(f"drafter {self.name} {cause}; run `foredraft doctor` on it")
        log.warning("Drafter %s %s; `foredraft doctor` can tell which is right.", self.name, cause)

    def refuse(self, variant: str) -> ForedraftError:
        """The error for a kind of drafter that is recognized but not implemented."""
        return ForedraftError(
            f"drafter {self.name} is {variant}, which is not supported; "
            "train an EAGLE-3 or DFlash drafter with `foredraft train`"
        )

    @cached_property
    def config_only(self) -> bool:
        """Whether `name` is a config file, or a folder with nothing else in it."""
        path = user_path(self.name)
        if path.is_dir():
            return list(path.iterdir()) == [path / CONFIG]
        return path.is_file() and self.raw != _GGUF_CONFIG

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """The tensors by name, without the prefix of any module that wrapped the drafter."""
        if self.config_only or self.raw == _GGUF_CONFIG:
            return {}
        tensors = self._open_weights()
        if any(_MEGATRON_TENSOR.search(name) for name in tensors):
            raise self._megatron_error()
        return {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in tensors.items()}

    def has(self, file: str) -> bool:
        """Whether the drafter's folder or hub repository has a file of this name."""
        if self.config_only:
            return False
        return (locate(self.name, [file], "drafter") / file).exists()

    def checked(
        self, model: nn.Module, stored: Mapping[str, Stored], extra: Collection[str] = ()
    ) -> dict[str, Stored]:
        """Return `stored` if it has exactly the model's tensors, apart from those in `extra`.

        For a config with no weights, return random tensors.
        """
        if not self.config_only:
            weights.check(model, stored, f"drafter {self.name}", extra)
            return dict(stored)
        self.assume("it has no weights, so it gets random ones, which serve only for timing")
        dtype_name = self.config.get("torch_dtype") or self.config.get("dtype")
        if dtype_name not in ("float16", "float32"):
            dtype_name = "bfloat16"
        dtype = getattr(torch, dtype_name)
        tensors = {}
        for seed, (name, placeholder) in enumerate(weights.checkpoint_tensors(model).items()):
            shape = tuple(placeholder.shape)
            make = partial(_random_weight, shape, dtype, seed)
            tensors[name] = Stored(Path(self.name), name, shape, dtype, make)
        return tensors

    def _read_config(self) -> dict[str, Any]:
        path = user_path(self.name)
        if path.is_file() and path.suffix.lower() == ".json":
            return read_json(path)
        if find_gguf(self.name, "drafter"):
            return dict(_GGUF_CONFIG)
        folder = locate(self.name, [CONFIG, _MISTRAL_CONFIG, _MEGATRON_TRACKER], "drafter")
        for pattern in _MEGATRON_FILES:
            if any(folder.glob(pattern)):
                raise self._megatron_error()
        if (folder / _MISTRAL_CONFIG).exists() and not (folder / CONFIG).exists():
            return read_json(folder / _MISTRAL_CONFIG)
        return read_json(folder / CONFIG)

    def _open_weights(self) -> dict[str, Stored]:
        """Open the weights under transformers' file names, or else under any likely name."""
        if weights.has_weights(self.name, "drafter"):
            return weights.open_weights(self.name, "drafter")
        for skipped in (_LIKELY_TRAINER_FILES, _TRAINER_FILES):
            for pattern in _WEIGHT_PATTERNS:
                files = sorted(locate(self.name, [pattern], "drafter").glob(pattern))
                tensors = self._open_files(
                    [file for file in files if not skipped.search(file.name)]
                )
                if tensors:
                    return tensors
        raise ForedraftError(
            f"drafter {self.name} has no {weights.SINGLE}; restore it, or name its {CONFIG} to "
            "time random weights"
        )

    def _open_files(self, files: list[Path]) -> dict[str, Stored]:
        """The tensors of all these files. A file that is one bare tensor gives it its name."""
        tensors: dict[str, Stored] = {}
        for file in files:
            for tensor in weights.open_file(file):
                name = tensor.name or file.stem
                if name in tensors:
                    raise ForedraftError(
                        f"drafter {self.name} has {tensor.name} in both {tensors[name].file.name} "
                        f"and {file.name}; move one of them away"
                    )
                tensors[name] = tensor
        return tensors

    def _megatron_error(self) -> ForedraftError:
        return ForedraftError(
            f"drafter {self.name} is a Megatron checkpoint, which is not supported; "
            "export it to Hugging Face's layout with the tool that trained it"
        )


def _with_layer_section(raw: dict[str, Any]) -> dict[str, Any]:
    """The config with speculators' layer section merged in. Top-level values take precedence."""
    layer_section = raw.get(_LAYER_SECTION)
    if not isinstance(layer_section, dict):
        return raw
    return layer_section | {key: value for key, value in raw.items() if value is not None}


def _random_weight(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    """Ones for a vector. A matrix is random, and scaled so that it keeps its input's size."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).mul_(shape[-1] ** -0.5).to(dtype)


def _as_yaml(value: Any) -> str:
    """A value as inline YAML. It is dumped in a list, since a bare scalar gets an end marker."""
    in_list = yaml.safe_dump([value], default_flow_style=True)
    return in_list.removeprefix("[").removesuffix("]\n")


def _parse_override(pair: str) -> tuple[list[str], Any]:
    """Split KEY=VALUE into the parts of its dotted key, and its value, which is YAML."""
    key, equals, text = pair.partition("=")
    if equals and key.strip():
        with suppress(yaml.YAMLError):
            return key.strip().split("."), yaml.safe_load(text)
    raise ForedraftError(f"--set {pair} is not KEY=VALUE; write it as in rope_theta=10000")


def _override(config: dict[str, Any], pair: str) -> None:
    """Apply one KEY=VALUE in place.

    A dotted key names one place. A plain key is also set wherever the config repeats it.
    """
    key_parts, value = _parse_override(pair)
    *parents, key = key_parts
    if parents:
        for parent in parents:
            if not isinstance(config.get(parent), dict):
                config[parent] = {}
            config = config[parent]
        config[key] = value
        return

    if isinstance(config.get(_LAYER_SECTION), dict):
        _override(config[_LAYER_SECTION], pair)
    config[key] = value
    if key == _KEY_WITH_TWO_MEANINGS:
        return
    for name in _OVERRIDING_SECTIONS:
        section = config.get(name)
        if isinstance(section, dict) and key in section:
            section[key] = copy.deepcopy(value)
