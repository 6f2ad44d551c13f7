"""What a speculative config of vLLM's or TensorRT-LLM's means, as foredraft's options."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, located, user_path
from foredraft.methods.base import SavedDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import CONFIG, Overrides
from foredraft.methods.checkpoint.store import identify
from foredraft.methods.registry import LOOKUP_NAME, NATIVE_NAME
from foredraft.serve.speculative_config import FLAG, ForeignSpeculativeConfig
from foredraft.targets.gguf.find import find_gguf

log = logging.getLogger(__name__)

_LOOKUPS = ("ngram", "suffix", "sa")
# Our method for each of the engines' that needs weights.
_METHODS = {
    "eagle": "eagle3",
    "eagle3": "eagle3",
    "dflash": "dflash",
    "dspark": "dflash",
    "medusa": "medusa",
    "mtp": "mtp",
    "draft_model": "assistant",
}
# The methods of ours that the engines run under another's name.
_SERVED_AS = {"dflash2": "dflash", "gemma4-assistant": "mtp", "mistral-eagle": "eagle3"}
_VLLM_NGRAM_LENGTH = 5  # where neither prompt_lookup_min nor prompt_lookup_max is given
_VLLM_SUFFIX_DEPTH = 8  # where num_speculative_tokens is not
_GLOBAL_POOL_TOKENS = 1 << 20  # TensorRT-LLM counts its pool in requests, and we in tokens
_ANY_BATCH_SIZE = 1 << 20  # a schedule's bound that no batch reaches
_TREE_OPTIONS = {"depth", "nodes", "tree", "draft_schedule"}
# For each flag, the options that it leaves no room for in a config.
_REPLACES = {
    "tree": {"depth", "width", "nodes", "draft_schedule"},
    "draft_schedule": {"depth", "tree"},
    "depth": {"tree", "draft_schedule"},
    "width": {"tree"},
    "nodes": {"tree"},
}
# For each switch, the options that go with it when a flag turns it off.
_SWITCHED = {
    "suffix": {"suffix_threshold", "suffix_pool"},
    "relaxed_thinking": {"relaxed_top_k", "relaxed_delta", "think_tokens"},
}
# All that is left of a config once `--nodes 0` turns drafting off.
_ENGINE_OPTIONS = {"drafter", "set", "mtp_mode", "graphs"}


def translate(
    config: ForeignSpeculativeConfig | str, target: str | Path | None = None, **flags: Any
) -> dict[str, Any]:
    """Our options: the `flags`, and all of the config that agrees with them."""
    if isinstance(config, str):
        config = ForeignSpeculativeConfig.read(config)
    if config.kind not in (None, *_LOOKUPS, *_METHODS):
        raise ForedraftError(
            f"{FLAG} has the method {config.kind!r}, which foredraft lacks; "
            f"choose from {', '.join(sorted({*_METHODS, *_LOOKUPS} - {'eagle'}))}"
        )
    flags = {name: value for name, value in flags.items() if value is not None}
    options = {"drafter": flags.get("drafter") or _drafter(config, target)}
    options |= _engine_config(config)
    options |= _tree(config)
    options |= _lookup(config)
    options |= _relaxed_acceptance(config)
    _warn_of_unused(config, ["draft_sample_method"], "drafts share the target's sampling noise")

    if "set" in flags:  # the later of two overrides wins
        flags["set"] = [*options["set"], *Overrides.parse({"set": flags["set"]}).set]
    dropped = {key for name in flags for key in _REPLACES.get(name, ())}
    dropped |= {key for name, keys in _SWITCHED.items() if flags.get(name) is False for key in keys}
    kept = _ENGINE_OPTIONS if flags.get("nodes") in (0, "0") else options.keys() - dropped
    return {key: value for key, value in options.items() if key in kept} | flags


def check_method(config: ForeignSpeculativeConfig, drafter: str) -> None:
    """vLLM never changes a named method to suit the checkpoint, so the two must agree."""
    if config.kind not in _METHODS or drafter == LOOKUP_NAME:
        return
    found, _ = identify(drafter, Overrides())
    served_as = _SERVED_AS.get(found, found)
    if served_as != _METHODS[config.kind]:
        name = "draft_model" if found == "assistant" else served_as
        raise ForedraftError(
            f"{FLAG} has the method {config.kind}, and {drafter} is of the method {name}; "
            "change the method or the model"
        )
    if config.kind == "eagle" and found == "eagle3":
        log.warning("In vLLM the method eagle is EAGLE-1. %s is served as eagle3.", drafter)


def default_depth(options: Mapping[str, Any], drafter: SavedDrafter | None) -> dict[str, int]:
    """The depth for options that size no tree: as in vLLM, the one that the checkpoint has."""
    if options.keys() & _TREE_OPTIONS:
        return {}
    if isinstance(drafter, DrafterCheckpoint) and drafter.trained_depth:
        return {"depth": drafter.trained_depth}
    log.warning("%s has no num_speculative_tokens, so foredraft's default depth is used.", FLAG)
    return {}


def _drafter(config: ForeignSpeculativeConfig, target: str | Path | None) -> str:
    """The value of `--drafter`."""
    if config.kind in _LOOKUPS:
        named = config.model not in (None, "ngram", "[ngram]", config.kind)
        unused = ["revision", "subfolder"]
        if named:
            unused.append("model")
        _warn_of_unused(config, unused, f"the method {config.kind} has no weights")
        return LOOKUP_NAME
    if config.subfolder:
        if config.model:
            raise ForedraftError(f"{FLAG}'s subfolder is one of the target's; remove it or model")
        _warn_of_unused(config, ["revision"], "the subfolder is read at the target's revision")
        if found := _in_target(target, config.subfolder):
            return found
        raise ForedraftError(
            f"the target has no {config.subfolder}/{CONFIG}; correct {FLAG}'s subfolder"
        )
    is_target = target is not None and located(config.model) == located(str(target))
    if config.kind == "mtp" and (config.model is None or is_target):
        _warn_of_unused(config, ["revision"], "the target's own MTP modules are used")
        return NATIVE_NAME
    if config.model is None:  # vLLM then looks in the subfolder that is named after the method
        if found := _in_target(target, config.kind):
            _warn_of_unused(config, ["revision"], "the subfolder is read at the target's revision")
            return found
        raise ForedraftError(f"{FLAG} has no model; add one, or pass --drafter")
    if config.revision and not user_path(config.model).exists():
        return str(locate(config.model, ["*"], "drafter", revision=config.revision))
    _warn_of_unused(config, ["revision"], "the model is a local folder")
    return config.model


def _in_target(target: str | Path | None, subfolder: str | None) -> str | None:
    """The local path of a drafter that comes in a subfolder of its target, if there is one."""
    if target is None or subfolder is None or find_gguf(target, "target"):
        return None
    folder = locate(target, [CONFIG, f"{subfolder.strip('/')}/*"], "target") / subfolder
    return str(folder) if (folder / CONFIG).is_file() else None


def _engine_config(config: ForeignSpeculativeConfig) -> dict[str, Any]:
    overrides = []
    if config.captured_layers:  # these name the layers whose outputs are read
        overrides.append(f"taps={sorted(layer + 1 for layer in config.captured_layers)}")
    if config.mask_token_id is not None:
        overrides.append(f"mask_token_id={config.mask_token_id}")
    options: dict[str, Any] = {"set": overrides}
    if config.use_mtp_vanilla:  # if false, the module count decides, as in our auto
        options["mtp_mode"] = "vanilla"
    if config.enforce_eager:
        options["graphs"] = "off"
    return options


def _tree(config: ForeignSpeculativeConfig) -> dict[str, Any]:
    """As in those engines, the tree is a plain chain unless the config says otherwise."""
    depth = config.depth
    if depth is None and config.kind == "suffix":
        depth = min(_VLLM_SUFFIX_DEPTH, config.suffix_decoding_max_tree_depth)
    options = {"tree": config.eagle_choices, "draft_schedule": _schedule(config, depth)}
    sizes: dict[str, int | None] = {} if any(options.values()) else {"depth": depth}
    if config.use_dynamic_tree:
        sizes |= {"width": config.dynamic_tree_width, "nodes": config.max_total_draft_tokens}
    else:
        sizes["width"] = None if config.eagle_choices else 1
        unused = ["dynamic_tree_width", "max_total_draft_tokens"]
        _warn_of_unused(config, unused, "use_dynamic_tree is off")
    return {key: value for key, value in (options | sizes).items() if value is not None}


def _schedule(config: ForeignSpeculativeConfig, depth: int | None) -> dict[int, int] | None:
    """The value of `--draft-schedule`: the depth up to each batch size."""
    schedule = config.draft_len_schedule
    if ranges := config.num_speculative_tokens_per_batch_size:
        if schedule:
            raise ForedraftError(f"{FLAG} has two schedules; remove draft_len_schedule")
        schedule = _schedule_of_ranges(ranges, depth)
    if limit := config.max_concurrency:
        if depth is None:
            raise ForedraftError(f"{FLAG} has max_concurrency; add its max_draft_len")
        # No larger batch drafts, so the entry that covers the limit ends there.
        entries = sorted((schedule or {limit: depth}).items(), reverse=True)
        schedule = {min(size, limit): each for size, each in entries}
    return schedule


def _schedule_of_ranges(ranges: list[tuple[int, int, int]], most: int | None) -> dict[int, int]:
    """In vLLM a range's depth holds until the next range starts, and the last one's for good."""
    ranges = sorted(ranges)
    bounds = [first - 1 for first, _, _ in ranges[1:]] + [_ANY_BATCH_SIZE]
    schedule = {}
    for (first, last, depth), bound in zip(ranges, bounds, strict=True):
        if ranges[0][0] != 1 or first > last or (bound != _ANY_BATCH_SIZE and last > bound):
            raise ForedraftError(
                f"{FLAG}'s num_speculative_tokens_per_batch_size has the range {first} to {last}; "
                "give ranges that start at 1 and do not overlap"
            )
        schedule[bound] = depth if most is None else min(depth, most)
    return schedule


def _lookup(config: ForeignSpeculativeConfig) -> dict[str, Any]:
    """The suffix automaton's options. It stands in for every kind of lookup in the text."""
    merged = config.sa_config
    ngram_keys = ["prompt_lookup_min", "prompt_lookup_max"]
    suffix_keys = [
        key for key in ForeignSpeculativeConfig.model_fields if key.startswith("suffix_dec")
    ]
    if config.kind != "suffix":
        _warn_of_unused(config, suffix_keys, "the method is not suffix")
    if config.kind != "ngram":
        _warn_of_unused(config, ngram_keys, "the method is not ngram")
    if config.kind not in _LOOKUPS and merged is None:
        unused = ["threshold", "enable_global_pool", "max_matching_ngram_size"]
        _warn_of_unused(config, unused, "the method looks nothing up")
        return {"suffix": False}

    threshold = config.threshold or (merged.threshold if merged else None)
    pool = None
    if config.enable_global_pool or (merged and merged.enable_global_pool):
        pool = _GLOBAL_POOL_TOKENS
    if config.max_matching_ngram_size > 0:
        _warn_of_unused(config, ["max_matching_ngram_size"], "the longest match is used")
    if config.kind == "ngram":
        threshold = _shortest_ngram(config) or threshold
    if config.kind == "suffix":
        pool = _vllm_suffix_pool(config) or pool
    options = {"suffix": True, "suffix_threshold": threshold, "suffix_pool": pool}
    return {key: value for key, value in options.items() if value is not None}


