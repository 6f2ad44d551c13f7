"""EAGLE-3 on disk, in the layout that vLLM, SGLang and TensorRT-LLM load.

The top-level list of taps uses our numbering. The list inside `eagle_config` names the layer that
a tap leaves, which is one lower. Each engine reads only one of them.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.options import describe
from foredraft.methods.eagle3.config import Eagle3Config, default_taps, taps_fit
from foredraft.methods.eagle3.model import Eagle3
from foredraft.nn import weights
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import TargetSpec

log = logging.getLogger(__name__)

_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")


class _Nested(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_fc: bool = False
    return_hidden_post_norm: bool = False
    # Variants that are not implemented.
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    eh_proj_before_attn: Literal[False] = False


class _File(BaseModel):
    """The fields of config.json that change what the drafter computes, RoPE aside."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = True
    fc_norm: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    eagle_config: _Nested = _Nested()


def recognizes(config: Mapping[str, Any]) -> bool:
    # The original release kept Llama's class name, and is told apart by its draft vocabulary.
    names = config.get("architectures")
    original = names == ["LlamaForCausalLM"] and "draft_vocab_size" in config
    return original or any(names == [name] for name in _ARCHITECTURES)


def read_config(name: str | Path, raw: Mapping[str, Any], spec: TargetSpec) -> Eagle3Config:
    try:
        file = _File.model_validate({key: value for key, value in raw.items() if value is not None})
        if file.sliding_window and file.use_sliding_window:
            raise ValueError("it has a sliding window")
        heads = file.num_attention_heads
        shape = LayerShape(
            width=file.hidden_size,
            mlp_width=file.intermediate_size,
            heads=heads,
            kv_heads=file.num_key_value_heads or heads,
            head_dim=file.head_dim or file.hidden_size // heads,
            eps=file.rms_norm_eps,
            qkv_bias=file.attention_bias,
        )
        rope = Rope.from_config(raw)
    except (ValueError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else first_line(error)
        raise ForedraftError(
            f"drafter {name} has an unsupported config ({cause}); mend it or train another"
        ) from None

    for what, ours, theirs in (
        ("width", file.target_hidden_size or file.hidden_size, spec.shape.width),
        ("embedding width", file.hidden_size, spec.end_widths[0]),
        ("vocabulary", file.vocab_size, spec.vocabulary),
    ):
        if ours != theirs:
            raise ForedraftError(
                f"drafter {name} was made for another target: its {what} is {ours}, and that of "
                f"{spec.name} is {theirs}; name its own target, or train a drafter for this one"
            )
    return Eagle3Config(
        shape=shape,
        rope=rope,
        layers=file.num_hidden_layers,
        taps=_read_taps(name, file, spec),
        draft_vocabulary=file.draft_vocab_size or file.vocab_size,
        fc_norm=file.fc_norm,
        norm_before_fc=file.norm_before_fc or file.eagle_config.norm_before_fc,
        norm_before_residual=file.norm_before_residual,
        norm_output=file.norm_output or file.eagle_config.return_hidden_post_norm,
    )


def _read_taps(name: str | Path, file: _File, spec: TargetSpec) -> tuple[int, ...]:
    top = tuple(file.eagle_aux_hidden_state_layer_ids or ())
    nested = tuple(layer + 1 for layer in file.eagle_config.eagle_aux_hidden_state_layer_ids or ())
    taps = top or nested or default_taps(spec.layers)
    if not taps_fit(taps, spec.layers):
        raise ForedraftError(
            f"drafter {name} taps layers {list(taps)}, which are not ascending within the "
            f"{spec.layers} of {spec.name}; name the target that it was made for"
        )
    if not top and not nested:
        log.warning("Drafter %s does not list its taps; assuming %s.", name, list(taps))
    elif top and nested and top != nested:
        log.warning("Drafter %s has two lists of taps that disagree; using %s.", name, list(taps))
    return taps


def read_tensors(
    name: str | Path, config: Eagle3Config, spec: TargetSpec
) -> tuple[dict[str, Stored], Tensor]:
    """The checked tensors by our names, and the target's id for each row of the head."""
    owner, found = f"drafter {name}", weights.open_weights(name, "drafter")
    stored = dict(found)
    for key in found:
        if key.startswith("midlayer."):
            if (ours := key.replace("midlayer.", "layers.0.")) not in found:
                stored[ours] = stored.pop(key)
        elif re.fullmatch(r"layers\.[1-9]\d*\.hidden_norm\.weight", key):
            stored.setdefault(key.replace("hidden_norm", "input_layernorm"), stored.pop(key))
    with torch.device("meta"):
        # t2d says nothing that d2t does not.
        weights.check(Eagle3(config), stored, owner, extra=("d2t", "t2d"))

    ids = torch.arange(config.draft_vocabulary)
    if "d2t" in stored:
        offsets = stored["d2t"].read() if stored["d2t"].shape == ids.shape else None
        if offsets is None or offsets.is_floating_point():
            raise ForedraftError(f"{owner} has a d2t that is not {len(ids)} integers; restore it")
        ids += offsets
    elif len(ids) != spec.vocabulary:
        raise ForedraftError(f"{owner} lacks the tensor d2t, which maps its vocabulary; restore it")
    if ids.min() < 0 or ids.max() >= spec.vocabulary or len(ids.unique()) < len(ids):
        raise ForedraftError(
            f"{owner} has a d2t that repeats a token or leaves the vocabulary; "
            "it must hold offsets, so that row i is token i + d2t[i]"
        )
    return stored, ids


def write_config(config: Eagle3Config, spec: TargetSpec, dtype: torch.dtype) -> dict[str, Any]:
    shape = config.shape
    return {
        "architectures": [_ARCHITECTURES[0]],
        "model_type": "llama",
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.eps,
        "max_position_embeddings": spec.context,
        "vocab_size": spec.vocabulary,
        "draft_vocab_size": config.draft_vocabulary,
        "attention_bias": shape.qkv_bias,
        "tie_word_embeddings": False,  # true would make SGLang use the embedding as the head
        "torch_dtype": str(dtype).removeprefix("torch."),
        **config.rope.to_config(),
        **{flag: getattr(config, flag) for flag in _FLAGS},
        _TAPS: list(config.taps),
        "eagle_config": {
            "use_aux_hidden_state": True,
            "norm_before_fc": config.norm_before_fc,
            _TAPS: [tap - 1 for tap in config.taps],
        },
    }


def write_tensors(
    model: Eagle3, ids: Tensor, spec: TargetSpec, dtype: torch.dtype
) -> dict[str, Tensor]:
    named = weights.checkpoint_tensors(model)
    if model.config.layers == 1:
        named = {key.replace("layers.0.", "midlayer."): value for key, value in named.items()}
    for layer in range(1, model.config.layers):  # engines disagree on this norm's name
        norm = named[f"layers.{layer}.input_layernorm.weight"]
        named[f"layers.{layer}.hidden_norm.weight"] = norm
    tensors = {key: value.to("cpu", dtype, copy=True) for key, value in named.items()}
    if len(ids) < spec.vocabulary:
        tensors["d2t"] = ids.cpu() - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(spec.vocabulary), ids.cpu())
    return tensors
