"""EAGLE-3 on disk, in the layout that vLLM, SGLang and TensorRT-LLM load.

The top-level list of taps uses our numbering. The list inside `eagle_config` names the layer that
a tap leaves, which is one lower. Each engine reads only one of them.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods import fields
from foredraft.methods.eagle3.config import Eagle3Config, default_taps
from foredraft.methods.eagle3.model import Eagle3
from foredraft.nn import weights
from foredraft.nn.latent import Latent
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import Ends, TargetSpec

log = logging.getLogger(__name__)

_LLAMA, _LATENT = "LlamaForCausalLMEagle3", "Eagle3DeepseekV2ForCausalLM"
_ARCHITECTURES = (_LLAMA, "Eagle3LlamaForCausalLM", _LATENT, "Eagle3DeepseekV3ForCausalLM")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
_TRAIN = "train an EAGLE-3 drafter with `foredraft train`"


class _Nested(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_fc: bool = False
    return_hidden_post_norm: bool = False
    eh_proj_before_attn: bool = False
    # Variants that are not implemented.
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True


class _File(fields.LlamaFields):
    """The fields of config.json that change what the drafter computes, RoPE aside."""

    target_hidden_size: PositiveInt | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = True
    fc_norm: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    eagle_config: _Nested = _Nested()
    llama_4_scaling: None = None


class _LatentFile(fields.Fields):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: int = Field(gt=0, multiple_of=2)
    v_head_dim: PositiveInt


def recognizes(name: str, config: Mapping[str, Any]) -> bool:
    """EAGLE-1 too, so that it can be refused by name."""
    names = config.get("architectures")
    if any(names == [known] for known in _ARCHITECTURES) or _named_eagle1(config):
        return True
    # The original releases kept the target's class name. Only EAGLE-3 has a draft vocabulary.
    if "draft_vocab_size" in config:
        return names == ["LlamaForCausalLM"]
    shallow = config.get("num_hidden_layers") == 1 and str(names).endswith("ForCausalLM']")
    return shallow and "fc.weight" in weights.open_weights(name, "drafter")


def _named_eagle1(config: Mapping[str, Any]) -> bool:
    named = re.search(r"(?<!P)Eagle(?!3)", str(config.get("architectures")))
    return bool(named) or config.get("speculators_model_type") == "eagle"


def read(
    name: str, raw: Mapping[str, Any], spec: TargetSpec
) -> tuple[Eagle3Config, dict[str, Stored], Tensor]:
    """The config, the checked tensors by our names, and the target's id for each head row."""
    config = _read_config(name, raw, spec)
    found = weights.open_weights(name, "drafter")
    stored = dict(found)
    for key in found:
        ours = key.replace("midlayer.", "layers.0.")
        # Engines disagree on the name of an ordinary layer's first norm, so files may have both.
        first = "" if config.eh_proj_before_attn else "(?!0)"
        if re.fullmatch(rf"layers\.{first}\d+\.hidden_norm\.weight", ours):
            stored.setdefault(ours.replace("hidden_norm", "input_layernorm"), stored.pop(key))
        elif ours not in found:
            stored[ours] = stored.pop(key)
    config = replace(config, own_embedding="embed_tokens.weight" in stored)
    if not config.own_embedding:
        fields.check_sizes(name, spec, embedding_width=(config.shape.width, spec.end_widths[0]))
    with torch.device("meta"):
        weights.check(Eagle3(config), stored, f"drafter {name}", extra=fields.VOCABULARY_MAPS)
    return config, stored, fields.read_vocabulary(name, stored, config.draft_vocabulary, spec)


