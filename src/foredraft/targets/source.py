"""Opening a target in stages, so that mistakes are caught before the slow ones."""

import logging
import math
import sys
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, read_json, user_path
from foredraft.core.hub import HubName
from foredraft.core.options import Options
from foredraft.core.progress import progress_bar
from foredraft.core.threads import MAX_THREADS, set_threads
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.kernels.choose import choose_devices, choose_kernels, native_kernels_built
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import all_present, open_file, open_weights
from foredraft.targets.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.gguf import widening
from foredraft.targets.gguf.file import FLOAT_TYPES, GgufFile
from foredraft.targets.gguf.find import find_gguf
from foredraft.targets.gguf.tokenizer import build_tokenizer
from foredraft.targets.gguf.weights import open_tensors
from foredraft.targets.hf.head_only import load_embedding_and_head, load_gguf_embedding_and_head
from foredraft.targets.hf.hub_kernels import check_hub_kernels_usable
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.native.decoder import NativeTarget
from foredraft.targets.quiet import quiet
from foredraft.targets.tiers import Tier, TierSelector
from foredraft.targets.tokenizer import load_tokenizer
from foredraft.targets.weight_sample import WeightSample

log = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # configs and tokenizers

Quantize = Literal["auto", "none", "drafter", "all"]
Bits = Literal[4, 8]
KVCacheDtype = Literal["auto", "float16", "float32"]

# The bits that a weight takes once it is rounded, with its share of a scale.
_STORED_BITS = {4: 4.5, 5: 5.5, 8: 8.25}
# A small model agrees with its target almost as often at 5 bits as at 16, and less often at 4.
_AUTO_DRAFTER_BITS = 5


class DeviceConfig(Options):
    """Where and how the target runs."""

    device: str = "auto"
    """A torch device; auto is CUDA if present. all, or cuda:0,cuda:1, spreads it over GPUs."""
    threads: int | None = Field(None, ge=1, le=MAX_THREADS)
    """CPU threads, on each rank. Default: OMP_NUM_THREADS, or one for each physical core."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Precision of the target's weights. auto keeps the checkpoint's."""
    kernels: Literal["auto", "avx2", "portable", "torch"] = "auto"
    """The fastest kernels for the device, a CPU's AVX2 or portable ones, or plain PyTorch."""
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
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for a vision model's processor, such as {"do_image_splitting": false}."""