def _shortest_ngram(config: ForeignSpeculativeConfig) -> int | None:
    """In vLLM each of the two bounds defaults to the other. TensorRT-LLM has no lower one."""
    shortest = config.prompt_lookup_min
    longest = config.prompt_lookup_max
    if shortest and longest and shortest > longest:
        raise ForedraftError(f"{FLAG}'s prompt_lookup_min exceeds prompt_lookup_max; lower it")
    if longest:
        log.warning(
            "%s's prompt_lookup_max is no upper bound here: a longer match is preferred.", FLAG
        )
    default = None if config.decoding_type else _VLLM_NGRAM_LENGTH
    return shortest or longest or default


def _vllm_suffix_pool(config: ForeignSpeculativeConfig) -> int | None:
    """vLLM's suffix decoding also matches finished requests, unless either key is 0."""
    _warn_of_unused(config, ["suffix_decoding_max_tree_depth"], "the longest match is used")
    deprecated = ["suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob"]
    _warn_of_unused(config, deprecated, "every match drafts to the full depth, as in vLLM")
    if not config.suffix_decoding_max_cached_requests:
        return None
    _warn_of_unused(config, ["suffix_decoding_max_cached_requests"], "the pool counts tokens")
    return config.suffix_decoding_corpus_tokens or None


def _relaxed_acceptance(config: ForeignSpeculativeConfig) -> dict[str, Any]:
    marker_keys = ["begin_thinking_phase_token", "end_thinking_phase_token"]
    if not config.use_relaxed_acceptance_for_thinking:
        unused = ["relaxed_topk", "relaxed_delta", *marker_keys]
        _warn_of_unused(config, unused, "use_relaxed_acceptance_for_thinking is off")
        return {}
    options: dict[str, Any] = {
        "relaxed_thinking": True,
        "relaxed_top_k": config.relaxed_topk,
        "relaxed_delta": config.relaxed_delta,
    }
    markers = [getattr(config, key) for key in marker_keys]
    if markers.count(None) == 1:
        raise ForedraftError(f"{FLAG} has only one of {' and '.join(marker_keys)}; give both")
    if None not in markers:
        options["think_tokens"] = markers
    return options


def _warn_of_unused(config: ForeignSpeculativeConfig, fields: Iterable[str], reason: str) -> None:
    """Name each of these fields that the config gives."""
    for field in fields:
        if field in config.model_fields_set:
            key = ForeignSpeculativeConfig.model_fields[field].alias or field
            log.warning("%s's %s has no effect here: %s.", FLAG, key, reason)
