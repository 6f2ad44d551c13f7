"""Opening a target in stages, so that mistakes are caught before the slow ones."""

import logging
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, read_json
from foredraft.core.options import Options
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.kernels.choose import choose_devices, choose_kernels
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import all_present, open_file
from foredraft.targets.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.head_only import load_embedding_and_head
from foredraft.targets.hf.hub_kernels import check_hub_kernels_usable, hub_kernel_policy
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.native.decoder import NativeTarget
from foredraft.targets.quiet import quiet
from foredraft.targets.tiers import Tiers
from foredraft.targets.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")

Quantize = Literal["none", "drafter", "all"]


class DeviceConfig(Options):
    """Where and how the target runs."""

    device: str = "auto"
    """A torch device; auto is CUDA if present. all, or cuda:0,cuda:1, spreads it over GPUs."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Precision of the target's weights. auto keeps the checkpoint's."""
    kernels: Literal["auto", "avx2", "portable", "torch"] = "auto"
    """On a CPU: the fastest native kernels, those for AVX2, the portable ones, or plain PyTorch."""
    tier: Literal["auto", "dense", "hooked", "opaque"] = "auto"
    """How the target is run. auto takes the first that gives transformers' logits."""
    adapter: str | Path | None = None
    """A LoRA adapter's folder or hub id. TARGET may also be an adapter that names its base."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    hub_kernels: bool = False
    """Let transformers download kernels from the Hugging Face Hub, and run them."""


class TargetSource:
    """Making one reads the config; `fingerprint` fetches the weights; `load` reads them."""

    def __init__(
        self, name: str | Path, device_config: DeviceConfig, quantize: Quantize = "none"
    ) -> None:
        self.quantize = quantize
        self._device_config, self._devices = device_config, choose_devices(device_config.device)
        self.trusted = device_config.trust_remote_code
        if device_config.hub_kernels:
            check_hub_kernels_usable()
        patterns = [*_SMALL_FILES, *["*.py"] * self.trusted]
        self._base, adapter = str(name), device_config.adapter
        folder = locate(name, patterns, "target")
        if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
            self._base, adapter = _base_of(name, folder, adapter), name
            folder = locate(self._base, patterns, f"the base model of {name},")
        self._adapter = None if adapter is None else _open_adapter(adapter)
        # Where to look for the tokenizer. A fine-tune may bring its own, with a new chat template.
        self.folders = [folder] if self._adapter is None else [self._adapter, folder]
        self.config = ModelConfig(str(name), folder, self.trusted)
        with self.hub_kernel_policy():
            self.spec = self.config.spec()
        if quantize == "all" and self.config.quantised:
            raise ForedraftError(f"{name} is quantised already; drop --quantize")

    @property
    def device(self) -> torch.device:
        return self._devices[0]

    def hub_kernel_policy(self) -> AbstractContextManager[None]:
        """The context in which transformers may build, load or first run this model."""
        return hub_kernel_policy(self.config.name, allowed=self._device_config.hub_kernels)

    def beside(self, name: str | Path) -> "TargetSource":
        """Another model, to draft on this one's first device."""
        own = {"device": str(self._devices[0]), "tier": "auto", "adapter": None}
        device_config = self._device_config.model_copy(update=own)
        return TargetSource(name, device_config, "none" if self.quantize == "none" else "all")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.spec, self.folders, self.trusted)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._base, self._adapter)

    @cached_property
    def fingerprint(self) -> str:
        """Tells these weights from others of the same shape, whichever tier runs them."""
        return self.checkpoint.fingerprint()

    @property
    def has_weights(self) -> bool:
        """Whether all of them are here, so that `fingerprint` would fetch nothing."""
        return all_present(self.folders[-1])

    def load(self, group: Group = SINGLE_RANK) -> Target:
        """Given a team, its members each hold a part of the layers, and run them in step."""
        dtype = self.dtype
        kernels = self._kernels(dtype)
        rounded = kernels.in_8_bits() if self.quantize == "all" else None
        places = self._devices, self._adapter, group, rounded, self._device_config.hub_kernels
        tiers = Tiers(self.config, self.spec, self.checkpoint, kernels, dtype, *places)
        with quiet(), self.hub_kernel_policy(), torch.no_grad():
            target, how = tiers.choose(self._device_config.tier)
        weights = "quantised" if self.config.quantised else str(dtype).removeprefix("torch.")
        weights = "8-bit" if rounded else weights
        devices = ", ".join(map(str, self._devices))
        log.info(
            "%s (%s, %s weights on %s, kernels: %s): %s",
            *(self.spec.name, self.spec.family, weights, devices, kernels.name, how),
        )
        if self._device_config.hub_kernels and isinstance(target, NativeTarget):
            log.warning(
                "--hub-kernels does nothing for %s, since the dense tier runs none of "
                "transformers' layers. Add --tier hooked to use them.",
                self.spec.name,
            )
        if ignored := self.config.ignored_settings():
            log.warning("Its generation config's %s is not applied.", " and ".join(ignored))
        return target

    def load_embedding_and_head(self) -> EmbeddingAndHead:
        """The head-only target: enough to train a drafter on features that were made elsewhere."""
        for tensor in open_file(self._adapter / ADAPTER_WEIGHTS) if self._adapter else ():
            if not any(part.isdigit() for part in tensor.name.split(".")):
                raise ForedraftError(
                    f"the adapter changes {tensor.name}, outside the layers; merge it first"
                )
        with quiet(), self.hub_kernel_policy():
            return load_embedding_and_head(
                self.config, self.spec, self._base, self._dtype, self._kernels
            )

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or self.checkpoint.dtype

    @property
    def _dtype(self) -> torch.dtype | None:
        return (
            None
            if self._device_config.dtype == "auto"
            else getattr(torch, self._device_config.dtype)
        )

    def _kernels(self, dtype: torch.dtype) -> Kernels:
        return choose_kernels(self._devices[0], dtype, self._device_config.kernels)


def _base_of(name: str | Path, folder: Path, other: str | Path | None) -> str:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if other is not None or not base:
        raise ForedraftError(f"{name} is an adapter; name its base, and pass it as --adapter")
    return str(base)


def _open_adapter(name: str | Path) -> Path:
    folder = locate(name, [*_SMALL_FILES, ADAPTER_WEIGHTS], "adapter")
    settings = read_json(folder / ADAPTER_CONFIG)
    # An activated LoRA depends on where its trigger tokens lie in each pass's input.
    if settings.get("peft_type") != "LORA" or settings.get("alora_invocation_tokens"):
        raise ForedraftError(f"adapter {name} is not a plain LoRA; merge it into its base")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise ForedraftError(f"adapter {name} has no {ADAPTER_WEIGHTS}; save it as safetensors")
    return folder
