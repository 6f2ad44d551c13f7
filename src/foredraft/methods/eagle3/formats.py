"""EAGLE-3's config.json and tensors: reading any trainer's, and writing what engines load.

A config lists the aux layers twice, and each engine reads only one of the lists. The top-level
list names the layers whose inputs are read, as we do. The list inside `eagle_config` names the
layers whose outputs are read, which are one lower, unless it holds the layer count.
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
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

LLAMA = "LlamaForCausalLMEagle3"
QWEN3 = "Eagle3Qwen3ForCausalLM"
LATENT = "Eagle3DeepseekV2ForCausalLM"
# By `model_type`. We write the first name of each.
ARCHITECTURES = {
    "llama": (LLAMA, "Eagle3LlamaForCausalLM"),
    "qwen3": (QWEN3,),
    "deepseek_v3": (LATENT,),
}
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
# The boolean settings that have the same name in config.json and in `Eagle3Config`.
FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
# For the flags that add tensors, the prefix of those tensors' names.
_NORM_PREFIXES = {"fc_norm": "fc_norm.", "norm_before_fc": "input_norm."}
# Parts of tensors' names as files may have them, and as our model does.
_RENAMED_PARTS = {
    "midlayer.": "layers.0.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}


class _EagleConfigFields(BaseModel):
    """The `eagle_config` section of config.json."""

    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    layer_ids: list[int] | None = None  # in our numbering; vLLM reads it last
    norm_before_fc: bool = False
    return_hidden_post_norm: bool = False
    eh_proj_before_attn: bool = False
    # Variants that are not implemented.
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False


class _ConfigFields(fields.LlamaFields):
    """The fields of config.json that change what the drafter computes, RoPE aside."""

    target_hidden_size: PositiveInt | None = None
    use_sliding_window: bool = True
    fc_norm: bool = Field(False, validation_alias=AliasChoices("fc_norm", "use_aux_norm"))
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None  # DFlash's key, which vLLM reads here too
    eagle_config: _EagleConfigFields = _EagleConfigFields()
    llama_4_scaling: fields.QueryScalingFields | None = None
    # Variants that are not implemented.
    logit_scale: Literal[1] = 1


def recognizes(files: DrafterFiles) -> bool:
    """Whether the files are EAGLE-3, or a relative that `read` will refuse by name."""
    config = files.config
    if re.search("eagle", files.kind, re.IGNORECASE):
        return True
    # The original releases kept the target's class name. Only EAGLE-3 has a draft vocabulary.
    if "draft_vocab_size" in config:
        return config.get("architectures") == ["LlamaForCausalLM"]
    if config.get("num_hidden_layers") != 1 or "ForCausalLM']" not in files.kind:
        return False
    return files.config_only or "fc.weight" in files.stored


def read(
    files: DrafterFiles, spec: TargetSpec
) -> tuple[Eagle3Config, dict[str, Stored], Tensor, tuple[str, ...]]:
    """Read a drafter's files and check them against the target.

    Returns the fields of a `DrafterCheckpoint`: `config`, `stored`, `vocabulary` and `borrowed`.
    """
    config = _read_config(files, spec)
    stored = _by_our_names(files.stored, config)
    embedding_width, final_width = spec.end_widths

    # Two settings show only in the tensors.
    needs_random_embedding = files.config_only and config.shape.width != embedding_width
    own_embedding = needs_random_embedding or "embed_tokens.weight" in stored
    config = replace(config, own_embedding=own_embedding)
    if "layers.0.self_attn.q_norm.weight" in stored:
        config = replace(config, shape=replace(config.shape, qk_norm=True))
    if not own_embedding:
        fields.check_sizes(files.name, spec, embedding_width=(config.shape.width, embedding_width))
        files.assume("it has no embedding, so it reads the target's raw one", notable=False)

    with torch.device("meta"):
        model = Eagle3(_with_stored_norms(files, config, stored))
    borrowed: tuple[str, ...] = ()
    target_head_fits = (
        config.draft_vocabulary == spec.vocabulary and config.shape.width == final_width
    )
    if target_head_fits and "lm_head.weight" not in stored:
        files.assume("it has no head, so it uses the target's")
        borrowed = ("lm_head.weight",)
        del model.lm_head
    stored = files.checked(model, stored, extra=VOCABULARY_MAPS)
    vocabulary = read_vocabulary(files, config.draft_vocabulary, spec)
    return config, stored, vocabulary, borrowed


def _by_our_names(in_files: dict[str, Stored], config: Eagle3Config) -> dict[str, Stored]:
    """Give the tensors the names that `Eagle3` has for them."""
    stored = dict(in_files)
    for name in in_files:
        our_name = name
        for part, our_part in _RENAMED_PARTS.items():
            our_name = our_name.replace(part, our_part)
        # Engines disagree on the name of an ordinary layer's first norm, so files may have both.
        hidden_norm = re.fullmatch(r"layers\.(\d+)\.hidden_norm\.weight", our_name)
        if hidden_norm and int(hidden_norm[1]) >= _first_ordinary_layer(config):
            tensor = stored.pop(name)
            stored.setdefault(our_name.replace("hidden_norm", "input_layernorm"), tensor)
        elif our_name not in in_files:
            stored[our_name] = stored.pop(name)
    return stored


def _first_ordinary_layer(config: Eagle3Config) -> int:
    """The index of the first layer that is a Llama layer, and not a `FirstLayer`."""
    return 0 if config.eh_proj_before_attn else 1


def _with_stored_norms(
    files: DrafterFiles, config: Eagle3Config, stored: dict[str, Stored]
) -> Eagle3Config:
    """The config with the norms that the tensors have. A flag that disagrees is a fault."""
    if files.config_only:
        return config
    flags: dict[str, Any] = {}
    for flag, prefix in _NORM_PREFIXES.items():
        names = sorted(name for name in stored if name.startswith(prefix))
        is_on = getattr(config, flag)
        if names and not is_on:
            files.complain(flag, f"has a tensor that nothing uses, {names[0]}, as {flag} is off")
        elif is_on and not names:
            files.complain(flag, f"has {flag} on, but lacks its tensors")
        flags[flag] = bool(names)
    return replace(config, **flags)


def _refuse_variants(files: DrafterFiles) -> None:
    """Refuse the relatives of EAGLE-3 that are not implemented, each by its name."""
    eagle_config = files.config.get("eagle_config")
    if not isinstance(eagle_config, dict):
        eagle_config = {}
    if re.search("PEagle|peagle", files.kind) or "mask_hidden" in files.stored:
        raise files.refuse("P-EAGLE")
    names_eagle1 = re.search("eagle(?!3)", files.kind, re.IGNORECASE)
    shows_eagle3 = "agle3" in files.kind or "draft_vocab_size" in files.config
    if names_eagle1 or not shows_eagle3 or eagle_config.get("use_aux_hidden_state") is False:
        raise files.refuse("EAGLE-1")
    if eagle_config.get("parallel_draft_step") not in (None, 1):
        raise files.refuse("one with ModelOpt's parallel-draft heads")


def _read_config(files: DrafterFiles, spec: TargetSpec) -> Eagle3Config:
    """The architecture, as far as config.json gives it."""
    _refuse_variants(files)
    raw = files.config
    with fields.reading(files.name):
        parsed = _ConfigFields.read(raw)
        rope = read_rope(files)
        windows = _read_windows(parsed)
        latent = None
        if raw.get("kv_lora_rank"):
            latent = fields.LatentFields.read(raw).latent
            parsed.head_dim = latent.dim
            parsed.num_key_value_heads = None  # MLA has a key for each head
            if any(windows):
                raise ValueError("it has a sliding window in latent attention")
        elif parsed.llama_4_scaling:
            raise ValueError("it has llama_4_scaling without latent attention")
        is_qwen3_speculator = bool(files.speculator) and raw.get("model_type") == "qwen3"
        shape = replace(parsed.shape, qk_norm="Qwen3" in files.kind or is_qwen3_speculator)
    _assume_norm_flags(files, parsed)

    target_width = parsed.target_hidden_size or parsed.hidden_size
    fields.check_sizes(
        files.name,
        spec,
        width=(target_width, spec.shape.width),
        vocabulary=(parsed.vocab_size, spec.vocabulary),
    )
    return Eagle3Config(
        shape=shape,
        rope=rope,
        layers=parsed.num_hidden_layers,
        taps=_read_aux_layers(files, parsed, spec),
        target_width=target_width,
        vocabulary=parsed.vocab_size,
        draft_vocabulary=parsed.draft_vocab_size or parsed.vocab_size,
        windows=windows,
        latent=latent,
        eh_proj_before_attn=parsed.eagle_config.eh_proj_before_attn,
        fc_norm=parsed.fc_norm,
        norm_before_fc=parsed.norm_before_fc or parsed.eagle_config.norm_before_fc,
        norm_before_residual=parsed.norm_before_residual,
        norm_output=parsed.norm_output or parsed.eagle_config.return_hidden_post_norm,
        query_scaling=parsed.llama_4_scaling.scaling if parsed.llama_4_scaling else None,
    )


def _read_windows(parsed: _ConfigFields) -> tuple[int | None, ...]:
    """Each layer's sliding window, or None where it has full attention."""
    if not parsed.layer_types:
        window = parsed.sliding_window if parsed.use_sliding_window else None
        return (window,) * parsed.num_hidden_layers
    if len(parsed.layer_types) != parsed.num_hidden_layers:
        raise ValueError("its layer_types are not one for each layer")
    return tuple(
        parsed.sliding_window if layer_type == "sliding_attention" else None
        for layer_type in parsed.layer_types
    )


