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
from foredraft.methods.checkpoint.serving import engine_flags, trtllm_config
from foredraft.methods.registry import LOOKUP_NAME, NATIVE_NAME

_TREE = {"depth", "width", "nodes", "tree", "draft_schedule", "suffix", "suffix_threshold"}


def run_sweep(
    runner: Runner, rows: Sequence[Example], options: DecodingConfig, sweep: BenchConfig
) -> list[dict[str, Any]]:
    """A row's `depth` is None for the tree that the flags give, and 0 for plain decoding."""
    sizes, found = sorted({*sweep.batch_sizes}) or [options.batch_size], []
    given = options.model_dump(exclude_unset=True, exclude={"suffix_pool"})
    common = {name: value for name, value in given.items() if name not in _TREE}
    chain = {"width": 1, "suffix": runner.drafter is None}
    settings: dict[int | None, dict[str, Any]] = {0: common, None: given}
    settings |= {depth: common | chain | {"depth": depth} for depth in sorted({*sweep.depths})}
    with progress_bar("Sweeping") as show:
        for at, size in enumerate(sizes):
            done: dict[int | None, list[Request]] = {depth: [] for depth in settings}
            together = min(len(rows), size * runner.setup.parallel_dims.data_parallel.size)
            for turn, end in enumerate(range(together, len(rows) + 1, together)):
                for depth in [*settings][:: -1 if turn % 2 else 1]:
                    decoding = DecodingConfig.parse(settings[depth] | {"batch_size": size})
                    requests = runner.setup.requests(rows[end - together : end], decoding)
                    runner.decode(requests, decoding, drafting=depth != 0)
                    done[depth] += requests
                show((at + end / len(rows)) / len(sizes), f"batch size {size}")
            found += [_row(size, depth, requests, done[0]) for depth, requests in done.items()]
    return found


def _row(
    size: int, depth: int | None, requests: list[Request], plain: list[Request]
) -> dict[str, Any]:
    ours, base = tokens_per_second(requests), tokens_per_second(plain)
    if not ours or not base:
        raise ForedraftError("no answer went past its first token; raise --max-new-tokens")
    return {
        "batch_size": size,
        "depth": depth,
        "tokens_per_second": ours,
        "speedup": ours / base,
        "acceptance_length": acceptance_length(requests),
    }


def best_settings(sweep: Sequence[Mapping[str, Any]], setup: Setup) -> list[dict[str, Any]]:
    """For each batch size. Other engines get the best chain, and nothing if none pays."""
    best, method = [], setup.engine_method
    drafter = None if setup.drafter_name == NATIVE_NAME else setup.drafter_name
    for size in dict.fromkeys(row["batch_size"] for row in sweep):
        rows = sorted((r for r in sweep if r["batch_size"] == size), key=lambda r: -r["speedup"])
        ours = rows[0]["depth"]
        depth = next(row["depth"] for row in rows if row["depth"] is not None)
        chain = f"--depth {ours} --width 1" + " --no-suffix" * (setup.drafter_name != LOOKUP_NAME)
        flags = {"foredraft": "(no change)" if ours is None else chain if ours else "--nodes 0"}
        if method and depth:
            for engine in ("vllm", "sglang", "llamacpp"):
                flags[engine] = shlex.join(engine_flags(engine, method, depth, drafter))
            flags["trtllm"] = (
                f"speculative_config: {json.dumps(trtllm_config(method, depth, drafter))}"
            )
        best.append({"batch_size": size, "speedup": rows[0]["speedup"], "flags": flags})
    return best
