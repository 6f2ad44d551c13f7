"""A target's own MTP weights, read from its shards, since transformers drops them on load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.model import Mtp
from foredraft.nn import weights
from foredraft.nn.weights import Stored
from foredraft.targets.interface import UnsupportedModel
from foredraft.targets.source import TargetSource

NATIVE = "native"

# A checkpoint's name for each of a module's own parts, and ours.
_DEEPSEEK = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head.norm": "norm"}
_QWEN = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj"}
_QWEN |= {"norm": "norm"}
_COPIES = ("embed_tokens.", "shared_head.head.")  # of the target's ends
_SCALE = "_scale_inv"
_EXPERT = ("gate", "up", "down")


@dataclass(frozen=True)
class NativeModules:
    source: TargetSource
    stored: dict[str, Stored]  # by our names, but with experts apart and any FP8 scales beside
    count: int

    def config(self, draft_vocabulary: int, modules: int | None = None) -> MtpConfig:
        spec = self.source.spec
        # EXAONE's module has a dense MLP, like its first layer.
        like = 0 if spec.family == "exaone_moe" else self.source.config.last_attention_index
        sizes = modules or self.count, spec.vocabulary, draft_vocabulary
        return MtpConfig(spec.shape, spec.rope, *sizes, like_layer=like % spec.layers)

    def tensors(self, modules: int) -> dict[str, Stored]:
        """The first `modules`, converted to what our model holds, and checked against it."""
        spec = self.source.spec
        wanted = {key: t for key, t in self.stored.items() if int(key.split(".")[1]) < modules}
        tensors = {key: self._read(key) for key in wanted if not key.endswith(_SCALE)}
        _fuse_experts(tensors)
        for key in filter(self._is_offset, tensors):
            tensors[key] = 1 + tensors[key].float()
        file = next(iter(wanted.values())).file
        converted = {key: Stored.of(file, key, tensor) for key, tensor in tensors.items()}
        model = skeleton(self.config(spec.vocabulary, modules), self.source)
        weights.check(model, converted, f"the MTP module of {spec.name}")
        return converted

    def restored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `tensors`: by the checkpoint's names, in its precision."""
        written: dict[str, Tensor] = {}
        for key, stored in self.stored.items():
            expert = re.fullmatch(r"(.+experts)\.(\d+)\.(gate|up|down)_proj\.weight", key)
            if key in tensors:
                tensor = tensors[key].float() - int(self._is_offset(key))
            elif expert and f"{expert[1]}.down_proj" in tensors:
                gate_up, down = (tensors[f"{expert[1]}.{n}_proj"] for n in ("gate_up", "down"))
                parts = *gate_up[int(expert[2])].chunk(2), down[int(expert[2])]
                tensor = parts[_EXPERT.index(expert[3])].float()
            else:  # a scale, or a module that was not trained
                continue
            dtype = stored.read(slice(1)).dtype
            if scales := self.stored.get(key + _SCALE):
                blocks = self._block_size()
                peaks = F.max_pool2d(tensor.abs()[None], blocks, ceil_mode=True)[0]
                written[scales.name] = peaks.clamp(min=1e-12) / torch.finfo(dtype).max
                tensor = tensor / self._spread(written[scales.name], tensor)
            tensor = tensor.to(dtype).contiguous()
            if not written.setdefault(stored.name, tensor).float().equal(tensor.float()):
                raise ForedraftError(
                    f"the target's MTP modules share {stored.name}, and these have one each; "
                    "train with --modules 1"
                )
        return written

    def _is_offset(self, key: str) -> bool:
        """Whether the checkpoint's norm multiplies by 1 + weight, where ours does not."""
        ours = re.fullmatch(r"layers\.\d+\.(enorm|hnorm|norm)\.weight", key)
        return bool(ours) and self.source.spec.family.startswith(("qwen3_next", "qwen3_5"))

    def _read(self, key: str) -> Tensor:
        tensor = self.stored[key].read()
        if key + _SCALE not in self.stored:
            return tensor
        scale = self._spread(self.stored[key + _SCALE].read().float(), tensor)
        return (tensor.float() * scale).to(self.source.checkpoint.dtype)

    def _block_size(self) -> list[int]:
        method = getattr(self.source.config.whole, "quantization_config", None) or {}
        return list(method.get("weight_block_size") or (128, 128))

    def _spread(self, scale: Tensor, matrix: Tensor) -> Tensor:
        """FP8 has one scale for each block of a matrix."""
        for dim, size in zip((-2, -1), self._block_size(), strict=True):
            scale = scale.repeat_interleave(size, dim).narrow(dim, 0, matrix.shape[dim])
        return scale


