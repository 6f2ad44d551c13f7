"""What each engine makes of the parts that DFlash 2 adds, from the source of its loader."""

from dataclasses import replace
from typing import Any

from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.dflash.formats import names_dflash2
from foredraft.methods.dflash.v2.config import DFlash2Config
from foredraft.methods.dflash.v2.formats import DFLASH2, SIZE_KEYS

NEEDS_WHOLE_VOCABULARY = "its selector needs the whole vocabulary"


def llama_cpp_max_top_k(width: int) -> int:
    """llama.cpp returns K candidates and their K * K scores in the place of one hidden state."""
    top_k = 1
    while (top_k + 1) * (top_k + 2) <= width:
        top_k += 1
    return top_k


def too_many_candidates(engine: str, config: DFlash2Config) -> str | None:
    """The reason for a refusal, if the engine has no room for the selector's candidates."""
    limit = llama_cpp_max_top_k(config.shape.width)
    if engine == "llamacpp" and config.selector_top_k > limit:
        return f"at this width it takes a selector_top_k of at most {limit}"
    return None


def refusal(engine: str, files: DrafterFiles, ours: DFlash2Config) -> str | None:
    """Why the engine would not load the files as a DFlash 2."""
    if ours.draft_vocabulary < ours.vocabulary:
        return NEEDS_WHOLE_VOCABULARY
    if not names_dflash2(files):
        return f"it runs a selector only under the architecture {DFLASH2}"
    missing = [key for key in SIZE_KEYS if key not in _section(files)]
    if missing and not files.speculator:
        return f"it reads {missing[0]} only from dflash_config"
    return too_many_candidates(engine, ours)


def with_scales(engine: str, files: DrafterFiles, theirs: DFlash2Config) -> DFlash2Config:
    """The engine's reading of a DFlash, with the scales that it applies to a DFlash 2."""
    stated = {} if files.speculator else _section(files)
    if engine == "llamacpp":
        stated = files.config | stated
    if engine == "vllm":
        theirs = replace(theirs, embedding_scale=stated.get("input_embedding_scale", 1.0))
    return replace(
        theirs,
        output_multiplier=stated.get("output_multiplier") or 1.0,
        final_logit_softcapping=stated.get("final_logit_softcapping") or None,
    )


def _section(files: DrafterFiles) -> dict[str, Any]:
    return files.config.get("dflash_config") or {}
