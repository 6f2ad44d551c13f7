"""Opening a target in stages, so that mistakes are caught before the slow ones."""

import logging
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, read_json
from foredraft.core.options import Options
from foredraft.core.threads import MAX_THREADS, set_threads
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.kernels.choose import choose_devices, choose_kernels
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import all_present, open_file
from foredraft.targets.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.head_only import load_embedding_and_head
from foredraft.targets.hf.hub_kernels import check_hub_kernels_usable
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.native.decoder import NativeTarget
from foredraft.targets.quiet import quiet
from foredraft.targets.tiers import Tier, TierSelector
from foredraft.targets.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # configs and tokenizers

Quantize = Literal["none", "drafter", "all"]


class DeviceConfig(Options):
    """Where and how the target runs."""

    device: str = "auto"
    """A torch device; auto is CUDA if present. all, or cuda:0,cuda:1, spreads it over GPUs."""
    threads: int | None = Field(None, ge=1, le=MAX_THREADS)
    """CPU threads, on each rank. Default: OMP_NUM_THREADS, or one for each physical core."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Precision of the target's weights. auto keeps the checkpoint's."""
    kernels: Literal["auto", "avx2", "portable", "torch"] = "auto"
    """On a CPU: the fastest native kernels, those for AVX2, the portable ones, or plain PyTorch."""
    tier: Literal["auto", "dense", "hooked", "opaque", "native", "hf_paged", "hf_sequential"] = (
        "auto"
    )
    """How the target is run. auto takes the first that gives transformers' logits. dense is also
    called native, hooked hf_paged, and opaque hf_sequential."""
    adapter: str | Path | None = None
    """A LoRA adapter's folder or hub id. TARGET may also be an adapter that names its base."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    hub_kernels: bool = False
    """Let transformers download kernels from the Hugging Face Hub, and run them."""


class TargetSource:
    """A target that is not loaded yet: its config, tokenizer and weight files.

    Making one reads the config, `fingerprint` fetches the weights, and `load` reads them.
    """

    def __init__(
        self, name: str | Path, device_config: DeviceConfig, quantize: Quantize = "none"
    ) -> None:
        self.quantize = quantize
        self.trusted = device_config.trust_remote_code
        self._device_config = device_config
        set_threads(device_config.threads)
        self._devices = choose_devices(device_config.device)
        if device_config.hub_kernels:
            check_hub_kernels_usable()

        patterns = list(_SMALL_FILES)
        if self.trusted:
            patterns.append("*.py")
        folder = locate(name, patterns, "target")
        self._base_name = str(name)
        adapter = device_config.adapter
        if _holds_only_an_adapter(folder):
            self._base_name = _base_of(name, folder, other_adapter=adapter)
            adapter = name
            folder = locate(self._base_name, patterns, f"the base model of {name},")
        self._adapter = None if adapter is None else _open_adapter(adapter)
        # Where to look for the tokenizer. A fine-tune may bring its own, with a new chat template.
        self.folders = [folder] if self._adapter is None else [self._adapter, folder]

        self.config = ModelConfig(str(name), folder, self.trusted, device_config.hub_kernels)
        self.spec = self.config.spec()
        if quantize == "all" and self.config.quantised:
            raise ForedraftError(f"{name} is quantised already; drop --quantize")

    @property
    def device(self) -> torch.device:
        """The first of the target's devices, on which the drafter runs."""
        return self._devices[0]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the loaded weights. Without `--dtype`, asking for it fetches them."""
        return self._requested_dtype or self.checkpoint.dtype

    def hub_kernel_policy(self) -> AbstractContextManager[None]:
        """The context in which transformers may build, load or first run this model."""
        return self.config.hub_kernel_policy()

    def beside(self, name: str | Path) -> "TargetSource":
        """The source of a smaller model that drafts for this one, on this one's first device."""
        overrides = {"device": str(self.device), "tier": "auto", "adapter": None}
        device_config = self._device_config.model_copy(update=overrides)
        # That model is all drafter, so `--quantize drafter` rounds it too.
        return TargetSource(name, device_config, "none" if self.quantize == "none" else "all")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.spec, self.folders, self.trusted)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._base_name, self._adapter)

    @cached_property
    def fingerprint(self) -> str:
        """Tells these weights from others of the same shape, whichever tier runs them."""
        return self.checkpoint.fingerprint()

    @property
    def has_weights(self) -> bool:
        """Whether every weight file is here, so that `fingerprint` would fetch nothing."""
        return all_present(self.folders[-1])

    def load(self, group: Group = SINGLE_RANK) -> Target:
        """Load the target on the fastest tier that gives transformers' logits.

        With a tensor-parallel `group`, each rank holds a shard of every layer, and all of them
        must make the same calls.
        """
        kernels = self._kernels_for(self.dtype)
        selector = TierSelector(
            quantized_kernels=kernels.quantizing(8) if self.quantize == "all" else None,
            config=self.config,
            spec=self.spec,
            checkpoint=self.checkpoint,
            kernels=kernels,
            dtype=self.dtype,
            devices=self._devices,
            adapter=self._adapter,
            group=group,
        )
        with quiet(), self.hub_kernel_policy(), torch.no_grad():
            target, choice = selector.select(Tier.from_flag(self._device_config.tier))
        log.info(
            "%s (%s, %s weights on %s, kernels: %s): %s",
            self.spec.name,
            self.spec.family,
            self._describe_weights(),
            ", ".join(map(str, self._devices)),
            kernels.name,
            choice,
        )
        self._warn_of_ignored_settings(target)
        return target

    def load_embedding_and_head(self) -> EmbeddingAndHead:
        """The head-only target: enough to train a drafter on hidden states from elsewhere."""
        if self._adapter:
            _check_adapts_only_layers(self._adapter)
        with quiet(), self.hub_kernel_policy():
            return load_embedding_and_head(
                self.config, self.spec, self._base_name, self._requested_dtype, self._kernels_for
            )

    @property
    def _requested_dtype(self) -> torch.dtype | None:
        name = self._device_config.dtype
        return None if name == "auto" else getattr(torch, name)

    def _kernels_for(self, dtype: torch.dtype) -> Kernels:
        return choose_kernels(self.device, dtype, self._device_config.kernels)

    def _describe_weights(self) -> str:
        if self.quantize == "all":
            return "8-bit"
        if self.config.quantised:
            return "quantised"
        return str(self.dtype).removeprefix("torch.")

    def _warn_of_ignored_settings(self, target: Target) -> None:
        if self._device_config.hub_kernels and isinstance(target, NativeTarget):
            log.warning(
                "--hub-kernels does nothing for %s, since the %s tier runs none of "
                "transformers' layers. Add --tier %s to use them.",
                self.spec.name,
                Tier.NATIVE.value,
                Tier.HF_PAGED.value,
            )
        if ignored := self.config.ignored_settings():
            log.warning("Its generation config's %s is not applied.", " and ".join(ignored))


