"""Speed-up by load and draft length, and the best settings in each engine's words."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.bench.config import BenchConfig
from foredraft.bench.report import acceptance_length, tokens_per_second
from foredraft.core.errors import ForedraftError
from foredraft.core.progress import progress_bar
from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import Setup
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE
from foredraft.methods.checkpoint.serving import engine_flags, trtllm_config
from foredraft.methods.registry import LOOKUP_NAME, NATIVE_NAME

_TREE_OPTIONS = {"depth", "width", "nodes", "tree", "draft_schedule", "suffix", "suffix_threshold"}

# A tree is named by the depth of its chain, with two special values.
_Depth = int | None
_PLAIN = 0
_AS_FLAGGED = None  # the tree that the user's flags give


def run_sweep(
    runner: Runner, examples: Sequence[Example], options: DecodingConfig, config: BenchConfig
) -> list[dict[str, Any]]:
    """The figures of each tree at each batch size. The trees take turns on every batch."""
    sizes = sorted(set(config.batch_sizes)) or [options.batch_size]
    trees = _tree_options(options, config, has_drafter=runner.drafter is not None)
    results = []
    with progress_bar("Sweeping") as show:
        for number, size in enumerate(sizes):
            finished: dict[_Depth, list[Request]] = {depth: [] for depth in trees}
            replicas = runner.setup.parallel_dims.data_parallel.size
            count = min(len(examples), size * replicas)
            for turn, end in enumerate(range(count, len(examples) + 1, count)):
                order = list(trees)
                if turn % 2:  # so that no tree always runs first
                    order.reverse()
                for depth in order:
                    decoding = DecodingConfig.parse(trees[depth] | {"batch_size": size})
                    requests = runner.setup.requests(examples[end - count : end], decoding)
                    runner.decode(requests, decoding, drafting=depth != _PLAIN)
                    finished[depth] += requests
                show((number + end / len(examples)) / len(sizes), f"batch size {size}")
            for depth, requests in finished.items():
                results.append(_figures(size, depth, requests, finished[_PLAIN]))
    return results


def _tree_options(
    options: DecodingConfig, config: BenchConfig, has_drafter: bool
) -> dict[_Depth, dict[str, Any]]:
    """The decoding options of each tree. No pool is kept, or a run would copy the one before."""
    given = options.model_dump(exclude_unset=True, exclude={"suffix_pool"})
    common = {name: value for name, value in given.items() if name not in _TREE_OPTIONS}
    trees: dict[_Depth, dict[str, Any]] = {_PLAIN: common, _AS_FLAGGED: given}
    for depth in sorted(set(config.depths)):
        trees[depth] = common | {"depth": depth, "width": 1, "suffix": not has_drafter}
    return trees


def _figures(
    size: int, depth: _Depth, requests: list[Request], plain: list[Request]
) -> dict[str, Any]:
    rate = tokens_per_second(requests)
    plain_rate = tokens_per_second(plain)
    if not rate or not plain_rate:
        raise ForedraftError("no answer went past its first token; raise --max-new-tokens")
    return {
        "batch_size": size,
        "depth": depth,
        "tokens_per_second": rate,
        "speedup": rate / plain_rate,
        "acceptance_length": acceptance_length(requests),
    }


def best_settings(sweep: Sequence[Mapping[str, Any]], setup: Setup) -> list[dict[str, Any]]:
    """Each engine's flags for each batch size. Others get the best chain, if any chain pays."""
    best = []
    for size in dict.fromkeys(result["batch_size"] for result in sweep):
        results = [result for result in sweep if result["batch_size"] == size]
        results.sort(key=lambda result: -result["speedup"])
        depths = [result["depth"] for result in results]
        best_chain = next(depth for depth in depths if depth is not _AS_FLAGGED)
        flags = {"foredraft": _our_flags(depths[0], setup)}
        if best_chain != _PLAIN:
            flags |= _other_engines_flags(best_chain, setup)
        best.append({"batch_size": size, "speedup": results[0]["speedup"], "flags": flags})
    return best


def _our_flags(depth: _Depth, setup: Setup) -> str:
    if depth is _AS_FLAGGED:
        return "(no change)"
    if depth == _PLAIN:
        return "--nodes 0"
    chain = f"--depth {depth} --width 1"
    return chain if setup.drafter_name == LOOKUP_NAME else f"{chain} --no-suffix"


def _other_engines_flags(depth: int, setup: Setup) -> dict[str, str]:
    method = setup.engine_method
    if not method:
        return {}
    drafter = None if setup.drafter_name == NATIVE_NAME else setup.drafter_name
    paths = {"vllm": drafter, "sglang": drafter, "llamacpp": drafter and GGUF_FILE}
    flags = {
        engine: shlex.join(engine_flags(engine, method, depth, path))
        for engine, path in paths.items()
    }
    flags["trtllm"] = f"speculative_config: {json.dumps(trtllm_config(method, depth, drafter))}"
    return flags