def skeleton(config: MtpConfig, source: TargetSource) -> Mtp:
    try:
        with torch.device("meta"):
            return Mtp(config, source.config)
    except UnsupportedModel as reason:
        raise ForedraftError(
            f"the MTP modules of {source.spec.name}, of type {source.spec.family}, cannot be run, "
            f"since {reason}; use another method"
        ) from None


def find_native(
    source: TargetSource, stored: Mapping[str, Stored] | None = None
) -> NativeModules | None:
    """None if the target has no MTP weights. Those in an unknown layout are refused."""
    stored, depth = stored or source.checkpoint.stored, source.spec.layers
    ours: dict[str, Stored] = {}
    shared: dict[str, Stored] = {}  # Qwen's modules have all but their layer in common
    for key, tensor in stored.items():
        part, _, kind = key.rpartition(".")
        if (found := re.fullmatch(r"(?:model\.)?mtp\.layers\.(\d+)\.(.+)", key)) is not None:
            ours[f"layers.{found[1]}.block.{found[2]}"] = tensor
        elif (name := part.removeprefix("model.").removeprefix("mtp.")) in _QWEN and "mtp." in key:
            shared[f"{_QWEN[name]}.{kind}"] = tensor
        elif (found := re.fullmatch(r"model\.(?:language_model\.)?layers\.(\d+)\.(.+)", key)) and (
            module := int(found[1]) - depth
        ) >= 0:
            name = found[2].rpartition(".")[0]
            if not found[2].startswith(_COPIES):
                rest = f"{_DEEPSEEK[name]}.{kind}" if name in _DEEPSEEK else f"block.{found[2]}"
                ours[f"layers.{module}.{rest}"] = tensor
        elif re.search(r"(^|\.)(mtp|nextn)", key):
            raise _refusal(source, f"it has the tensor {key}")
    if not ours and not shared:
        return None
    for tensor in ours.values():
        if tensor.name.endswith(("weight_scale", "weight_packed", "qweight")):
            raise ForedraftError(
                f"the MTP weights of {source.spec.name} are quantised ({tensor.name}); "
                "use a checkpoint that keeps them in 16 bits or block-scaled FP8"
            )
    count = 1 + max((int(key.split(".")[1]) for key in ours), default=0)
    ours |= {f"layers.{n}.{name}": tensor for n in range(count) for name, tensor in shared.items()}
    if "layers.0.eh_proj.weight" not in ours:
        raise _refusal(source, "it has no matrix named eh_proj or fc")
    return NativeModules(source, ours, count)


def _refusal(source: TargetSource, reason: str) -> ForedraftError:
    return ForedraftError(
        f"the MTP weights of {source.spec.name}, of type {source.spec.family}, are not in "
        f"DeepSeek's or Qwen's layout ({reason}); use another method"
    )


def _fuse_experts(tensors: dict[str, Tensor]) -> None:
    """Checkpoints keep each expert's matrices apart, and transformers' layers stack them."""
    first = ".0.down_proj.weight"
    for owner in [key.removesuffix(first) for key in tensors if key.endswith(f"experts{first}")]:
        experts: list[list[Tensor]] = []
        while all(f"{owner}.{len(experts)}.{n}_proj.weight" in tensors for n in _EXPERT):
            experts.append(
                [tensors.pop(f"{owner}.{len(experts)}.{n}_proj.weight") for n in _EXPERT]
            )
        if experts:
            tensors[f"{owner}.gate_up_proj"] = torch.stack([torch.cat(e[:2]) for e in experts])
            tensors[f"{owner}.down_proj"] = torch.stack([e[2] for e in experts])
