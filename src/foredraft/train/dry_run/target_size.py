"""How large a target is, from its config alone."""

from dataclasses import dataclass
from typing import Any, Self

from foredraft.targets.interface import UnsupportedModel
from foredraft.targets.native.decoder import NativeConfig
from foredraft.targets.source import TargetSource

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_KV_BYTES = 2
_FOUR_BIT_METHODS = ("mxfp4", "nvfp4", "awq", "gptq")


@dataclass(frozen=True)
class TargetSize:
    """A target's weights and KV cache."""

    parameters: int
    active_parameters: int  # that one token is multiplied by
    weight_bytes: int
    kv_bytes_per_token: int
    shards: bool  # whether --tensor-parallel can run it

    @classmethod
    def of(cls, source: TargetSource) -> Self:
        config = source.config
        spec = source.spec
        sizes = {name: each.numel() for name, each in config.skeleton().named_parameters()}
        total = sum(sizes.values())
        in_experts = sum(size for name, size in sizes.items() if ".experts." in name)
        chosen = _first(config.text, _EXPERTS_PER_TOKEN)
        experts = _first(config.text, _EXPERTS)
        idle = in_experts * (experts - chosen) // experts if chosen and experts else 0
        kinds = config.layer_kinds or ["attention"] * spec.layers
        cached_layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
        cached_values = 2 * spec.shape.kv_heads * spec.shape.head_dim
        if latent := _first(config.text, ("kv_lora_rank",)):
            cached_values = latent + _first(config.text, ("qk_rope_head_dim",))
        return cls(
            parameters=total,
            active_parameters=total - idle,
            weight_bytes=source.weight_bytes if source.has_weights else _bytes(source, total),
            kv_bytes_per_token=cached_layers * cached_values * _KV_BYTES,
            shards=_can_be_sharded(source),
        )

    def bytes_read(self, num_tokens: int) -> float:
        """By a pass of so many tokens, each of which may go to other experts."""
        return self.weight_bytes * min(1, num_tokens * self.active_parameters / self.parameters)


def _first(config: Any, names: tuple[str, ...]) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _bytes(source: TargetSource, parameters: int) -> int:
    quantisation = source.config.stored.get("quantization_config")
    if not quantisation:
        return parameters * source.expected_dtype.itemsize
    has_4_bits = quantisation.get("quant_method") in _FOUR_BIT_METHODS or quantisation.get(
        "load_in_4bit"
    )
    return parameters * (quantisation.get("bits") or (4 if has_4_bits else 8)) // 8


def _can_be_sharded(source: TargetSource) -> bool:
    try:
        NativeConfig.read(source.config, source.spec)
    except UnsupportedModel:
        return False
    return len(source.folders) <= 1  # it has no adapter
