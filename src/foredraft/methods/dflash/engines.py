"""How each engine reads a DFlash or DSpark drafter's files, from the source of its loader."""

from dataclasses import replace
from typing import Any

from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import over_whole_head
from foredraft.methods.dflash.config import DFlashConfig


def as_read_by(
    engine: str, files: DrafterFiles, ours: DFlashConfig, family: str, same_embedding: bool
) -> DFlashConfig | str:
    raw, nested = files.config, files.config.get("dflash_config") or {}
    dspark, every = "dspark" in files.kind.lower(), tuple(range(len(ours.windows)))
    if reason := _refusal(engine, files, ours, dspark):
        return reason
    theirs: dict[str, Any] = {} if engine == "llamacpp" else {"embedding_scale": 1.0}
    sliding = tuple(layer for layer in every if ours.windows[layer])
    if engine in ("sglang", "trtllm", "speculators") and not same_embedding:
        theirs["own_embedding"] = False
    if engine == "llamacpp" and family.startswith("gemma"):
        stated = {**raw, **nested}.get("input_embedding_scale")
        theirs["embedding_scale"] = stated or ours.shape.width**0.5
    # speculators builds transformers' Qwen3 layer, whose plain RoPE has no partial factor.
    if engine == "sglang" or (engine == "speculators" and ours.rope.rope_type == "default"):
        theirs["rope"] = ours.rope if _has_rope_dim(raw) else over_whole_head(ours.rope)
    if files.speculator:
        acausal = raw.get("sliding_window_non_causal", engine == "vllm")
        theirs["causal"] = () if acausal else every if engine == "vllm" else sliding
        return replace(ours, **theirs)

    anchor = raw.get("sample_from_anchor", True) if dspark else False
    outputs = nested.get("target_layer_ids") or raw.get("target_layer_ids") or ()
    theirs["taps"] = tuple(sorted(layer + 1 for layer in outputs)) or ours.taps
    if engine == "vllm":
        theirs["taps"] = tuple(raw.get("eagle_aux_hidden_state_layer_ids") or theirs["taps"])
        if not dspark:
            anchor = nested.get("sample_from_anchor") or raw.get("sample_from_anchor")
    if engine == "sglang" and raw.get("is_causal") is None:
        theirs["causal"] = sliding
    if engine == "trtllm":
        theirs["windows"] = ours.windows if nested.get("use_swa") else (None,) * len(every)
        theirs["causal"] = every if nested.get("causal") else ()
    if engine == "llamacpp":  # one flag serves all layers
        theirs["causal"] = every if raw.get("is_causal") or nested.get("causal") else ()
    return replace(ours, sample_from_anchor=bool(anchor), **theirs)


def _has_rope_dim(config: dict[str, Any]) -> bool:
    """Whether the config gives the rotated width in the one key from which SGLang reads it."""
    sections = config.get("rope_parameters"), config.get("rope_scaling")
    return any(isinstance(section, dict) and "rope_dim" in section for section in sections)


def _refusal(engine: str, files: DrafterFiles, ours: DFlashConfig, dspark: bool) -> str | None:
    whole_only = engine in ("sglang", "trtllm") or (engine == "llamacpp" and not dspark)
    reasons = {
        "it reads only its own layout": engine == "speculators" and not files.speculator,
        "it does not read speculators' layout": files.speculator
        and (engine == "trtllm" or (engine in ("sglang", "llamacpp") and not dspark)),
        f"it needs the whole vocabulary, which is --draft-vocab-size {ours.vocabulary}": whole_only
        and ours.draft_vocabulary < ours.vocabulary,
        "it would use the target's head in place of this drafter's": ours.own_head
        and (whole_only or (engine == "speculators" and ours.draft_vocabulary == ours.vocabulary)),
        "its DSpark needs a Markov head": dspark and not ours.markov_rank,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
