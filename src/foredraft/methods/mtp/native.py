"""A target's own MTP weights, read from its shards, since transformers drops them on load.

transformers' table gives them the names of its `MtpModel`. Those of our `Mtp` differ in two parts.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.model import skeleton
from foredraft.nn import weights
from foredraft.nn.weights import Stored
from foredraft.targets.hf import mtp_model
from foredraft.targets.hf.mtp_table import MtpTable, mtp_keys
from foredraft.targets.interface import UnsupportedModel
from foredraft.targets.source import TargetSource

NATIVE = "native"  # the --drafter value that selects them

_OUR_PARTS = {"mtp_block": "block", "post_norm": "norm"}  # by transformers' names
_IN_MODULE = re.compile(r"layers\.(\d+)\.([^.]+)\.(.+)")
_OUR_NORM = re.compile(r"layers\.\d+\.(enorm|hnorm|norm)\.weight")
_SHARED_NORM = "shared_post_norm.weight"  # the one tensor of `MtpModel` that is in no module
_FP8_SCALE = "_scale_inv"  # appended to a matrix's name
_DEFAULT_FP8_BLOCK = (128, 128)
_OTHER_QUANTISED = ("weight_scale", "weight_packed", "qweight")  # endings of names that we refuse

_T = TypeVar("_T")


@dataclass(frozen=True)
class NativeModules:
    """The MTP modules in a target's checkpoint, and the conversion to and from our model's form."""

    source: TargetSource
    table: MtpTable
    # By transformers' names, before it fuses any. Modules may share a tensor.
    stored: dict[str, Stored]
    scales: dict[str, Stored]  # by the name of each matrix that is in FP8
    count: int

    @property
    def is_whole_model(self) -> bool:
        """Whether only transformers' own `MtpModel` can run them, and so they cannot be trained."""
        return mtp_model.needs_whole_model(self.source.config)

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
        model = skeleton(self.config(self.source.spec.vocabulary, modules), self.source)
        converted = _with_parts(self._converted(modules), _OUR_PARTS)
        for name in converted:
            if self._is_zero_centred_norm(name):
                converted[name] = converted[name].derived(lambda weight: 1 + weight.float())
        return self._checked(model, converted)

    def tensors_of_whole_model(self, model: nn.Module, modules: int) -> dict[str, Stored]:
        """The same, for a model whose child `whole` is transformers' own."""
        converted = self._converted(modules)
        return self._checked(model, {f"whole.{name}": each for name, each in converted.items()})

    def to_target_layout(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `tensors`: by the checkpoint's names, and in its precision."""
        centred = {
            name: tensor.float() - 1 if self._is_zero_centred_norm(name) else tensor
            for name, tensor in tensors.items()
        }
        their_parts = {ours: theirs for theirs, ours in _OUR_PARTS.items()}
        with _blaming_the_layout(self.source):
            unfused = self.table.revert(_with_parts(centred, their_parts))

        written: dict[str, Tensor] = {}
        last_trained = max(map(_module_index, tensors))
        for name, original in self.stored.items():
            if _module_index(name) > last_trained:
                continue
            tensor = unfused[name].float()
            dtype = original.read(slice(1)).dtype
            if name in self.scales:
                scales = self._fp8_scales(tensor, dtype)
                written[self.scales[name].name] = scales
                tensor = tensor / self._expand_scales(scales, tensor)
            tensor = tensor.to(dtype).contiguous()
            if original.name in self.table.shared and not tensor.equal(original.read()):
                raise ForedraftError(
                    f"the target reads {original.name} too, and these modules have another; "
                    "fine-tune the target's own again"
                )

            # Qwen's modules share some tensors, so one name may come up for several of ours.
            first_written = written.setdefault(original.name, tensor)
            if not first_written.float().equal(tensor.float()):
                raise ForedraftError(
                    f"the target's MTP modules share {original.name}, and these have one each; "
                    "train with --modules 1"
                )
        return {key: tensor for key, tensor in written.items() if key not in self.table.shared}

    def _converted(self, modules: int) -> dict[str, Stored]:
        """The first `modules` as transformers holds them. Each keeps its name in the files."""
        names = [name for name in self.stored if _module_index(name) < modules]
        with _blaming_the_layout(self.source):
            tensors = self.table.convert({name: self._read(name) for name in names})
        file = self.stored[names[0]].file
        return {
            name: Stored.of(file, self.stored[name].name if name in self.stored else name, tensor)
            for name, tensor in tensors.items()
        }

    def _checked(self, model: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
        """In a family that transformers does not map, a misfit is no sign of a damaged file."""
        expected = weights.checkpoint_tensors(model)
        unused = stored.keys() - expected.keys()
        if unused:
            raise _unknown_layout(self.source, f"nothing uses {stored[min(unused)].name}")
        if not mtp_model.is_mapped(self.source.config):
            for name, placeholder in expected.items():
                if name not in stored or stored[name].shape != placeholder.shape:
                    wanted = f"{name} of shape {list(placeholder.shape)}"
                    raise _unknown_layout(self.source, f"they have no {wanted}")
        weights.check(model, stored, f"the MTP module of {self.source.spec.name}")
        return stored

    def _is_zero_centred_norm(self, name: str) -> bool:
        """Whether the checkpoint's norm multiplies by 1 + weight, where ours does not."""
        return _OUR_NORM.fullmatch(name) is not None and self._has_zero_centred_norms

    @cached_property
    def _has_zero_centred_norms(self) -> bool:
        return mtp_model.has_zero_centred_norms(self.source.config)

    def _read(self, name: str) -> Tensor:
        """The tensor, dequantised if it is in FP8."""
        tensor = self.stored[name].read()
        if name not in self.scales:
            return tensor
        scales = self.scales[name].read().float()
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
    stored = stored or source.checkpoint.stored
    own_keys = mtp_keys(stored, source.spec.layers)
    if not own_keys:
        return None
    for key in own_keys:
        if key.endswith(_OTHER_QUANTISED):
            raise ForedraftError(
                f"the MTP weights of {source.spec.name} are quantised ({key}); "
                "use a checkpoint that keeps them in 16 bits or block-scaled FP8"
            )
    unscaled = [key for key in stored if not key.endswith(_FP8_SCALE)]
    with _blaming_the_layout(source):
        table = MtpTable(source.config, unscaled, source.spec.layers)
    keys = _keys_by_name(table, source)
    if not keys:  # there was only a copy of the embedding or the head
        return None
    return NativeModules(
        source=source,
        table=table,
        stored={name: stored[key] for name, key in keys.items()},
        scales={
            name: stored[key + _FP8_SCALE]
            for name, key in keys.items()
            if key + _FP8_SCALE in stored
        },
        count=1 + max(map(_module_index, keys)),
    )


def only_decodes(source: TargetSource) -> ForedraftError:
    """The error for any use but decoding, of modules that need transformers' whole model."""
    return ForedraftError(
        f"the MTP modules of {source.spec.name}, of type {source.spec.family}, run only on "
        "transformers' own cache, so they only decode; use --drafter native, or another method"
    )


def _keys_by_name(table: MtpTable, source: TargetSource) -> dict[str, str]:
    """The checkpoint's key for each of transformers' names.

    Qwen's modules share all but their decoder layers, and the table gives that to the first only.
    """
    keys = {}
    for key, name in table.names.items():
        if not (_IN_MODULE.fullmatch(name) or name == _SHARED_NORM) or name in keys:
            raise _unknown_layout(source, f"nothing uses {key}")
        keys[name] = key
    later_modules = set(map(_module_index, keys)) - {0}
    for name, key in list(keys.items()):
        has_module_number = re.search(r"\.\d+\.", key)
        if name.startswith("layers.0.") and not has_module_number:
            for module in later_modules:
                keys.setdefault(name.replace("layers.0.", f"layers.{module}.", 1), key)
    return keys


def _with_parts(by_name: Mapping[str, _T], parts: Mapping[str, str]) -> dict[str, _T]:
    """The same, with these parts of a module renamed."""

    def renamed(match: re.Match[str]) -> str:
        return f"layers.{match[1]}.{parts.get(match[2], match[2])}.{match[3]}"

    return {_IN_MODULE.sub(renamed, name): value for name, value in by_name.items()}


def _module_index(name: str) -> int:
    """0 for a tensor that is in no module."""
    match = _IN_MODULE.fullmatch(name)
    return int(match[1]) if match else 0


@contextmanager
def _blaming_the_layout(source: TargetSource) -> Iterator[None]:
    try:
        yield
    except UnsupportedModel as reason:
        raise _unknown_layout(source, str(reason)) from None


def _unknown_layout(source: TargetSource, reason: str) -> ForedraftError:
    return ForedraftError(
        f"the MTP weights of {source.spec.name}, of type {source.spec.family}, are not in a layout "
        f"that transformers' MtpModel maps ({reason}); use another method"
    )
