"""A target's own MTP weights, read from its shards, since transformers drops them on load.

Our names for them are those of `Mtp`: `layers.{module}.{part}`, with the decoder layer as `block`.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.model import skeleton
from foredraft.nn import weights
from foredraft.nn.weights import Stored
from foredraft.targets.source import TargetSource

NATIVE = "native"  # the --drafter value that selects them

# From a checkpoint's name for each part of a module outside its decoder layer, to ours.
_DEEPSEEK_PARTS = {
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "shared_head.norm": "norm",
}
_QWEN_PARTS = {
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc": "eh_proj",
    "norm": "norm",
}
# DeepSeek's modules come with copies of the target's embedding and head, which are not read.
_DEEPSEEK_COPIES = ("embed_tokens.", "shared_head.head.")
_FP8_SCALE = "_scale_inv"  # appended to a matrix's name
_DEFAULT_FP8_BLOCK = (128, 128)
_OTHER_QUANTISED = ("weight_scale", "weight_packed", "qweight")  # endings of names that we refuse


@dataclass(frozen=True)
class NativeModules:
    """The MTP modules in a target's checkpoint, and the conversion to and from our model's form."""

    source: TargetSource
    stored: dict[str, Stored]  # by our names, but with experts unfused and any FP8 scales beside
    count: int

    def config(self, draft_vocabulary: int, modules: int | None = None) -> MtpConfig:
        """The config of the first `modules`, which by default are all."""
        spec = self.source.spec
        if spec.family == "exaone_moe":  # its module has a dense MLP, like its first layer
            like_layer = 0
        else:
            like_layer = self.source.config.last_attention_index % spec.layers
        return MtpConfig(
            shape=spec.shape,
            rope=spec.rope,
            modules=modules or self.count,
            vocabulary=spec.vocabulary,
            draft_vocabulary=draft_vocabulary,
            like_layer=like_layer,
        )

    def tensors(self, modules: int) -> dict[str, Stored]:
        """The first `modules`, converted to what our model holds, and checked against it."""
        spec = self.source.spec
        names = [name for name in self.stored if _module_index(name) < modules]
        tensors = {name: self._read(name) for name in names if not name.endswith(_FP8_SCALE)}
        _fuse_experts(tensors)
        for name in tensors:
            if self._is_zero_centred_norm(name):
                tensors[name] = 1 + tensors[name].float()
        file = self.stored[names[0]].file
        converted = {name: Stored.of(file, name, tensor) for name, tensor in tensors.items()}
        model = skeleton(self.config(spec.vocabulary, modules), self.source)
        weights.check(model, converted, f"the MTP module of {spec.name}")
        return converted

    def to_target_layout(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `tensors`: by the checkpoint's names, and in its precision."""
        written: dict[str, Tensor] = {}
        for name, original in self.stored.items():
            tensor = tensors[name] if name in tensors else _unfused_expert(name, tensors)
            if tensor is None:  # an FP8 scale, or part of a module that was not trained
                continue
            tensor = tensor.float()
            if self._is_zero_centred_norm(name):
                tensor = tensor - 1
            dtype = original.read(slice(1)).dtype
            if name + _FP8_SCALE in self.stored:
                scales = self._fp8_scales(tensor, dtype)
                written[self.stored[name + _FP8_SCALE].name] = scales
                tensor = tensor / self._expand_scales(scales, tensor)
            tensor = tensor.to(dtype).contiguous()

            # Qwen's modules share some tensors, so one name may come up for several of ours.
            first_written = written.setdefault(original.name, tensor)
            if not first_written.float().equal(tensor.float()):
                raise ForedraftError(
                    f"the target's MTP modules share {original.name}, and these have one each; "
                    "train with --modules 1"
                )
        return written

    def _is_zero_centred_norm(self, name: str) -> bool:
        """Whether the checkpoint's norm multiplies by 1 + weight, where ours does not."""
        is_our_norm = re.fullmatch(r"layers\.\d+\.(enorm|hnorm|norm)\.weight", name) is not None
        return is_our_norm and self.source.spec.family.startswith(("qwen3_next", "qwen3_5"))

    def _read(self, name: str) -> Tensor:
        """The tensor, dequantised if it is in FP8."""
        tensor = self.stored[name].read()
        if name + _FP8_SCALE not in self.stored:
            return tensor
        scales = self.stored[name + _FP8_SCALE].read().float()
        dequantised = tensor.float() * self._expand_scales(scales, tensor)
        return dequantised.to(self.source.checkpoint.dtype)

    def _fp8_block_size(self) -> list[int]:
        """The rows and columns of a matrix that share one scale."""
        quantization = getattr(self.source.config.whole, "quantization_config", None) or {}
        return list(quantization.get("weight_block_size") or _DEFAULT_FP8_BLOCK)

    def _fp8_scales(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        """For each block, the scale that maps its largest value to the largest of `dtype`."""
        peaks = F.max_pool2d(matrix.abs()[None], self._fp8_block_size(), ceil_mode=True)[0]
        return peaks.clamp(min=1e-12) / torch.finfo(dtype).max

    def _expand_scales(self, scales: Tensor, matrix: Tensor) -> Tensor:
        """Repeat each block's scale over its block, to the shape of `matrix`."""
        for dim, size in zip((-2, -1), self._fp8_block_size(), strict=True):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, matrix.shape[dim])
        return scales


