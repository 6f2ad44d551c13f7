"""Other engines' speculative configs, in our words."""

from collections.abc import Mapping
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_yaml, user_path
from foredraft.methods.registry import LOOKUP_NAME, NATIVE_NAME

_RENAMED = {
    **dict.fromkeys(("model", "speculative_model", "speculative_model_dir"), "drafter"),
    **dict.fromkeys(
        ("num_nextn_predict_layers", "num_speculative_tokens", "max_draft_len"), "depth"
    ),
    "max_total_draft_tokens": "nodes",
    "dynamic_tree_max_topK": "width",
    "eagle_choices": "tree",
    "draft_len_schedule": "draft_schedule",
    "prompt_lookup_min": "suffix_threshold",
    "use_relaxed_acceptance_for_thinking": "relaxed_thinking",
    "relaxed_topk": "relaxed_top_k",
    "relaxed_delta": "relaxed_delta",
}
_LOOKUPS = ("sa", "ngram", "suffix")
_NAMED = ("eagle", "eagle3", "dflash", "dspark", "medusa", "draft_model", "draft_target", "")
# These choose among ways to compute the same thing, or bound what we search whole.
_WITHOUT_EFFECT = {"eagle3_one_model", "mtp_eagle_one_model", "allow_advanced_sampling"}
_WITHOUT_EFFECT |= {"max_matching_ngram_size", "prompt_lookup_max", "enforce_eager"}
_POOL = 1 << 20
# For each flag, what it leaves no room for in a config.
_REPLACES = {
    "tree": {"depth", "width", "nodes", "draft_schedule"},
    "draft_schedule": {"depth", "tree"},
    "depth": {"tree", "draft_schedule"},
    "width": {"tree"},
    "nodes": {"tree"},
}
_LOADING = {"drafter", "set", "mtp_mode"}


def translate(given: str, **flags: Any) -> dict[str, Any]:
    """Our options: the `flags`, and all of the config that agrees with them."""
    flags = {name: value for name, value in flags.items() if value is not None}
    ours = _options(_read(given), needs_drafter="drafter" not in flags)
    dropped = {key for name in flags for key in _REPLACES.get(name, ())}
    kept = _LOADING if flags.get("nodes") == 0 else ours.keys() - dropped
    return {key: value for key, value in ours.items() if key in kept} | flags


def _options(config: dict[str, Any], needs_drafter: bool) -> dict[str, Any]:
    """As in those engines, the tree is a plain chain unless the config says otherwise."""
    kind = str(config.pop("method", None) or config.pop("decoding_type", "")).lower()
    ours = {new: config.pop(old) for old, new in _RENAMED.items() if old in config}
    if kind in _LOOKUPS or kind.endswith("mtp"):
        ours.setdefault("drafter", LOOKUP_NAME if kind in _LOOKUPS else NATIVE_NAME)
    elif kind not in _NAMED or (needs_drafter and "drafter" not in ours):
        raise ForedraftError(
            f"--speculative-config has the unknown method {kind!r}, or no model; mend it"
        )
    merged = config.pop("sa_config", None)
    ours["suffix"] = kind in _LOOKUPS or merged is not None
    config |= dict(merged or {})
    ours |= {"suffix_threshold": config.pop("threshold")} if "threshold" in config else {}
    ours |= {"suffix_pool": _POOL} if config.pop("enable_global_pool", False) else {}
    if "use_mtp_vanilla" in config:
        ours["mtp_mode"] = "vanilla" if config.pop("use_mtp_vanilla") else "eagle"
    markers = [config.pop(f"{edge}_thinking_phase_token", None) for edge in ("begin", "end")]
    ours |= {"think_tokens": markers} if markers != [None, None] else {}
    left = config.pop("eagle3_layers_to_capture", None) or config.pop("target_layer_ids", None)
    ours["set"] = [f"taps={sorted(layer + 1 for layer in left)}"] if left else []
    ours["set"] += (
        [f"mask_token_id={config.pop('mask_token_id')}"] if "mask_token_id" in config else []
    )
    if most := config.pop("max_concurrency", None):
        if "depth" not in ours:
            raise ForedraftError("--speculative-config has max_concurrency; add its max_draft_len")
        ours["draft_schedule"] = _capped(ours.get("draft_schedule") or {most: ours["depth"]}, most)
    if not config.pop("use_dynamic_tree", False):
        ours = {key: value for key, value in ours.items() if key not in ("width", "nodes")}
        ours |= {} if "tree" in ours else {"width": 1}
    if ours.keys() & {"tree", "draft_schedule"}:
        ours.pop("depth", None)
    if config.get("draft_tensor_parallel_size") == 1:
        del config["draft_tensor_parallel_size"]
    for key in sorted(config.keys() - _WITHOUT_EFFECT):
        raise ForedraftError(f"--speculative-config has {key}, which foredraft lacks; remove it")
    return ours


def _capped(schedule: Mapping[Any, int], most: int) -> dict[int, int]:
    """No batch above `most` drafts. The entry that covers that size ends there."""
    sizes = sorted(schedule, key=int, reverse=True)
    return {min(int(size), int(most)): schedule[size] for size in sizes}


def _read(given: str) -> dict[str, Any]:
    inline = given.lstrip().startswith("{")
    read = read_yaml(given if inline else user_path(given), "--speculative-config")
    if isinstance(read, Mapping) and "speculative_config" in read:
        for key in sorted(read.keys() - {"speculative_config"}):
            raise ForedraftError(f"--speculative-config has {key} beside it; remove that")
        read = read["speculative_config"]
    if not isinstance(read, Mapping):
        raise ForedraftError("--speculative-config holds no mapping; give vLLM's or TensorRT-LLM's")
    return {str(key): value for key, value in read.items() if value is not None}
