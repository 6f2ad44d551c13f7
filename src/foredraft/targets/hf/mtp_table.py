"""A target's MTP tensors under the names of transformers' `MtpModel`, by its own table.

Those names are `layers.{module}.{part}`, with the decoder layer as the part `mtp_block`.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.mtp_model import is_mapped, mtp_skeleton
from foredraft.targets.interface import UnsupportedModel
from foredraft.targets.quiet import summary

_MTP_NAME = re.compile(r"(^|\.)(mtp|nextn)")
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")
_TEXT_LAYER = re.compile(r"model\.layers\.(\d+)\.")
# The table has had Qwen's layout only since transformers 5.20.
_QWEN_BEFORE_5_20 = (
    (r"^layers\.(\d+)\.(?!mtp_block|enorm|hnorm|eh_proj|post_norm)", r"layers.\1.mtp_block."),
    (r"^fc\.", "layers.0.eh_proj."),
    (r"^pre_fc_norm_embedding\.", "layers.0.enorm."),
    (r"^pre_fc_norm_hidden\.", "layers.0.hnorm."),
    (r"^norm\.", "layers.0.post_norm."),
)


def mtp_keys(keys: Iterable[str], num_layers: int) -> list[str]:
    """The keys of a checkpoint that say MTP, or that number a layer past the target's last."""
    return [key for key in keys if _MTP_NAME.search(key) or _layer_number(key) >= num_layers]


class MtpTable:
    """transformers' renamings and conversions for one checkpoint's MTP tensors, in both directions.

    Attributes:
        names: Each key's new name, before any conversion fuses or splits tensors. Copies of the
            target's embedding and head are left out.
        shared: The keys among them that the target itself reads too.
    """

    def __init__(self, config: ModelConfig, keys: Collection[str], num_layers: int) -> None:
        """`keys` are all those of the checkpoint."""
        from transformers.core_model_loading import WeightConverter, WeightRenaming
        from transformers.modeling_layers import MtpModel

        model = config.skeleton()
        own = mtp_keys(keys, num_layers)
        patterns = getattr(model, "_keys_shared_with_mtp", ())
        self.shared = {key for key in keys if any(re.search(each, key) for each in patterns)}

        rules = [
            WeightRenaming(f"layers.{number}.", f"layers.{number - num_layers}.mtp_block.")
            for number in sorted({_layer_number(key) for key in own})
            if number >= num_layers
        ]
        rules += _rules_of(model, config)
        copies = MtpModel._keys_to_ignore_on_load_unexpected
        self.names: dict[str, str] = {}
        for key in [*own, *self.shared]:
            name = _TEXT_PREFIX.sub("model.", key)
            for rule in rules:
                if isinstance(rule, WeightRenaming):
                    name, _ = rule.rename_source_key(name)
            if not any(re.search(each, name) for each in copies):
                self.names[key] = name
        self._converters = [
            rule
            for rule in rules
            if isinstance(rule, WeightConverter)
            and any(rule.rename_source_key(name)[1] for name in self.names.values())
        ]
        # Some conversions look up the shape of the tensor that they make.
        self._model = model
        if self._converters and is_mapped(config):
            numbers = re.findall(r"^layers\.(\d+)\.", "\n".join(self.names.values()), re.MULTILINE)
            self._model = mtp_skeleton(model, config, 1 + max(map(int, numbers), default=0))

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From tensors by their new names to the model's, whose experts are stacked, say."""
        return self._apply(self._converters, tensors)

    def revert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `convert`."""
        return self._apply((rule.reverse_transform() for rule in self._converters), tensors)

    def _apply(self, converters: Iterable[Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import dot_natural_key

        left = {name: tensors[name] for name in sorted(tensors, key=dot_natural_key)}
        converted: dict[str, Any] = {}
        try:
            for converter in converters:
                groups: dict[str, Any] = {}  # a copy of it for each tensor that it makes
                for name in list(left):
                    new_name, pattern = converter.rename_source_key(name)
                    if pattern is None:
                        continue
                    if new_name not in groups:
                        groups[new_name] = copy.deepcopy(converter)
                    groups[new_name].add_tensor(new_name, name, pattern, left.pop(name))
                for new_name, group in groups.items():
                    converted |= group.convert(new_name, self._model, self._model.config)
        except Exception as error:  # each conversion fails in its own way on a missing part
            raise UnsupportedModel(f"their conversion fails: {summary(error)}") from None
        unlisted = {name: t[0] if isinstance(t, list) else t for name, t in converted.items()}
        return left | unlisted


def _layer_number(key: str) -> int:
    """Of the text decoder's layer that the key belongs to, or -1."""
    match = _TEXT_LAYER.match(_TEXT_PREFIX.sub("model.", key))
    return int(match[1]) if match else -1


def _rules_of(model: Any, config: ModelConfig) -> list[Any]:
    """`MtpModel`'s table, and then the target's, which names the parts of a decoder layer."""
    from transformers.conversion_mapping import (
        get_checkpoint_conversion_mapping,
        get_model_conversion_mapping,
    )
    from transformers.core_model_loading import WeightRenaming

    rules = list(get_checkpoint_conversion_mapping("MtpModel"))
    if not any("pre_fc_norm" in pattern for rule in rules for pattern in rule.source_patterns):
        rules += [WeightRenaming(*pair) for pair in _QWEN_BEFORE_5_20]
    rules += get_model_conversion_mapping(model)
    if config.text.model_type != config.whole.model_type:
        # A vision model's rules for its text layers apply only under their own path.
        rules += get_checkpoint_conversion_mapping(config.text.model_type) or []
    return rules