def find_native(
    source: TargetSource, stored: Mapping[str, Stored] | None = None
) -> NativeModules | None:
    """The MTP modules among the `stored` tensors, which by default are the target's.

    None if there are none. Those in an unknown layout are refused.
    """
    per_module, shared = _collect(source, stored or source.checkpoint.stored)
    if not per_module and not shared:
        return None
    for tensor in per_module.values():
        if tensor.name.endswith(_OTHER_QUANTISED):
            raise ForedraftError(
                f"the MTP weights of {source.spec.name} are quantised ({tensor.name}); "
                "use a checkpoint that keeps them in 16 bits or block-scaled FP8"
            )
    count = 1 + max(map(_module_index, per_module), default=0)
    for module in range(count):
        for name, tensor in shared.items():
            per_module[f"layers.{module}.{name}"] = tensor
    if "layers.0.eh_proj.weight" not in per_module:
        raise _unknown_layout(source, "it has no matrix named eh_proj or fc")
    return NativeModules(source, per_module, count)


def _collect(
    source: TargetSource, stored: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The MTP tensors by our names: those of single modules, and those that all modules share.

    Qwen's modules are under `mtp.`, and share all but their decoder layer. DeepSeek's are numbered
    as further layers of the target.
    """
    per_module = {}
    shared = {}
    for key, tensor in stored.items():
        owner, _, parameter = key.rpartition(".")
        qwen_part = owner.removeprefix("model.").removeprefix("mtp.")
        qwen_layer = re.fullmatch(r"(?:model\.)?mtp\.layers\.(\d+)\.(.+)", key)
        model_layer = re.fullmatch(r"model\.(?:language_model\.)?layers\.(\d+)\.(.+)", key)
        if qwen_layer:
            per_module[f"layers.{qwen_layer[1]}.block.{qwen_layer[2]}"] = tensor
        elif qwen_part in _QWEN_PARTS and "mtp." in key:
            shared[f"{_QWEN_PARTS[qwen_part]}.{parameter}"] = tensor
        elif model_layer and int(model_layer[1]) >= source.spec.layers:
            module = int(model_layer[1]) - source.spec.layers
            if not model_layer[2].startswith(_DEEPSEEK_COPIES):
                per_module[f"layers.{module}.{_from_deepseek(model_layer[2])}"] = tensor
        elif re.search(r"(^|\.)(mtp|nextn)", key):
            raise _unknown_layout(source, f"it has the tensor {key}")
    return per_module, shared


def _from_deepseek(name: str) -> str:
    """Our name for a tensor within one of DeepSeek's modules."""
    part, _, parameter = name.rpartition(".")
    if part in _DEEPSEEK_PARTS:
        return f"{_DEEPSEEK_PARTS[part]}.{parameter}"
    return f"block.{name}"


def _module_index(name: str) -> int:
    return int(name.split(".")[1])


def _unknown_layout(source: TargetSource, reason: str) -> ForedraftError:
    return ForedraftError(
        f"the MTP weights of {source.spec.name}, of type {source.spec.family}, are not in "
        f"DeepSeek's or Qwen's layout ({reason}); use another method"
    )


def _fuse_experts(tensors: dict[str, Tensor]) -> None:
    """Stack the experts' matrices as transformers' layers do. Checkpoints keep each one apart.

    With E experts of width I, `gate_up_proj` is [E, 2 * I, H] and `down_proj` is [E, H, I].
    """
    first_expert = ".0.down_proj.weight"
    prefixes = [
        name.removesuffix(first_expert)
        for name in tensors
        if name.endswith(f"experts{first_expert}")
    ]
    for prefix in prefixes:
        gate_ups = []
        downs = []
        for expert in itertools.count():
            names = [f"{prefix}.{expert}.{part}_proj.weight" for part in ("gate", "up", "down")]
            if not all(name in tensors for name in names):
                break
            gate, up, down = (tensors.pop(name) for name in names)
            gate_ups.append(torch.cat([gate, up]))
            downs.append(down)
        if downs:
            tensors[f"{prefix}.gate_up_proj"] = torch.stack(gate_ups)
            tensors[f"{prefix}.down_proj"] = torch.stack(downs)


def _unfused_expert(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """One expert's matrix, cut from the fused `tensors`. None if they hold no such `name`."""
    match = re.fullmatch(r"(.+experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
    if match is None:
        return None
    prefix, expert, part = match.groups()
    if f"{prefix}.down_proj" not in tensors:
        return None
    if part == "down":
        return tensors[f"{prefix}.down_proj"][int(expert)]
    gate, up = tensors[f"{prefix}.gate_up_proj"][int(expert)].chunk(2)
    return gate if part == "gate" else up
