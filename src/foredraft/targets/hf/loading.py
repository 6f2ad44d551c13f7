"""Having transformers load a model: on its devices, with its adapter, and with every tensor."""

import copy
import logging
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.core.progress import ReportProgress, ignore_progress
from foredraft.kernels.lazy import LazyWeight
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import MISMATCH, at_least_8_bits
from foredraft.targets.checkpoint import Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.from_gguf import assign_weights, compute_buffers
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.layer_config import read_size
from foredraft.targets.quiet import fix_for, summary

log = logging.getLogger(__name__)

# The share of each GPU's free memory that weights may take. The rest is for the KV cache and the
# drafter.
_GPU_WEIGHT_SHARE = 0.85
_GROUPED_MATMUL_ALIGNMENT = 16  # bytes


def load_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    *,
    kernels: Kernels,
    dtype: torch.dtype,
    devices: Sequence[torch.device],
    adapter: Path | None = None,
    num_layers: int | None = None,
    hub_kernels: bool = False,
    progress: ReportProgress = ignore_progress,
) -> Any:
    """The HF model, ready for inference, or a cut-down one with only its first `num_layers`.

    With `hub_kernels`, transformers swaps layers for kernels that it downloads from the Hub.
    """
    if config.gguf:
        return _load_gguf(config, checkpoint, kernels, progress)
    options = _loading_options(config, kernels, dtype, devices, hub_kernels)
    try:
        model, report = config.auto_class.from_pretrained(
            config.folder,
            config=_hf_config(config, num_layers),
            trust_remote_code=config.trusted,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report can name them
            **options,
        )
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # models and quantisers may raise anything
        fix = fix_for(error, "check its files and --device")
        if hub_kernels:
            fix += ", or drop --hub-kernels if the Hub cannot be reached"
        raise ForedraftError(
            f"transformers cannot load {config.name} ({summary(error)}); {fix}"
        ) from None
    device_map = getattr(model, "hf_device_map", None) or {}
    if "disk" in device_map.values():
        raise ForedraftError(f"{config.name} does not fit on these GPUs; give more with --device")
    _check_loading_report(config.name, report, warn_of_unused=not num_layers)

    unquantised_on_cpu = kernels.device.type == "cpu" and not config.quantised
    if unquantised_on_cpu and dtype == checkpoint.dtype and dtype != torch.float32:
        _restore_fp32_tensors(model, checkpoint)
    if adapter:
        _add_adapter(model, adapter, config.name)
    model.eval().requires_grad_(False)
    if unquantised_on_cpu and kernels.dtype == torch.float32:
        _recompute_buffers(model, config)
        compute_in_fp32(model, kernels)
    return model


def _load_gguf(
    config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, progress: ReportProgress
) -> Any:
    model = config.skeleton(**_implementations(config, kernels))
    compute_buffers(model, kernels.device)
    assign_weights(model, checkpoint.stored, kernels, progress)
    if kernels.device.type == "cpu":
        compute_in_fp32(model, kernels)
    return model


def compute_in_fp32(model: nn.Module, kernels: Kernels) -> None:
    """`compute_part_in_fp32` for a whole model, whose embedding and head keep at least 8 bits."""
    compute_part_in_fp32(model, kernels, _embedding_and_head(model) if kernels.bits else ())


def compute_part_in_fp32(
    part: nn.Module, kernels: Kernels, embedding_and_head: Collection[nn.Module] = ()
) -> None:
    """Make any module on a CPU compute in fp32, in place.

    With the native kernels, matrices stay in their own precision, as `LazyWeight`s that send
    their matmuls to those kernels. Everything else is converted.
    """
    converted: dict[Tensor, Any] = {}  # so that tied weights stay tied
    for module in part.modules():
        may_pack = kernels.exact and not isinstance(module, nn.modules.conv._ConvNd)
        own_kernels = at_least_8_bits(kernels) if module in embedding_and_head else kernels
        for name, weight in module._parameters.items():
            if weight is None or weight.is_meta or not weight.is_floating_point():
                continue
            if isinstance(weight, LazyWeight):  # a GGUF file's, which is packed already
                continue
            if weight not in converted:
                is_matrix = weight.ndim in (2, 3) and weight.numel() > 0  # or a stack of experts
                if may_pack and is_matrix:
                    converted[weight] = LazyWeight.of(weight.detach(), own_kernels)
                else:
                    converted[weight] = nn.Parameter(weight.float(), requires_grad=False)
            module._parameters[name] = converted[weight]
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point():
                module._buffers[name] = buffer.float()


def _embedding_and_head(model: nn.Module) -> list[nn.Module]:
    parts = find_parts(model)
    return [*parts.embedding.modules(), *parts.head.modules()]


