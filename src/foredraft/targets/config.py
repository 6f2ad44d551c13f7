"""The one place that reads a target's config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import read_json
from foredraft.core.options import describe
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec


@dataclass(frozen=True)
class _Family:
    """A switch is a constant, or the name of the config field that sets it."""

    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    windowed: bool = True


_FAMILIES = {
    "llama": _Family("attention_bias", "attention_bias", "mlp_bias", windowed=False),
    "mistral": _Family(),
    "qwen2": _Family(qkv_bias=True),
    "qwen3": _Family("attention_bias", "attention_bias", qk_norm=True),
}


def read_spec(name: str, folder: Path) -> TargetSpec:
    stored = read_json(folder / "config.json")
    kind = stored.get("model_type")
    if "draft_vocab_size" in stored:
        raise ForedraftError(f"{name} is a drafter; name its target, and pass it as --drafter")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise ForedraftError(
            f"target {name} has model type {kind!r}; use a model of type {', '.join(_FAMILIES)}"
        )

    from transformers import AutoConfig

    try:
        # transformers fills in each family's defaults, which differ.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    except Exception as error:  # its validators raise many types
        raise ForedraftError(
            f"transformers rejects the config of {name} ({' '.join(str(error).split()):.200}); "
            "restore config.json"
        ) from None
    try:
        return _build_spec(name, kind, config, _end_tokens(folder, config))
    except ValueError as error:
        cause = describe(error) if isinstance(error, ValidationError) else first_line(error)
        raise ForedraftError(f"target {name} is unsupported: {cause}; use another model") from None


def _build_spec(name: str, kind: str, config: dict[str, Any], ends: tuple[int, ...]) -> TargetSpec:
    family = _FAMILIES[kind]
    if config.get("quantization_config"):
        raise ValueError("its weights are quantised")
    if config["hidden_act"] != "silu":
        raise ValueError(f"hidden_act is {config['hidden_act']!r}, not 'silu'")

    def switch(value: bool | str) -> bool:
        return bool(config.get(value)) if isinstance(value, str) else value

    heads = config["num_attention_heads"]
    shape = LayerShape(
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        eps=config["rms_norm_eps"],
        qkv_bias=switch(family.qkv_bias),
        out_bias=switch(family.out_bias),
        mlp_bias=switch(family.mlp_bias),
        qk_norm=family.qk_norm,
    )
    window = config.get("sliding_window") if family.windowed else None
    kinds = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    for unknown in set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of type {unknown!r}")
    return TargetSpec(
        name=name,
        family=kind,
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        shape=shape,
        rope=Rope.from_config(config),
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        tied=bool(config.get("tie_word_embeddings")),
        end_tokens=ends,
    )


def _end_tokens(folder: Path, config: dict[str, Any]) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.exists() else None
    if ids is None:
        ids = config.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())
