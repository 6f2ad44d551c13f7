"""Where a decoding step's time goes, each part beside its limit.

A part's limit is the larger of its bytes over the memory's rate and its FLOPs over the peak. Both
rates are the best that PyTorch or our own matmul reaches, measured between the prompts. On a shared
machine no step averages the best of several tries, so the share of the mean is given too.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from foredraft.core.layout import Layout, causal_layout
from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.kernels.choose import choose_kernels
from foredraft.kernels.operands import BLOCK, Heads
from foredraft.nn.layers import Linear


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Machine:
    def __init__(self) -> None:
        self._kernels = kernels = choose_kernels(torch.device("cpu"), torch.float32)
        self._large, self._small = torch.ones(1 << 17, 1024), torch.ones(1536, 1024)  # 537 MB
        self._packed = [kernels.pack(each, None, False) for each in (self._large, self._small)]

    def rates(self) -> tuple[float, float, float]:
        """Now: bytes a second at best and on average, and FLOPs a second."""
        linear, (large, small), x = self._kernels.linear, self._packed, self._small
        reads = self._large.sum, lambda: linear(x[:1], large, None, None)
        products = (lambda: x @ x.T), lambda: linear(x, small, None, None)
        times = [[seconds_of(each) for _ in range(3)] for each in reads]
        best, usual = min(map(min, times)), min(map(statistics.mean, times))
        product, size = min(map(seconds_of, products * 2)), self._large.nbytes
        return size / best, size / usual, 2 * len(x) * x.numel() / product


def sizes(model: torch.nn.Module) -> tuple[int, int]:
    """The bytes of its matrices, and their FLOPs for one row."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    weights = sum(each._packed.inputs * each._packed.outputs * (1 + each.gated) for each in layers)
    parts = [part for layer in layers for part in layer._packed.parts]
    return sum(tensor.nbytes for part in parts for tensor in part.storage), 2 * weights


def watch(owner: Any, name: str, calls: list[tuple[float, Any]]) -> None:
    inner = getattr(owner, name)

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = inner(*args)
        calls.append((time.perf_counter() - start, args))
        return result

    setattr(owner, name, timed)


@torch.inference_mode()
def profile(runner: Runner, rows: Any, options: DecodingConfig, machine: Machine) -> None:
    target: Any = runner.target
    shape, layers, cache = target.spec.shape, target.spec.layers, target.caches[0]
    calls: dict[str, list[tuple[float, Any]]] = {name: [] for name in ("pass", "head", "drafter")}
    watch(target, "forward", calls["pass"])
    watch(target, "logits", calls["head"])
    for name in ("observe", "expand") if runner.drafter else ():
        watch(runner.drafter, name, calls["drafter"])
    entry = cache.block_bytes // BLOCK  # bytes of one position's cache
    heads = [Heads(n, shape.heads, shape.kv_heads, shape.head_dim) for n in range(layers)]
    attention = target.kernels.compile(lambda attend, qkv: [attend(h, qkv) for h in heads][-1:])

    def attention_seconds(layout: Layout) -> float:
        """A pass is one call, so this part is timed again, from a cold cache."""
        qkv = torch.ones(len(layout), (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        target._decoder.lm_head(torch.ones(1, shape.width))
        return seconds_of(lambda: attention(cache.attend(layout), qkv))

    spent, limits, counts = Counter[str](), Counter[str](), Counter[str]()
    for request in runner.setup.requests(rows, options):
        bandwidth, usual, peak = machine.rates()
        counts.update(bandwidth=bandwidth / len(rows), peak=peak / len(rows))
        core = runner.new_local_core(options)
        core.add_request(request)
        while not request.is_decoding:
            core.step()
        building: list[tuple[float, Any]] = []
        if core.executor.proposer:
            watch(core.executor.proposer, "propose", building)
        while not request.finish_reason:
            for listed in (*calls.values(), building):
                listed.clear()
            whole, length = seconds_of(core.step), request.num_computed_tokens
            took = {name: sum(each for each, _ in listed) for name, listed in calls.items()}
            size, proposing = len(calls["pass"][0][1][0]), sum(each for each, _ in building)
            if request.finish_reason:
                break
            looking = attention_seconds(causal_layout(request.slot, length, min(size, 32)))
            parts = {
                "target matmul": (took["pass"] - looking, *sizes(target._decoder.layers), size),
                "attention": (
                    looking,
                    entry * length,
                    entry * length * shape.heads / 2 / shape.kv_heads,
                    size,
                ),
                "head": (took["head"], *sizes(target._decoder.lm_head), size),
            }
            for name, (seconds, held, flops, count) in parts.items():
                spent[name] += seconds
                limits[name] += max(held / bandwidth, count * flops / peak)
                if name != "attention":
                    counts.update(read=held / bandwidth, usual=held / usual)
            if calls["drafter"]:
                passes = len(calls["drafter"]) - 1  # the root's is two calls
                limits["drafter"] += passes * sizes(runner.drafter._model)[0] / bandwidth
            spent["drafter"] += took["drafter"]
            spent["tree building"] += proposing - took["drafter"]
            spent["other Python"] += whole - proposing - took["pass"] - took["head"]
            counts.update(steps=1, rows=size)
        core.close()
    del target.forward, target.logits

    steps, total = counts["steps"], spent.total()
    print(f"{counts['bandwidth'] / 1e9:.1f} GB/s, {counts['peak'] / 1e9:.0f} GFLOP/s in fp32")
    print(f"{counts['rows'] / steps:.1f} rows and {1000 * total / steps:.2f} ms a step")
    for name in (name for name in spent if spent[name]):
        taken, least = (1000 * each[name] / steps for each in (spent, limits))
        print(f"  {name:14} {taken:6.2f}  limit {least:6.2f}")
    best, mean = (f"{counts[key] / total:.1%}" for key in ("read", "usual"))
    print(f"Reading the target's weights once takes {best} of that, and {mean} at the mean rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", help="an EAGLE-3")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int, default=9)
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()

    runner = Runner(Setup(args.target, args.drafter, EngineConfig(device="cpu")))
    options = DecodingConfig(temperature=args.temperature)
    profile(runner, read_prompts(args.prompts, args.limit), options, Machine())


if __name__ == "__main__":
    main()