def _read_config(name: str, raw: Mapping[str, Any], spec: TargetSpec) -> Eagle3Config:
    nested = raw.get("eagle_config") if isinstance(raw.get("eagle_config"), dict) else {}
    assert nested is not None
    original = "Eagle3" not in str(raw.get("architectures")) and "draft_vocab_size" not in raw
    if original or _named_eagle1(raw) or nested.get("use_aux_hidden_state") is False:
        raise ForedraftError(f"drafter {name} is EAGLE-1, which is not supported; {_TRAIN}")
    if nested.get("parallel_draft_step") not in (None, 1):
        raise ForedraftError(
            f"drafter {name} has ModelOpt's parallel-draft heads, which are not supported; {_TRAIN}"
        )
    with fields.reading(name):
        file, rope, latent = _File.read(raw), Rope.from_config(raw), None
        if file.sliding_window and file.use_sliding_window:
            raise ValueError("it has a sliding window")
        if raw.get("kv_lora_rank"):
            latent = Latent(**_LatentFile.read(raw).model_dump())
            file.head_dim, file.num_key_value_heads = latent.dim, None
        shape = file.shape

    target_width = file.target_hidden_size or file.hidden_size
    fields.check_sizes(
        name,
        spec,
        width=(target_width, spec.shape.width),
        vocabulary=(file.vocab_size, spec.vocabulary),
    )
    return Eagle3Config(
        shape=shape,
        rope=rope,
        layers=file.num_hidden_layers,
        taps=_read_taps(name, file, spec),
        target_width=target_width,
        vocabulary=file.vocab_size,
        draft_vocabulary=file.draft_vocab_size or file.vocab_size,
        latent=latent,
        eh_proj_before_attn=file.eagle_config.eh_proj_before_attn,
        fc_norm=file.fc_norm,
        norm_before_fc=file.norm_before_fc or file.eagle_config.norm_before_fc,
        norm_before_residual=file.norm_before_residual,
        norm_output=file.norm_output or file.eagle_config.return_hidden_post_norm,
    )


def _read_taps(name: str, file: _File, spec: TargetSpec) -> tuple[int, ...]:
    top = tuple(file.eagle_aux_hidden_state_layer_ids or ())
    nested = tuple(layer + 1 for layer in file.eagle_config.eagle_aux_hidden_state_layer_ids or ())
    taps = fields.check_saved_taps(name, top or nested or default_taps(spec.layers), spec)
    if not top and not nested:
        log.warning("Drafter %s does not list its taps; assuming %s.", name, list(taps))
    elif top and nested and top != nested:
        log.warning("Drafter %s has two lists of taps that disagree; using %s.", name, list(taps))
    return taps


def write(
    config: Eagle3Config, tensors: dict[str, Tensor], ids: Tensor, target: Ends
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    for layer in range(0 if config.eh_proj_before_attn else 1, config.layers):
        ours = f"layers.{layer}.input_layernorm.weight"
        norm = tensors.pop(ours) if config.eh_proj_before_attn else tensors[ours].clone()
        tensors[f"layers.{layer}.hidden_norm.weight"] = norm
    if config.layers == 1:
        tensors = {key.replace("layers.0.", "midlayer."): value for key, value in tensors.items()}

    rope = config.rope
    if (
        config.latent and rope.rope_type == "default"
    ):  # vLLM's MLA needs YaRN; this one does nothing
        same = {"factor": 1.0, "original_max_position_embeddings": target.spec.context}
        rope = rope.model_copy(update={"rope_type": "yarn", **same})
    sizes = fields.write_sizes(config.shape, rope, config.layers, target)
    nested = {"use_aux_hidden_state": True, "norm_before_fc": config.norm_before_fc}
    if config.latent:
        del sizes["head_dim"]
        sizes |= asdict(config.latent)
    if config.target_width != config.shape.width:
        sizes["target_hidden_size"] = config.target_width
    if config.eh_proj_before_attn:
        nested["eh_proj_before_attn"] = True
    return {
        "architectures": [_LATENT if config.latent else _LLAMA],
        "model_type": "deepseek_v3" if config.latent else "llama",
        **sizes,
        "draft_vocab_size": config.draft_vocabulary,
        **{flag: getattr(config, flag) for flag in _FLAGS},
        _TAPS: list(config.taps),
        "eagle_config": nested | {_TAPS: [tap - 1 for tap in config.taps]},
    }, tensors | fields.write_vocabulary(ids, target.spec)
