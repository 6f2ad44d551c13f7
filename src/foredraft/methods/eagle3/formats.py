"""EAGLE-3 on disk, in the layout that vLLM, SGLang and TensorRT-LLM load.

The top-level list of taps uses our numbering. The list inside `eagle_config` names the layer that
a tap leaves, which is one lower, unless it holds the layer count. Each engine reads only one of
them.
"""

import re
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from torch import Tensor

from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.aux_layers import aux_layers_from_outputs, check_saved_aux_layers
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import read_rope
from foredraft.methods.eagle3.config import Eagle3Config, engine_aux_layers
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.training.vocabulary import VOCABULARY_MAPS, read_vocabulary, write_vocabulary
from foredraft.nn.attention.latent import Latent
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

LLAMA, QWEN3 = "LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM"
LATENT = "Eagle3DeepseekV2ForCausalLM"
ARCHITECTURES = {"llama": (LLAMA, "Eagle3LlamaForCausalLM"), "qwen3": (QWEN3,)}
ARCHITECTURES |= {"deepseek_v3": (LATENT,)}
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
_NORMS = {"fc_norm": "fc_norm.", "norm_before_fc": "input_norm."}  # each flag's tensors


class _Nested(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    layer_ids: list[int] | None = None  # in our numbering; vLLM reads it last
    norm_before_fc: bool = False
    return_hidden_post_norm: bool = False
    eh_proj_before_attn: bool = False
    # Variants that are not implemented.
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False


class _File(fields.LlamaFields):
    """The fields of config.json that change what the drafter computes, RoPE aside."""

    target_hidden_size: PositiveInt | None = None
    use_sliding_window: bool = True
    fc_norm: bool = Field(False, validation_alias=AliasChoices("fc_norm", "use_aux_norm"))
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None  # DFlash's key, which vLLM reads here too
    eagle_config: _Nested = _Nested()
    llama_4_scaling: None = None
    logit_scale: Literal[1] = 1


class _LatentFile(fields.Fields):
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: int = Field(gt=0, multiple_of=2)
    v_head_dim: PositiveInt


def recognizes(files: DrafterFiles) -> bool:
    """Its relatives too, so that they can be refused by name."""
    config = files.config
    if re.search("eagle", files.kind, re.IGNORECASE):
        return True
    # The original releases kept the target's class name. Only EAGLE-3 has a draft vocabulary.
    if "draft_vocab_size" in config:
        return config.get("architectures") == ["LlamaForCausalLM"]
    shallow = config.get("num_hidden_layers") == 1 and "ForCausalLM']" in files.kind
    return shallow and (files.config_only or "fc.weight" in files.stored)


def read(
    files: DrafterFiles, spec: TargetSpec
) -> tuple[Eagle3Config, dict[str, Stored], Tensor, tuple[str, ...]]:
    """The config, the tensors by our names, each head row's token, and the borrowed tensors."""
    config, stored = _read_config(files, spec), dict(files.stored)
    for key in files.stored:
        ours = key.replace("midlayer.", "layers.0.")
        for index, old in enumerate(("aux_norm_low.", "aux_norm_mid.", "aux_norm_high.")):
            ours = ours.replace(old, f"fc_norm.{index}.")
        # Engines disagree on the name of an ordinary layer's first norm, so files may have both.
        first = "" if config.eh_proj_before_attn else "(?!0)"
        if re.fullmatch(rf"layers\.{first}\d+\.hidden_norm\.weight", ours):
            stored.setdefault(ours.replace("hidden_norm", "input_layernorm"), stored.pop(key))
        elif ours not in files.stored:
            stored[ours] = stored.pop(key)
    narrow = files.config_only and config.shape.width != spec.end_widths[0]
    config = replace(config, own_embedding=narrow or "embed_tokens.weight" in stored)
    if "layers.0.self_attn.q_norm.weight" in stored:
        config = replace(config, shape=replace(config.shape, qk_norm=True))
    if not config.own_embedding:
        fields.check_sizes(
            files.name, spec, embedding_width=(config.shape.width, spec.end_widths[0])
        )
        files.assume("it has no embedding, so it reads the target's raw one", notable=False)

    held: dict[str, Any] = {}
    for flag, prefix in () if files.config_only else _NORMS.items():
        names = sorted(key for key in stored if key.startswith(prefix))
        if names and not getattr(config, flag):
            files.complain(flag, f"has a tensor that nothing uses, {names[0]}, as {flag} is off")
        elif getattr(config, flag) and not names:
            files.complain(flag, f"has {flag} on, but lacks its tensors")
        held[flag] = bool(names)
    with torch.device("meta"):
        model = Eagle3(replace(config, **held))
    whole = (config.draft_vocabulary, config.shape.width) == (spec.vocabulary, spec.end_widths[1])
    borrowed = ("lm_head.weight",) * (whole and "lm_head.weight" not in stored)
    if borrowed:
        files.assume("it has no head, so it uses the target's")
        del model.lm_head
    stored = files.checked(model, stored, VOCABULARY_MAPS)
    return config, stored, read_vocabulary(files, config.draft_vocabulary, spec), borrowed


def _refuse_variants(files: DrafterFiles) -> None:
    nested = files.config.get("eagle_config")
    nested = nested if isinstance(nested, dict) else {}
    if re.search("PEagle|peagle", files.kind) or "mask_hidden" in files.stored:
        raise files.refuse("P-EAGLE")
    named = re.search("eagle(?!3)", files.kind, re.IGNORECASE)
    original = "agle3" not in files.kind and "draft_vocab_size" not in files.config
    if named or original or nested.get("use_aux_hidden_state") is False:
        raise files.refuse("EAGLE-1")
    if nested.get("parallel_draft_step") not in (None, 1):
        raise files.refuse("one with ModelOpt's parallel-draft heads")


def _read_config(files: DrafterFiles, spec: TargetSpec) -> Eagle3Config:
    _refuse_variants(files)
    raw = files.config
    with fields.reading(files.name):
        file, rope, latent = _File.read(raw), read_rope(files), None
        slides = file.sliding_window and file.use_sliding_window
        usual = ["sliding_attention" if slides else "full_attention"] * file.num_hidden_layers
        kinds = file.layer_types or usual
        windows = tuple(file.sliding_window if "sliding" in kind else None for kind in kinds)
        if len(windows) != file.num_hidden_layers:
            raise ValueError("its layer_types are not one for each layer")
        if raw.get("kv_lora_rank"):
            latent = Latent(**_LatentFile.read(raw).model_dump())
            file.head_dim, file.num_key_value_heads = latent.dim, None
            if any(windows):
                raise ValueError("it has a sliding window in latent attention")
        qwen3 = "Qwen3" in files.kind or (
            bool(files.speculator) and raw.get("model_type") == "qwen3"
        )
        shape = replace(file.shape, qk_norm=qwen3)
    if files.speculator and "norm_before_residual" not in raw:
        files.assume("norm_before_residual is taken to be on, as vLLM takes it in this layout")
        file.norm_before_residual = True
    if file.norm_output and not files.speculator and "foredraft" not in raw:
        files.assume(
            "norm_output is taken to norm the fed-back state, as engines take it; SpecForge does "
            "not train so, and its drafters want --set norm_output=false"
        )

    target_width = file.target_hidden_size or file.hidden_size
    fields.check_sizes(
        files.name,
        spec,
        width=(target_width, spec.shape.width),
        vocabulary=(file.vocab_size, spec.vocabulary),
    )
    return Eagle3Config(
        shape=shape,
        rope=rope,
        layers=file.num_hidden_layers,
        taps=_read_aux_layers(files, file, spec),
        target_width=target_width,
        vocabulary=file.vocab_size,
        draft_vocabulary=file.draft_vocab_size or file.vocab_size,
        windows=windows,
        latent=latent,
        eh_proj_before_attn=file.eagle_config.eh_proj_before_attn,
        fc_norm=file.fc_norm,
        norm_before_fc=file.norm_before_fc or file.eagle_config.norm_before_fc,
        norm_before_residual=file.norm_before_residual,
        norm_output=file.norm_output or file.eagle_config.return_hidden_post_norm,
    )


def _read_aux_layers(files: DrafterFiles, file: _File, spec: TargetSpec) -> tuple[int, ...]:
    top, nested = file.eagle_aux_hidden_state_layer_ids, getattr(file.eagle_config, AUX_LAYERS_KEY)
    if file.taps:
        listed = file.taps
    elif top:
        listed = top
        if not nested:
            files.assume(f"its taps {top} are taken as the layers that they enter", notable=False)
    elif nested:
        listed = aux_layers_from_outputs(files, "eagle_config's", nested, spec, notable=True)
    elif file.target_layer_ids:
        key = "its target_layer_ids"
        listed = aux_layers_from_outputs(files, key, file.target_layer_ids, spec, notable=False)
    elif file.eagle_config.layer_ids:
        listed = file.eagle_config.layer_ids
    else:
        listed = list(engine_aux_layers(spec.layers))
        files.assume(f"it does not list its taps, so they are taken to be {listed}")
    aux_layers = check_saved_aux_layers(files, listed, spec)
    if top and nested and not file.taps:
        others = nested if max(nested) == spec.layers else [layer + 1 for layer in nested]
        if others != top:
            cause = f"has two lists of taps that disagree, {top} (which is used) and {others}"
            files.complain("taps", cause, fatal=False)
    return aux_layers


def write(
    config: Eagle3Config, tensors: dict[str, Tensor], ids: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    for layer in range(0 if config.eh_proj_before_attn else 1, config.layers):
        ours = f"layers.{layer}.input_layernorm.weight"
        norm = tensors.pop(ours) if config.eh_proj_before_attn else tensors[ours].clone()
        tensors[f"layers.{layer}.hidden_norm.weight"] = norm
    if config.layers == 1:
        tensors = {key.replace("layers.0.", "midlayer."): value for key, value in tensors.items()}

    rope = config.rope
    # vLLM's MLA needs YaRN. This one does nothing.
    if config.latent and rope.rope_type == "default":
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
    if any(config.windows):
        sizes |= fields.write_windows(config.windows)
    kinds = (QWEN3, "qwen3") if config.shape.qk_norm else (LLAMA, "llama")
    architecture, model_type = (LATENT, "deepseek_v3") if config.latent else kinds
    return {
        "architectures": [architecture],
        "model_type": model_type,
        **sizes,
        "draft_vocab_size": config.draft_vocabulary,
        **{flag: getattr(config, flag) for flag in FLAGS},
        AUX_LAYERS_KEY: list(config.taps),
        "eagle_config": nested | {AUX_LAYERS_KEY: [tap - 1 for tap in config.taps]},
    }, tensors | write_vocabulary(ids, target.spec)