def _holds_only_an_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()


def _base_of(name: str | Path, folder: Path, other_adapter: str | Path | None) -> str:
    """The base model of an adapter that was given as the target. Adapters do not stack."""
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if other_adapter is not None or not base:
        raise ForedraftError(f"{name} is an adapter; name its base, and pass it as --adapter")
    return str(base)


def _open_adapter(name: str | Path) -> Path:
    """The local folder of an adapter, which must be a plain LoRA in safetensors."""
    folder = locate(name, [*_SMALL_FILES, ADAPTER_WEIGHTS], "adapter")
    settings = read_json(folder / ADAPTER_CONFIG)
    # An activated LoRA depends on where its trigger tokens lie in each pass's input.
    if settings.get("peft_type") != "LORA" or settings.get("alora_invocation_tokens"):
        raise ForedraftError(f"adapter {name} is not a plain LoRA; merge it into its base")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise ForedraftError(f"adapter {name} has no {ADAPTER_WEIGHTS}; save it as safetensors")
    return folder


def _check_adapts_only_layers(adapter: Path) -> None:
    """The head-only target reads the base model's tensors, so it would miss any other change."""
    for tensor in open_file(adapter / ADAPTER_WEIGHTS):
        has_layer_index = any(part.isdigit() for part in tensor.name.split("."))
        if not has_layer_index:
            raise ForedraftError(
                f"the adapter changes {tensor.name}, outside the layers; merge it first"
            )
