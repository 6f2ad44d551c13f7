"""How each serving engine reads an EAGLE-3 drafter's files, going by the source of its loader.

Export and `doctor` compare the config that an engine would arrive at with ours.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import over_whole_head
from foredraft.methods.checkpoint.serving import trtllm_settings
from foredraft.methods.eagle3.config import Eagle3Config, engine_aux_layers
from foredraft.methods.eagle3.formats import AUX_LAYERS_KEY, LATENT, LLAMA
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec

# The target families for which SGLang has DeepSeek's rule for aux layers.
_DEEPSEEK_FAMILIES = (
    "deepseek_v2",
    "deepseek_v3",
    "kimi_k2",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "mistral_large",
)

_NO_LATENT_ATTENTION = "it has no latent attention"
_NO_SPECULATORS_LAYOUT = "it does not read speculators' layout"
_NEEDS_DRAFT_VOCAB_SIZE = "it needs draft_vocab_size"


def sglang_aux_layers(listed: list[int], spec: TargetSpec) -> list[int]:
    """The aux layers that SGLang makes of `eagle_config`'s list. It usually adds 1 to each."""
    if spec.family.startswith(_DEEPSEEK_FAMILIES) and listed[0] != 1:
        return listed
    if spec.family == "gpt_oss" and max(listed) == spec.layers:
        return listed
    return [layer + 1 for layer in listed]


def ignores_partial_factor(engine: str, rope: Rope) -> bool:
    # speculators builds transformers' Llama layer, whose plain RoPE has no partial factor.
    is_plain_in_speculators = engine == "speculators" and rope.rope_type == "default"
    return engine in ("sglang", "llamacpp") or is_plain_in_speculators


def as_read_by(
    engine: str, files: DrafterFiles, ours: Eagle3Config, spec: TargetSpec, same_embedding: bool
) -> Eagle3Config | str:
    """The config that the engine would make of these files, or why it would not load them.

    `same_embedding` says whether the embedding that the drafter reads equals the target's.
    """
    refusal = _refusal(engine, files, ours)
    if refusal:
        return refusal

    if engine in ("vllm", "speculators"):
        theirs = _as_vllm_reads(files, ours)
    elif engine == "sglang":
        theirs = _as_sglang_reads(files, ours)
    elif engine == "trtllm":
        theirs = _as_trtllm_reads(files, ours)
    else:
        theirs = _as_llamacpp_reads(files, ours)

    aux_layers = _listed_aux_layers(engine, files, spec) or engine_aux_layers(spec.layers)
    theirs = replace(theirs, taps=tuple(sorted(aux_layers)))
    # These two engines replace an embedding of the target's width with the target's own.
    has_target_width = ours.shape.width == ours.target_width
    if engine in ("sglang", "trtllm") and has_target_width and not same_embedding:
        theirs = replace(theirs, own_embedding=False)
    if ignores_partial_factor(engine, ours.rope):
        theirs = replace(theirs, rope=over_whole_head(ours.rope))
    # Only SGLang knows this flag's older name, use_aux_norm.
    if engine != "sglang" and not files.config.get("fc_norm"):
        theirs = replace(theirs, fc_norm=False)
    return theirs


def _as_vllm_reads(files: DrafterFiles, ours: Eagle3Config) -> Eagle3Config:
    """speculators reads these settings in the same way."""
    config = files.config
    is_qwen3 = config.get("model_type") == "qwen3" if files.speculator else "Qwen3" in files.kind
    return replace(
        ours,
        shape=replace(ours.shape, qk_norm=is_qwen3),
        windows=ours.windows if config.get("layer_types") else (None,) * ours.layers,
        norm_before_fc=_states_norm_before_fc(files) and not ours.latent,
        norm_output=bool(config.get("norm_output")),
    )


def _as_sglang_reads(files: DrafterFiles, ours: Eagle3Config) -> Eagle3Config:
    return replace(
        ours,
        shape=replace(ours.shape, qk_norm=False, qkv_bias=False, out_bias=False),
        windows=(None,) * ours.layers,
        norm_before_fc=_states_norm_before_fc(files) and not ours.latent,
        norm_before_residual=False,
        norm_output=bool(files.config.get("norm_output")),
    )