def _assume_norm_flags(files: DrafterFiles, parsed: _ConfigFields) -> None:
    """Settle the two flags whose meaning depends on the tool that wrote the files."""
    if files.speculator and "norm_before_residual" not in files.config:
        files.assume("norm_before_residual is taken to be on, as vLLM takes it in this layout")
        parsed.norm_before_residual = True
    if parsed.norm_output and not files.speculator and "foredraft" not in files.config:
        files.assume(
            "norm_output is taken to norm the fed-back state, as engines take it; SpecForge does "
            "not train so, and its drafters want --set norm_output=false"
        )


def _read_aux_layers(
    files: DrafterFiles, parsed: _ConfigFields, spec: TargetSpec
) -> tuple[int, ...]:
    """The aux layers, from the first of the config's possible keys that has a value."""
    top_level = parsed.eagle_aux_hidden_state_layer_ids
    nested = parsed.eagle_config.eagle_aux_hidden_state_layer_ids
    if parsed.taps:
        listed = parsed.taps
    elif top_level:
        listed = top_level
        if not nested:
            assumption = f"its taps {top_level} are taken as the layers that they enter"
            files.assume(assumption, notable=False)
    elif nested:
        listed = aux_layers_from_outputs(files, "eagle_config's", nested, spec, notable=True)
    elif parsed.target_layer_ids:
        listed = aux_layers_from_outputs(
            files, "its target_layer_ids", parsed.target_layer_ids, spec, notable=False
        )
    elif parsed.eagle_config.layer_ids:
        listed = parsed.eagle_config.layer_ids
    else:
        listed = list(engine_aux_layers(spec.layers))
        files.assume(f"it does not list its taps, so they are taken to be {listed}")
    aux_layers = check_saved_aux_layers(files, listed, spec)

    if top_level and nested and not parsed.taps:
        from_nested = nested if max(nested) == spec.layers else [layer + 1 for layer in nested]
        if from_nested != top_level:
            cause = (
                f"has two lists of taps that disagree, {top_level} (which is used) "
                f"and {from_nested}"
            )
            files.complain("taps", cause, fatal=False)
    return aux_layers