def key_renamer(model: Any) -> Callable[[str], str]:
    """A function from a tensor's name in a checkpoint to the model's, by transformers' rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    rules = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    state_dict = model.state_dict()

    def rename(key: str) -> str:
        renamed: str = rename_source_key(key, rules, [], model.base_model_prefix, state_dict)[0]
        if key in state_dict and renamed not in state_dict:
            return key
        return renamed

    return cache(rename)


def _hf_config(config: ModelConfig, num_layers: int | None) -> Any:
    """A copy of the transformers config, cut to `num_layers` if that is given."""
    hf_config = copy.deepcopy(config.whole)
    if num_layers:
        text_config = hf_config.get_text_config(decoder=True)
        text_config.num_hidden_layers = num_layers
        if config.layer_kinds:
            text_config.layer_types = config.layer_kinds[:num_layers]
    return hf_config


def _loading_options(
    config: ModelConfig,
    kernels: Kernels,
    dtype: torch.dtype,
    devices: Sequence[torch.device],
    hub_kernels: bool,
) -> dict[str, Any]:
    """The arguments of `from_pretrained` that choose the precision, kernels and devices."""
    on_cpu = kernels.device.type == "cpu"
    options: dict[str, Any] = {"dtype": kernels.dtype if config.quantised else dtype}
    # Always passed, since transformers' default differs between versions. On a GPU a quantiser
    # brings its own kernels, and with this option transformers 5.17 would dequantise MXFP4.
    options["use_kernels"] = hub_kernels and (on_cpu or not config.quantised)
    options |= _implementations(config, kernels)
    if on_cpu and not config.quantised:
        return options
    if len(devices) == 1:
        options["device_map"] = {"": kernels.device}
    else:
        options["device_map"] = "balanced"
        options["max_memory"] = {device.index: _weight_budget(device) for device in devices}
    return options


def _implementations(config: ModelConfig, kernels: Kernels) -> dict[str, str]:
    """Where transformers' default attention or experts would not do."""
    options = {}
    if getattr(config.text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the fused kernel has no soft cap
    can_group = kernels.device.type != "cpu" and _experts_are_aligned(config, kernels.dtype)
    if not can_group and not config.quantised:
        options["experts_implementation"] = "eager"  # one matmul for each expert
    return options


def _experts_are_aligned(config: ModelConfig, dtype: torch.dtype) -> bool:
    """Whether torch's grouped matmul takes the experts' rows. transformers does not check."""
    width = read_size(config.text, "hidden_size")
    expert_width = read_size(config.text, "moe_intermediate_size", "intermediate_size")
    row_bytes = [size * dtype.itemsize for size in (width, expert_width) if size]
    return all(size % _GROUPED_MATMUL_ALIGNMENT == 0 for size in row_bytes)


def _weight_budget(device: torch.device) -> int:
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return int(_GPU_WEIGHT_SHARE * free_bytes)


def _restore_fp32_tensors(model: Any, checkpoint: Checkpoint) -> None:
    """Read again the few tensors that a 16-bit checkpoint keeps in fp32, which loading rounded."""
    fp32_tensors = [
        tensor for tensor in checkpoint.stored.values() if tensor.dtype == torch.float32
    ]
    if not fp32_tensors:
        return
    rename = key_renamer(model)
    state_dict = model.state_dict(keep_vars=True)
    for stored in fp32_tensors:
        loaded = state_dict.get(rename(stored.name))
        is_scalar = not stored.shape  # which `Stored.read` cannot slice
        if loaded is not None and loaded.shape == stored.shape and not is_scalar:
            loaded.data = stored.read()


def _recompute_buffers(model: Any, config: ModelConfig) -> None:
    """Recompute in fp32 the constants that no file holds, such as Gemma's embedding scale.

    A 16-bit load rounds them. An fp32 skeleton's own initialisation fills them in again.
    """
    rounded = [
        (path, name)
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
        and buffer.dtype in (torch.bfloat16, torch.float16)
    ]
    if not rounded:
        return
    skeleton = config.skeleton()
    skeleton_modules = dict(skeleton.named_modules())
    rounded = [(path, name) for path, name in rounded if path in skeleton_modules]
    # Only these buffers get real storage, so the initialisation allocates nothing else.
    for path, name in rounded:
        skeleton_modules[path]._buffers[name] = model.get_submodule(path)._buffers[name].float()
    for module in skeleton.modules():
        module._is_hf_initialized = False
    skeleton.initialize_weights()
    for path, name in rounded:
        model.get_submodule(path)._buffers[name] = skeleton_modules[path]._buffers[name]


def _check_loading_report(name: str, report: dict[str, Any], warn_of_unused: bool) -> None:
    """Refuse a missing or misshapen tensor, which transformers fills with random numbers."""
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise ForedraftError(
            f"target {name} has {key} of shape {list(found)}, not {list(wanted)}; {MISMATCH}"
        )
    if report["missing_keys"]:
        key = min(report["missing_keys"])
        raise ForedraftError(f"target {name} lacks the tensor {key}; {MISMATCH}")
    # Real checkpoints carry extras that their class does not build, such as an MTP module.
    unused = report["unexpected_keys"]
    if warn_of_unused and unused:
        log.warning(
            "Target %s has %d tensors that it does not use: %s", name, len(unused), min(unused)
        )


def _add_adapter(model: Any, adapter: Path, name: str) -> None:
    """Add a LoRA adapter in place. Merging it would round its update to the weights' precision."""
    try:
        import peft
    except ImportError:
        raise ForedraftError("a LoRA adapter needs peft; run `pip install peft`") from None
    fix = f"give an adapter that was made for {name}"
    try:
        settings = peft.PeftConfig.from_pretrained(str(adapter))
        report = peft.PeftModel(model, settings).load_adapter(str(adapter), "default")
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # peft's errors share no base class
        raise ForedraftError(f"adapter {adapter} does not fit ({summary(error)}); {fix}") from None
    mismatched = [*report.missing_keys, *report.unexpected_keys]
    if mismatched:
        raise ForedraftError(f"adapter {adapter} and its target disagree on {mismatched[0]}; {fix}")
