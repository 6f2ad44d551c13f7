"""Having transformers load a model: on its devices, with its adapter, and with every tensor."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.kernels.lazy import LazyWeight
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import MISMATCH
from foredraft.targets.checkpoint import Checkpoint
from foredraft.targets.config import ModelConfig
from foredraft.targets.quiet import fix_for, summary

log = logging.getLogger(__name__)

_GPU_SHARE = 0.85  # of each GPU's free memory, for weights; the rest is for caches and the drafter


def load_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    kernels: Kernels,
    dtype: torch.dtype,
    devices: Sequence[torch.device],
    adapter: Path | None = None,
    layers: int | None = None,
    hub_kernels: bool = False,
) -> Any:
    """The model, or a cut-down one with only its first `layers`.

    With `hub_kernels`, transformers swaps layers for kernels that it downloads from the Hub.
    """
    on_cpu, whole = kernels.device.type == "cpu", copy.deepcopy(config.whole)
    options: dict[str, Any] = {"dtype": kernels.dtype if config.quantised else dtype}
    # Always passed, since transformers' default differs between versions. On a GPU a quantiser
    # brings its own kernels, and with this option transformers 5.17 would dequantise MXFP4.
    options["use_kernels"] = hub_kernels and (on_cpu or not config.quantised)
    if layers:
        whole.num_hidden_layers = layers
        if config.layer_kinds:
            whole.layer_types = config.layer_kinds[:layers]
    if getattr(config.text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the fused kernel has no cap
    if on_cpu and not config.quantised:
        options["experts_implementation"] = "eager"  # one matmul for each expert
    elif len(devices) == 1:
        options["device_map"] = {"": kernels.device}
    else:
        free = {d.index: int(_GPU_SHARE * torch.cuda.mem_get_info(d)[0]) for d in devices}
        options |= {"device_map": "balanced", "max_memory": free}

    try:
        model, report = config.auto_class.from_pretrained(
            config.folder,
            config=whole,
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
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
        raise ForedraftError(f"{config.name} does not fit on these GPUs; give more with --device")
    _check_report(config.name, report, whole=not layers)
    if on_cpu and dtype == checkpoint.dtype != torch.float32 and not config.quantised:
        _restore_fp32(model, checkpoint)
    if adapter:
        _add_adapter(model, adapter, config.name)
    model.eval().requires_grad_(False)
    if on_cpu and kernels.dtype == torch.float32 and not config.quantised:
        _recompute_buffers(model, config)
        compute_in_fp32(model, kernels)
    return model


def compute_in_fp32(model: nn.Module, kernels: Kernels) -> None:
    """On a CPU. With the native kernels, matrices stay in their own precision."""
    done: dict[Tensor, Any] = {}  # tied weights stay one
    for module in model.modules():
        packs = kernels.exact and not isinstance(module, nn.modules.conv._ConvNd)
        for name, weight in module._parameters.items():
            if weight is None or weight.is_meta or not weight.is_floating_point():
                continue
            if weight not in done:
                done[weight] = (
                    LazyWeight.of(weight.detach(), kernels)
                    if packs and weight.ndim in (2, 3) and weight.numel()
                    else nn.Parameter(weight.float(), requires_grad=False)
                )
            module._parameters[name] = done[weight]
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point():
                module._buffers[name] = buffer.float()


def renaming(model: Any) -> Callable[[str], str]:
    """A checkpoint's name for a tensor -> the model's, by transformers' own rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    known = model.state_dict()

    def rename(key: str) -> str:
        renamed: str = rename_source_key(key, rules, [], model.base_model_prefix, known)[0]
        return key if renamed not in known and key in known else renamed

    return cache(rename)


def _restore_fp32(model: Any, checkpoint: Checkpoint) -> None:
    """A 16-bit load rounds the few tensors that such a checkpoint keeps in fp32."""
    if precise := [t for t in checkpoint.stored.values() if t.dtype == torch.float32]:
        ours, loaded = renaming(model), model.state_dict(keep_vars=True)
        for stored in precise:
            tensor = loaded.get(ours(stored.name))
            if tensor is not None and tensor.shape == stored.shape and stored.shape:
                tensor.data = stored.read()


def _recompute_buffers(model: Any, config: ModelConfig) -> None:
    """A 16-bit load rounds constants that no file holds, such as Gemma's embedding scale."""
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
    owners = dict(skeleton.named_modules())
    rounded = [(path, name) for path, name in rounded if path in owners]
    for path, name in rounded:
        owners[path]._buffers[name] = model.get_submodule(path)._buffers[name].float()
    for module in skeleton.modules():
        module._is_hf_initialized = False
    skeleton.initialize_weights()
    for path, name in rounded:
        model.get_submodule(path)._buffers[name] = owners[path]._buffers[name]


def _check_report(name: str, report: dict[str, Any], whole: bool) -> None:
    """transformers fills what is missing or misshapen with random numbers."""
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ForedraftError(
            f"target {name} has {key} of shape {list(found)}, not {list(wanted)}; {MISMATCH}"
        )
    for key in sorted(report["missing_keys"]):
        raise ForedraftError(f"target {name} lacks the tensor {key}; {MISMATCH}")
    # Real checkpoints carry extras that their class does not build, such as an MTP module.
    if whole and (unused := sorted(report["unexpected_keys"])):
        log.warning(
            "Target %s has %d tensors that it does not use: %s", name, len(unused), unused[0]
        )


def _add_adapter(model: Any, adapter: Path, name: str) -> None:
    """In place and unmerged, since merging would round the update to the weights' precision."""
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
    for key in [*report.missing_keys, *report.unexpected_keys]:
        raise ForedraftError(f"adapter {adapter} and its target disagree on {key}; {fix}")