class TargetSource:
    """A target that is not loaded yet: its config, tokenizer and weight files.

    Making one reads the config, `fingerprint` fetches the weights, and `load` reads them. A GGUF
    file holds all three, so it is fetched at once.
    """

    def __init__(
        self,
        name: str | Path,
        device_config: DeviceConfig,
        quantize: Quantize = "none",
        bits: Bits = 8,
        what: str = "target",
        kv_cache_dtype: KVCacheDtype = "auto",
    ) -> None:
        """`what` is the model's part, for messages."""
        self.quantize = quantize
        self.bits: int = bits  # what `quantize` rounds to
        self._kv_cache_dtype = kv_cache_dtype
        self.trusted = device_config.trust_remote_code
        self.processor_options = device_config.processor_kwargs
        self._device_config = device_config
        set_threads(device_config.threads)
        self.devices = choose_devices(device_config.device)
        self._base_name = str(name)
        self._adapter: Path | None = None
        # Where to look for the tokenizer. A fine-tune may bring its own, with a new chat template.
        self.folders: list[Path] = []

        gguf_path = find_gguf(name, what)
        self.config = self._open_gguf(name, gguf_path) if gguf_path else self._open_folder(name)
        if gguf_path:
            _ = self.checkpoint  # its sizes are checked against its tensors before they are used
        self.spec = self.config.spec()
        if self.processor_options and not self.spec.sees_images:
            raise ForedraftError(f"{name} takes no images; drop --processor-kwargs")
        if quantize == "all" and (self.config.quantised or self.has_blocks):
            raise ForedraftError(
                f"{name} is quantised already; drop --quantize, or use --quantize drafter"
            )

    def _open_gguf(self, name: str | Path, path: Path) -> ModelConfig:
        file = GgufFile(path)
        if self._device_config.adapter is not None:
            raise ForedraftError(
                f"--adapter does not apply to the GGUF file {name}; give the model's safetensors"
            )
        if self._device_config.hub_kernels:
            raise ForedraftError(f"--hub-kernels does not apply to the GGUF file {name}; drop it")
        if len(self.devices) > 1:
            raise ForedraftError(
                f"the GGUF file {name} cannot be spread over GPUs; give one with --device, or use "
                "--tensor-parallel"
            )
        return ModelConfig(str(name), path.parent, trust_remote_code=False, gguf=file)

    def _open_folder(self, name: str | Path) -> ModelConfig:
        device_config = self._device_config
        if device_config.hub_kernels:
            check_hub_kernels_usable()
        patterns = list(_SMALL_FILES)
        if self.trusted:
            patterns.append("*.py")
        folder = locate(name, patterns, "target")
        adapter = device_config.adapter
        if _holds_only_an_adapter(folder):
            self._base_name = _base_of(name, folder, other_adapter=adapter)
            adapter = name
            folder = locate(self._base_name, patterns, f"the base model of {name},")
        # The weights are fetched later, and must be of the config's commit.
        if not user_path(self._base_name).exists():
            self._base_name = str(HubName.of_snapshot(folder) or self._base_name)
        self._adapter = None if adapter is None else _open_adapter(adapter)
        self.folders = [folder] if self._adapter is None else [self._adapter, folder]
        return ModelConfig(str(name), folder, self.trusted, device_config.hub_kernels)

    @property
    def snapshot(self) -> HubName | None:
        """The hub's folder that was named, at the commit that is read. None for a local model."""
        is_an_adapter = self._adapter is not None and self._device_config.adapter is None
        return HubName.of_snapshot(self.folders[0] if is_an_adapter else self.config.folder)

    @property
    def is_gguf(self) -> bool:
        return self.config.gguf is not None

    @property
    def has_blocks(self) -> bool:
        """Whether it is a GGUF file with quantised weights, unlike one in F16."""
        return self.config.gguf is not None and self.config.gguf.is_quantised

    @property
    def drafter_bits(self) -> int | None:
        """What a drafter's floating-point weights are rounded to beside this target, if at all."""
        if self.quantize == "auto":
            runs_on_blocks = self.has_blocks and self._widened_to is None
            return _AUTO_DRAFTER_BITS if runs_on_blocks else None
        return None if self.quantize == "none" else self.bits

    @property
    def weight_bytes(self) -> int:
        """About how much memory the weights take once loaded. Asking for it fetches them."""
        tensors = self.checkpoint.stored.values()
        widened_to = self._widened_to
        if self.quantize == "all":
            num_weights = sum(math.prod(tensor.shape) for tensor in tensors)
            ends = self.spec.vocabulary * sum(self.spec.end_widths)
            if self.config.text.tie_word_embeddings:
                ends //= 2
            in_bits = ends * _STORED_BITS[8] + (num_weights - ends) * _STORED_BITS[self.bits]
            return int(in_bits / 8)
        if self.config.gguf:
            return widening.loaded_bytes(self.config.gguf, widened_to)
        if self.config.quantised:
            return sum(path.stat().st_size for path in {tensor.file for tensor in tensors})
        num_weights = sum(math.prod(tensor.shape) for tensor in tensors)
        return num_weights * (widened_to or self.dtype).itemsize

    @property
    def device(self) -> torch.device:
        """The first of the target's devices, on which the drafter runs."""
        return self.devices[0]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the loaded weights. Without `--dtype`, asking for it fetches them."""
        return self._requested_dtype or self.checkpoint.dtype

    @property
    def expected_dtype(self) -> torch.dtype:
        """`dtype` if that takes no download, and otherwise the one that the config states."""
        if self.has_weights:
            return self.dtype
        stated = getattr(self.config.whole, "dtype", None)
        return self._requested_dtype or (
            stated if isinstance(stated, torch.dtype) else torch.bfloat16
        )

    def hub_kernel_policy(self) -> AbstractContextManager[None]:
        """The context in which transformers may build, load or first run this model."""
        return self.config.hub_kernel_policy()

    def beside(self, name: str | Path) -> "TargetSource":
        """The source of a smaller model that drafts for this one, on this one's first device."""
        overrides: dict[str, Any] = {"device": str(self.device), "tier": "auto", "adapter": None}
        overrides["processor_kwargs"] = {}
        if find_gguf(name, "drafter"):  # these are for the target, and it keeps its own types
            overrides |= {"dtype": "auto", "hub_kernels": False}
        device_config = self._device_config.model_copy(update=overrides)
        source = TargetSource(name, device_config, what="drafter")
        is_quantised = source.has_blocks or source.config.quantised
        if self.drafter_bits and not is_quantised:
            source.quantize = "all"  # that model is all drafter
            source.bits = self.drafter_bits
        elif self.drafter_bits and self.quantize != "auto":
            log.info("Drafter %s is quantised already, so --quantize leaves it as it is.", name)
        return source

    @cached_property
    def tokenizer(self) -> Any:
        if self.config.gguf:
            return build_tokenizer(self.config.gguf)
        return load_tokenizer(self.spec, self.folders, self.trusted)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        file = self.config.gguf
        if file is None:
            return Checkpoint(open_weights(self._base_name, "target"), self._adapter)
        stored = open_tensors(file, self.config.skeleton(), cast=self._requested_dtype)
        # bf16 has the range that every family's activations need.
        return Checkpoint(stored, None, FLOAT_TYPES.get(file.main_type, torch.bfloat16))

    @cached_property
    def fingerprint(self) -> str:
        """Tells these weights from others of the same shape, whichever tier runs them."""
        return self.checkpoint.fingerprint()

    @cached_property
    def weight_sample(self) -> WeightSample | None:
        """What recognises these weights in another quantisation. None with an adapter."""
        return None if self._adapter else WeightSample.of(self.checkpoint.stored)

    def is_requantised(self, sample: WeightSample) -> bool:
        """Whether these are the sampled weights, but for their GGUF types."""
        return self._adapter is None and sample.matches(self.checkpoint.stored)

    @property
    def has_weights(self) -> bool:
        """Whether every weight file is here, so that `fingerprint` would fetch nothing."""
        return self.is_gguf or all_present(self.folders[-1])

    def load(self, group: Group = SINGLE_RANK) -> Target:
        """Load the target on the fastest tier that gives transformers' logits.

        With a tensor-parallel `group`, each rank holds a shard of every layer, and all of them
        must make the same calls.
        """
        kernels = self._kernels_for(self.dtype)
        self._log_widening(group)
        lossy_kernels = self._with_kv_cache_dtype(kernels)
        if self.quantize == "all":
            lossy_kernels = lossy_kernels.quantizing(self.bits)
        elif self.has_blocks and not self._widened_to:
            kernels = lossy_kernels  # the probe allows for this model's rounding already
        selector = TierSelector(
            lossy_kernels=None if lossy_kernels is kernels else lossy_kernels,
            config=self.config,
            spec=self.spec,
            checkpoint=self.checkpoint,
            kernels=kernels,
            dtype=self.dtype,
            devices=self.devices,
            adapter=self._adapter,
            group=group,
        )
        shown = sys.stderr.isatty() and group.is_first_rank
        with (
            progress_bar("Loading", shown) as report,
            quiet(),
            self.hub_kernel_policy(),
            torch.no_grad(),
        ):
            short_name = Path(self.spec.name).name
            selector.progress = lambda done, note: report(done, short_name)
            report(0, short_name)
            target, choice = selector.select(Tier.from_flag(self._device_config.tier))
        log.info(
            "%s (%s, %s weights on %s, kernels: %s): %s",
            self.spec.name,
            self.spec.family,
            self._describe_weights(),
            ", ".join(map(str, self.devices)),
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
            if self.is_gguf:
                kernels = self._kernels_for(self.dtype)
                stored = self.checkpoint.stored
                return load_gguf_embedding_and_head(
                    self.config, self.spec, stored, self.dtype, kernels
                )
            return load_embedding_and_head(
                self.config, self.spec, self._base_name, self._requested_dtype, self._kernels_for
            )

    @property
    def _requested_dtype(self) -> torch.dtype | None:
        name = self._device_config.dtype
        return None if name == "auto" else getattr(torch, name)

    def _kernels_for(self, dtype: torch.dtype) -> Kernels:
        return choose_kernels(self.device, dtype, self._device_config.kernels)

    def _with_kv_cache_dtype(self, kernels: Kernels) -> Kernels:
        if self._kv_cache_dtype != "auto":
            return kernels.caching_in(getattr(torch, self._kv_cache_dtype))
        # Beside activations that are rounded to 8 bits, a 16-bit cache loses nothing that shows.
        # Any other model keeps fp32, and with it transformers' text.
        if self.quantize == "all" or (self.has_blocks and not self._widened_to):
            return kernels.caching_in(torch.float16) if kernels.reads_blocks else kernels
        return kernels

    @property
    def _widened_to(self) -> torch.dtype | None:
        """The dtype that all weights take. None if the C kernels hold them as they are stored."""
        if self.device.type != "cpu":
            return self.dtype
        if self._device_config.kernels == "torch" or not native_kernels_built():
            return torch.float32
        return self._requested_dtype

    def _log_widening(self, group: Group) -> None:
        """Say so if any of a GGUF file's quantised weights are widened, and what that costs."""
        file = self.config.gguf
        if file is None or not file.is_quantised:
            return
        if self.device.type != "cpu":
            reason = "only the CPU has kernels for its types"
        elif self._device_config.kernels == "torch":
            reason = "--kernels torch was given"
        elif not native_kernels_built():
            reason = "the native kernels were not built"
        elif self._requested_dtype:
            reason = "--dtype was given"
        elif group.size > 1:
            reason = "its blocks cannot be split over ranks"
        else:
            widening.log_foreign_types(file)
            return
        widening.log_all_widened(file, self._widened_to or self.dtype, reason)

    def _describe_weights(self) -> str:
        if self.quantize == "all":
            return f"{self.bits}-bit"
        if self.config.gguf:
            return f"GGUF {self.config.gguf.type_name}"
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
