"""How each engine reads a DFlash or DSpark drafter's files, from the source of its loader."""

from dataclasses import replace
from typing import Any

from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import over_whole_head
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.methods.dflash.formats import names_dspark
from foredraft.nn.rope import Rope


def as_read_by(
    engine: str, files: DrafterFiles, ours: DFlashConfig, *, family: str, same_embedding: bool
) -> DFlashConfig | str:
    """The config that `engine` makes of the files, or the reason why it does not load them.

    `ours` is our own reading, and `family` is the target's model type. `same_embedding` says that
    any embedding in the files equals the target's.
    """
    reason = _refusal(engine, files, ours)
    if reason is not None:
        return reason
    theirs = replace(
        ours,
        embedding_scale=_embedding_scale(engine, files, ours, family),
        rope=_rope(engine, files, ours),
    )
    if engine in ("sglang", "trtllm", "speculators") and not same_embedding:
        theirs = replace(theirs, own_embedding=False)
    if files.speculator:
        return replace(theirs, causal=_causal_layers_in_speculators_layout(engine, files, ours))
    if engine == "trtllm" and not _section(files).get("use_swa"):
        theirs = replace(theirs, windows=(None,) * len(ours.windows))
    return replace(
        theirs,
        taps=_aux_layers(engine, files, ours),
        causal=_causal_layers(engine, files, ours),
        sample_from_anchor=_samples_from_anchor(engine, files),
    )


def borrows_head(engine: str, is_dspark: bool) -> bool:
    """Whether the engine always takes the target's head, which rules out a draft vocabulary."""
    return engine in ("sglang", "trtllm") or (engine == "llamacpp" and not is_dspark)


def ignores_partial_factor(engine: str, rope: Rope) -> bool:
    # speculators builds transformers' Qwen3 layer, whose plain RoPE has no partial factor.
    return engine == "sglang" or (engine == "speculators" and rope.rope_type == "default")


def _refusal(engine: str, files: DrafterFiles, ours: DFlashConfig) -> str | None:
    is_dspark = names_dspark(files)
    if engine == "speculators" and not files.speculator:
        return "it reads only its own layout"
    reads_it_for_dspark_only = engine in ("sglang", "llamacpp")
    if files.speculator and (engine == "trtllm" or (reads_it_for_dspark_only and not is_dspark)):
        return "it does not read speculators' layout"

    has_draft_vocabulary = ours.draft_vocabulary < ours.vocabulary
    uses_target_head = borrows_head(engine, is_dspark)
    if uses_target_head and has_draft_vocabulary:
        return f"it needs the whole vocabulary, which is --draft-vocab-size {ours.vocabulary}"
    if engine == "speculators" and ours.draft_vocabulary == ours.vocabulary:
        uses_target_head = True
    if uses_target_head and ours.own_head:
        return "it would use the target's head in place of this drafter's"
    if is_dspark and not ours.markov_rank:
        return "its DSpark needs a Markov head"
    return None


def _embedding_scale(engine: str, files: DrafterFiles, ours: DFlashConfig, family: str) -> float:
    """Only llama.cpp scales the embedding. For Gemma its default is the root of the width."""
    if engine != "llamacpp":
        return 1.0
    if not family.startswith("gemma"):
        return ours.embedding_scale
    stated = {**files.config, **_section(files)}.get("input_embedding_scale")
    return stated or ours.shape.width**0.5


def _rope(engine: str, files: DrafterFiles, ours: DFlashConfig) -> Rope:
    if ignores_partial_factor(engine, ours.rope) and not _has_rope_dim(files.config):
        return over_whole_head(ours.rope)
    return ours.rope


def _has_rope_dim(config: dict[str, Any]) -> bool:
    """Whether the config gives the rotated width in the one key from which SGLang reads it."""
    sections = (config.get("rope_parameters"), config.get("rope_scaling"))
    return any(isinstance(section, dict) and "rope_dim" in section for section in sections)


def _aux_layers(engine: str, files: DrafterFiles, ours: DFlashConfig) -> tuple[int, ...]:
    vllm_list = files.config.get("eagle_aux_hidden_state_layer_ids")
    if engine == "vllm" and vllm_list:
        return tuple(vllm_list)
    outputs = _section(files).get("target_layer_ids") or files.config.get("target_layer_ids")
    if outputs:
        return tuple(sorted(layer + 1 for layer in outputs))
    return ours.taps


def _samples_from_anchor(engine: str, files: DrafterFiles) -> bool:
    if names_dspark(files):
        return bool(files.config.get("sample_from_anchor", True))
    if engine == "vllm":  # the others read this key only for DSpark
        places = (_section(files), files.config)
        return any(place.get("sample_from_anchor") for place in places)
    return False


def _causal_layers(engine: str, files: DrafterFiles, ours: DFlashConfig) -> tuple[int, ...]:
    top_level_flag = files.config.get("is_causal")
    section_flag = _section(files).get("causal")
    if engine == "sglang" and top_level_flag is None:
        return _sliding_layers(ours)
    if engine == "trtllm":
        return _all_layers(ours) if section_flag else ()
    if engine == "llamacpp":  # one flag serves all layers
        return _all_layers(ours) if top_level_flag or section_flag else ()
    return ours.causal


def _causal_layers_in_speculators_layout(
    engine: str, files: DrafterFiles, ours: DFlashConfig
) -> tuple[int, ...]:
    non_causal_by_default = engine == "vllm" or files.speculator == "dflash2"
    if files.config.get("sliding_window_non_causal", non_causal_by_default):
        return ()
    return _all_layers(ours) if engine == "vllm" else _sliding_layers(ours)


def _section(files: DrafterFiles) -> dict[str, Any]:
    return files.config.get("dflash_config") or {}


def _all_layers(config: DFlashConfig) -> tuple[int, ...]:
    return tuple(range(len(config.windows)))


def _sliding_layers(config: DFlashConfig) -> tuple[int, ...]:
    return tuple(layer for layer, window in enumerate(config.windows) if window)