def _as_trtllm_reads(files: DrafterFiles, ours: Eagle3Config) -> Eagle3Config:
    return replace(
        ours,
        shape=replace(ours.shape, qk_norm=False),
        windows=(None,) * ours.layers,
        norm_before_fc=bool(_eagle_config(files).get("norm_before_fc")) and not ours.fc_norm,
        norm_before_residual=False,
    )


def _as_llamacpp_reads(files: DrafterFiles, ours: Eagle3Config) -> Eagle3Config:
    return replace(
        ours,
        shape=replace(ours.shape, qk_norm=False, qkv_bias=False, out_bias=False),
        windows=(None,) * ours.layers,
        fc_norm=False,
        norm_before_fc=bool(files.config.get("norm_before_fc")),
        norm_output=False,
    )


def _listed_aux_layers(engine: str, files: DrafterFiles, spec: TargetSpec) -> Sequence[int] | None:
    """The aux layers in the places where this engine looks for them, in our numbering."""
    if engine == "sglang":
        listed = _eagle_config(files).get(AUX_LAYERS_KEY)
        return sglang_aux_layers(listed, spec) if listed else None
    if engine == "trtllm":
        outputs = trtllm_settings(files).get("eagle3_layers_to_capture", ())
        return [layer + 1 for layer in outputs]
    listed = files.config.get(AUX_LAYERS_KEY)
    if listed or engine != "vllm":
        return listed
    outputs = files.config.get("target_layer_ids")
    if outputs:
        return [layer + 1 for layer in outputs]
    return _eagle_config(files).get("layer_ids")


def _eagle_config(files: DrafterFiles) -> dict[str, Any]:
    return files.config.get("eagle_config") or {}


def _states_norm_before_fc(files: DrafterFiles) -> bool:
    """The flag's value in `eagle_config`, or else at the top level."""
    top_level = files.config.get("norm_before_fc")
    return bool(_eagle_config(files).get("norm_before_fc", top_level))


def _refusal(engine: str, files: DrafterFiles, ours: Eagle3Config) -> str | None:
    """The first reason for which the engine would not load the files. "It" is the engine."""
    if ours.eh_proj_before_attn and (engine != "trtllm" or len(ours.taps) == 1):
        return "it has no eh_proj_before_attn"
    if engine == "speculators":
        return _speculators_refusal(files, ours)
    if engine == "sglang":
        return _sglang_refusal(files, ours)
    if engine == "llamacpp":
        return _llamacpp_refusal(files, ours)
    sizes_fc_for = files.config.get("num_aux_hidden_states") or 3
    if engine == "vllm" and files.speculator and sizes_fc_for != len(ours.taps):
        return "in speculators' layout it takes three taps, unless num_aux_hidden_states is set"
    if engine == "trtllm" and files.speculator:
        return _NO_SPECULATORS_LAYOUT
    return None


def _speculators_refusal(files: DrafterFiles, ours: Eagle3Config) -> str | None:
    if ours.latent:
        return _NO_LATENT_ATTENTION
    if ours.fc_norm and ours.norm_before_fc:
        return "it takes only one of fc_norm and norm_before_fc"
    if not files.speculator:
        return "it reads only its own layout"
    if not ours.own_embedding:
        return "it needs the embedding in the files"
    return None


def _sglang_refusal(files: DrafterFiles, ours: Eagle3Config) -> str | None:
    if files.raw.get("draft_vocab_size") and "lm_head.weight" not in files.stored:
        return "it borrows the target's head only where draft_vocab_size is null"
    if files.speculator:
        return _NO_SPECULATORS_LAYOUT
    if "draft_vocab_size" not in files.raw:
        return _NEEDS_DRAFT_VOCAB_SIZE
    if ours.latent and (ours.layers > 1 or not ours.latent.q_lora_rank):
        return "its latent attention needs one layer and a query rank"
    architectures = files.raw.get("architectures")
    if architectures not in ([LLAMA], [LATENT]):
        return f"it has no architecture {architectures}"
    if files.config.get("tie_word_embeddings"):
        return "tie_word_embeddings makes it use the embedding as the head"
    return None


def _llamacpp_refusal(files: DrafterFiles, ours: Eagle3Config) -> str | None:
    if ours.latent:
        return _NO_LATENT_ATTENTION
    if ours.layers != 1 or len(ours.taps) != 3:
        return "it takes one layer and three taps"
    if "draft_vocab_size" not in files.raw:
        return _NEEDS_DRAFT_VOCAB_SIZE
    return None