def write(
    config: Eagle3Config, tensors: dict[str, Tensor], ids: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors. `ids` [Vd] is the draft vocabulary."""
    tensors = _by_engine_names(tensors, config) | write_vocabulary(ids, target.spec)
    return _write_config(config, target), tensors


def _by_engine_names(tensors: dict[str, Tensor], config: Eagle3Config) -> dict[str, Tensor]:
    """The inverse of `_by_our_names`."""
    tensors = dict(tensors)
    for layer in range(_first_ordinary_layer(config), config.layers):
        our_name = f"layers.{layer}.input_layernorm.weight"
        other_name = f"layers.{layer}.hidden_norm.weight"
        if config.eh_proj_before_attn:  # only TensorRT-LLM reads this variant
            tensors[other_name] = tensors.pop(our_name)
        else:  # the engines disagree, so the files get both names
            tensors[other_name] = tensors[our_name].clone()
    if config.layers > 1:
        return tensors
    return {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}


def _write_config(config: Eagle3Config, target: EmbeddingAndHead) -> dict[str, Any]:
    if config.latent:
        model_type = "deepseek_v3"
    elif config.shape.qk_norm:
        model_type = "qwen3"
    else:
        model_type = "llama"

    eagle_config: dict[str, Any] = {
        "use_aux_hidden_state": True,
        "norm_before_fc": config.norm_before_fc,
    }
    if config.eh_proj_before_attn:
        eagle_config["eh_proj_before_attn"] = True
    eagle_config[AUX_LAYERS_KEY] = [layer - 1 for layer in config.taps]
    return {
        "architectures": [ARCHITECTURES[model_type][0]],
        "model_type": model_type,
        **_write_sizes(config, target),
        "draft_vocab_size": config.draft_vocabulary,
        **{flag: getattr(config, flag) for flag in FLAGS},
        AUX_LAYERS_KEY: list(config.taps),
        "eagle_config": eagle_config,
    }


def _write_sizes(config: Eagle3Config, target: EmbeddingAndHead) -> dict[str, Any]:
    """The keys of config.json for the layers' sizes, RoPE and windows."""
    rope = config.rope
    if config.latent and rope.rope_type == "default":
        # vLLM's MLA needs YaRN. With a factor of 1 it changes nothing.
        identity_yarn = {
            "rope_type": "yarn",
            "factor": 1.0,
            "original_max_position_embeddings": target.spec.context,
        }
        rope = rope.model_copy(update=identity_yarn)
    sizes = fields.write_sizes(config.shape, rope, config.layers, target)
    if config.latent:
        del sizes["head_dim"]
        sizes |= asdict(config.latent)
    if config.query_scaling:
        sizes["llama_4_scaling"] = config.query_scaling._asdict()
    if config.target_width != config.shape.width:
        sizes["target_hidden_size"] = config.target_width
    if any(config.windows):
        sizes |= fields.write_windows(config.windows)
    return sizes
