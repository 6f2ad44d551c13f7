"""How each engine reads an EAGLE-3 drafter's files, from the source of its loader."""

from dataclasses import replace
from typing import Any

from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import over_whole_head
from foredraft.methods.checkpoint.serving import trtllm_settings
from foredraft.methods.eagle3.config import Eagle3Config, engine_aux_layers
from foredraft.methods.eagle3.formats import AUX_LAYERS_KEY, LATENT, LLAMA
from foredraft.targets.interface import TargetSpec

_DEEPSEEK = (
    "deepseek_v2",
    "deepseek_v3",
    "kimi_k2",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "mistral_large",
)


def sglang_aux_layers(listed: list[int], spec: TargetSpec) -> list[int]:
    """The taps that SGLang makes of `eagle_config`'s list. It usually adds 1 to each."""
    if spec.family.startswith(_DEEPSEEK) and listed[0] != 1:
        return listed
    if spec.family == "gpt_oss" and max(listed) == spec.layers:
        return listed
    return [layer + 1 for layer in listed]


def as_read_by(
    engine: str, files: DrafterFiles, ours: Eagle3Config, spec: TargetSpec, same_embedding: bool
) -> Eagle3Config | str:
    if reason := _refusal(engine, files, ours):
        return reason
    raw, nested = files.config, files.config.get("eagle_config") or {}
    no_windows = (None,) * ours.layers
    theirs: dict[str, Any] = {"windows": no_windows, "shape": replace(ours.shape, qk_norm=False)}
    aux_layers, output = raw.get(AUX_LAYERS_KEY), bool(raw.get("norm_output"))
    before_fc = nested.get("norm_before_fc", raw.get("norm_before_fc"))
    if engine in ("vllm", "speculators"):
        qwen3 = raw.get("model_type") == "qwen3" if files.speculator else "Qwen3" in files.kind
        theirs["shape"] = replace(ours.shape, qk_norm=qwen3)
        theirs["windows"] = ours.windows if raw.get("layer_types") else no_windows
        before_fc = before_fc and not ours.latent
        if engine == "vllm" and not aux_layers:
            outputs = raw.get("target_layer_ids") or ()
            aux_layers = [layer + 1 for layer in outputs] or nested.get("layer_ids")
    elif engine == "sglang":
        aux_layers = nested.get(AUX_LAYERS_KEY) and sglang_aux_layers(nested[AUX_LAYERS_KEY], spec)
        before_fc = before_fc and not ours.latent
    elif engine == "trtllm":
        aux_layers = [
            layer + 1 for layer in trtllm_settings(files).get("eagle3_layers_to_capture", ())
        ]
        before_fc, output = nested.get("norm_before_fc") and not ours.fc_norm, ours.norm_output
    else:
        before_fc, output, theirs["fc_norm"] = raw.get("norm_before_fc"), False, False
    if engine in ("sglang", "trtllm"):
        theirs["norm_before_residual"] = False
        if ours.shape.width == ours.target_width and not same_embedding:
            theirs["own_embedding"] = False
    if engine in ("sglang", "llamacpp"):
        theirs["shape"] = replace(theirs["shape"], qkv_bias=False, out_bias=False)
    # speculators builds transformers' Llama layer, whose plain RoPE has no partial factor.
    plain_in_speculators = engine == "speculators" and ours.rope.rope_type == "default"
    if engine in ("sglang", "llamacpp") or plain_in_speculators:
        theirs["rope"] = over_whole_head(ours.rope)
    if engine != "sglang" and not raw.get("fc_norm"):  # only it knows the flag's older name
        theirs["fc_norm"] = False
    aux_layers = tuple(sorted(aux_layers or engine_aux_layers(spec.layers)))
    return replace(
        ours, taps=aux_layers, norm_before_fc=bool(before_fc), norm_output=output, **theirs
    )


def _refusal(engine: str, files: DrafterFiles, ours: Eagle3Config) -> str | None:
    names = files.raw.get("architectures")
    reasons = {
        "it has no eh_proj_before_attn": ours.eh_proj_before_attn
        and (engine != "trtllm" or len(ours.taps) == 1),
        "it has no latent attention": ours.latent and engine in ("speculators", "llamacpp"),
        "it takes only one of fc_norm and norm_before_fc": engine == "speculators"
        and ours.fc_norm
        and ours.norm_before_fc,
        "it borrows the target's head only where draft_vocab_size is null": engine == "sglang"
        and files.raw.get("draft_vocab_size")
        and "lm_head.weight" not in files.stored,
        "it reads only its own layout": engine == "speculators" and not files.speculator,
        "it needs the embedding in the files": engine == "speculators" and not ours.own_embedding,
        "it does not read speculators' layout": files.speculator and engine in ("sglang", "trtllm"),
        "it takes one layer and three taps": engine == "llamacpp"
        and (ours.layers, len(ours.taps)) != (1, 3),
        "it needs draft_vocab_size": engine in ("llamacpp", "sglang")
        and "draft_vocab_size" not in files.raw,
        "its latent attention needs one layer and a query rank": engine == "sglang"
        and ours.latent
        and (ours.layers > 1 or not ours.latent.q_lora_rank),
        f"it has no architecture {names}": engine == "sglang" and names not in ([LLAMA], [LATENT]),
        "tie_word_embeddings makes it use the embedding as the head": engine == "sglang"
        and files.config.get("tie_word_embeddings"),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
