"""Times decoding and training on random weights of Llama-8B's shape.

Decoding is compared with transformers, and with the time that reading the weights once takes.
Random guesses are never accepted, so this times steps, and says nothing of acceptance. `--small`
runs the same code on a toy, on any device.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_records import Record, append_record
from transformers import AutoModelForCausalLM, LlamaConfig

from foredraft.core.sampling import Sampler
from foredraft.core.span import HiddenStates
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.engine.core import EngineCore
from foredraft.engine.executor.cuda_graph.executor import CudaGraphExecutor
from foredraft.engine.executor.cuda_graph.graph_cache import GraphCache
from foredraft.engine.executor.eager import EagerExecutor
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.spec.fixed_trees import DynamicTree
from foredraft.engine.spec.proposer import Proposer
from foredraft.kernels.choose import choose_kernels
from foredraft.kernels.torch_ops import Kernels
from foredraft.methods.eagle3.drafter import Eagle3Drafter
from foredraft.methods.registry import method_config_of
from foredraft.nn import weights
from foredraft.nn.batch import Batch
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec
from foredraft.targets.native.decoder import NativeConfig, NativeTarget, NativeWeights
from foredraft.train.learner import Learner
from foredraft.train.options import TrainingConfig

PROMPT_TOKENS = 256
TIMED_STEPS = 64
WARM_UP_RUNS = 3
H100_TFLOPS = 989  # of the SXM card, in dense bf16
BATCH_SIZES = {"eager": (1, 8), "graphs": (1, 8), "compiled": (1,)}  # by decoding mode

Measurement = tuple[str, Record]  # a line to print, and the same figures for JSON


@dataclass(frozen=True)
class ModelSize:
    vocabulary: int
    layers: int
    shape: LayerShape
    training_tokens: int  # in one optimizer step


LLAMA_8B = ModelSize(128256, 32, LayerShape(4096, 14336, 32, 8, 128, 1e-5), 4096)
TOY = ModelSize(512, 8, LayerShape(64, 128, 4, 2, 16, 1e-5), 256)


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    seconds = []
    for _ in range(WARM_UP_RUNS + repeats):
        start = time.perf_counter()
        work()
        Kernels(device, torch.float32).synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_RUNS:])


def as_stored(tensors: Mapping[str, torch.Tensor]) -> dict[str, weights.Stored]:
    return {name: weights.Stored.of(Path(), name, tensor) for name, tensor in tensors.items()}


def random_llama(size: ModelSize, device: torch.device) -> Any:
    """transformers' model. It is built from a config, which brings in no Hub kernels."""
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        num_hidden_layers=size.layers,
        hidden_size=size.shape.width,
        intermediate_size=size.shape.mlp_width,
        num_attention_heads=size.shape.heads,
        num_key_value_heads=size.shape.kv_heads,
    )
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def dense_target(model: Any, size: ModelSize, wanted_kernels: str) -> NativeTarget:
    """Our decoder, with the weights of transformers' `model`."""
    shape, rope = size.shape, Rope(rope_theta=5e5)
    end_widths = shape.width, shape.width
    spec = TargetSpec(
        "random", "llama", size.vocabulary, 8192, size.layers, shape, rope, end_widths, (), False
    )
    config = NativeConfig(size.vocabulary, shape, rope, (None,) * size.layers, tied=False)
    stored = NativeWeights(config, as_stored(model.state_dict()), "random")
    kernels = choose_kernels(model.device, model.dtype, wanted_kernels)
    return NativeTarget(spec, stored, kernels, model.dtype)


def as_drafter(trainable: Any, target: NativeTarget) -> Eagle3Drafter:
    with torch.device("meta"):
        model = type(trainable.model)(trainable.model.config)
    weights.load(model, as_stored(weights.checkpoint_tensors(trainable.model)), target.kernels)
    return Eagle3Drafter(model, trainable.vocabulary, target)


@torch.no_grad()
def measure_transformers(model: Any) -> Measurement:
    ids = torch.ones(1, PROMPT_TOKENS, dtype=torch.long, device=model.device)

    def seconds_for(count: int) -> float:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        generate = partial(model.generate, ids, pad_token_id=0, **settings)
        return median_seconds(generate, model.device, repeats=1)

    token_ms = 1e3 * (seconds_for(1 + TIMED_STEPS) - seconds_for(1)) / TIMED_STEPS
    line = f"transformers.generate: {token_ms:.2f} ms a token"
    return line, {"name": "transformers", "token_ms": token_ms}


def read_seconds(byte_count: int, kernels: Kernels) -> float:
    """How long the device takes to read this much memory. It is timed on a part, to save memory."""
    parts = 8
    length = byte_count // parts // kernels.dtype.itemsize
    block = torch.ones(length, dtype=kernels.dtype, device=kernels.device)
    return parts * median_seconds(block.sum, kernels.device, repeats=10)


def step_seconds(
    target: NativeTarget, drafter: Eagle3Drafter | None, batch: int, mode: str
) -> float:
    slots = KVCacheManager(target, drafter)
    proposer = None
    if drafter is not None:
        proposer = Proposer(target, drafter, None, DynamicTree(5, 4, 15), scratch=96)
    graphs = GraphCache(target, slots, compiles=mode == "compiled")
    executor = EagerExecutor(target, proposer)
    if mode != "eager":
        executor = CudaGraphExecutor(graphs, executor, uses_lookup=False)
    scheduler = Scheduler(target, slots, proposer, batch_size=batch, prefix_caching=False)
    requests = [Request([1] * PROMPT_TOKENS, 4096, Sampler(), frozenset()) for _ in range(batch)]
    with closing(EngineCore(scheduler, executor)) as core:
        for request in requests:
            core.add_request(request)
        while not all(request.is_decoding for request in requests):
            core.step()
        return median_seconds(core.step, target.kernels.device, TIMED_STEPS)


def measure_decoding(
    target: NativeTarget, drafter: Eagle3Drafter, modes: list[str], weight_bytes: int
) -> Iterator[Measurement]:
    limit = read_seconds(weight_bytes, target.kernels)
    bandwidth = weight_bytes / limit / 1e9
    yield (
        f"Reading the weights: {1e3 * limit:.2f} ms ({bandwidth:,.0f} GB/s)",
        {"name": "read_weights", "read_ms": 1e3 * limit, "gb_per_second": bandwidth},
    )
    for mode in modes:
        for batch in BATCH_SIZES[mode]:
            label, case = f"{mode}, batch {batch}", {"mode": mode, "batch": batch}
            plain = step_seconds(target, None, batch, mode)
            yield (
                f"{label}: plain {1e3 * plain:.2f} ms ({limit / plain:.0%} of the limit)",
                {"name": "plain", **case, "step_ms": 1e3 * plain, "share_of_limit": limit / plain},
            )
            tree = step_seconds(target, drafter, batch, mode)
            yield (
                f"{label}: 16 nodes with drafting {1e3 * tree:.2f} ms ({tree / plain:.2f}x)",
                {"name": "tree", **case, "step_ms": 1e3 * tree, "ratio_to_plain": tree / plain},
            )


def training_flops(model: Any, depth: int) -> int:
    """Of one token's matmuls with the drafter's weights. Attention and the labels are extra."""

    def size(*modules: torch.nn.Module) -> int:
        return sum(each.numel() for module in modules for each in module.parameters())

    # Forward is two for each weight, and backward two each for the weight and the input. `fc` runs
    # once, and its input takes no gradient.
    return 4 * size(model.fc) + 6 * depth * size(model.layers, model.lm_head)


def measure_training(target: NativeTarget, trainable: Any, tokens: int) -> Iterator[Measurement]:
    device, width = target.kernels.device, target.spec.shape.width
    features = HiddenStates(*(torch.randn(tokens, n * width, device=device) for n in (3, 1)))
    ids = torch.randint(target.spec.vocabulary, (tokens,), device=device)
    batch = Batch(ids, features, [tokens // 4] * 4, torch.ones(tokens, dtype=torch.bool))
    learner = Learner(trainable, TrainingConfig(), ParallelDims(), False, device)

    def train_step(progress: float) -> None:
        learner.gradients([batch], progress)
        learner.update(0.0)

    for progress in (0.0, 1.0):  # the unroll grows deeper as training goes on
        depth = trainable.steps(progress)
        rate = tokens / median_seconds(partial(train_step, progress), device, repeats=5)
        tflops = rate * training_flops(trainable.model, depth) / 1e12
        figures = {"tokens_per_second": rate, "tflops": tflops}
        yield (
            f"Training EAGLE-3, unrolled to depth {depth}: {rate:,.0f} tokens/s, {tflops:.0f} "
            f"TFLOP/s ({tflops / H100_TFLOPS:.0%} of an H100's peak)",
            {"name": "training", "depth": depth, **figures},
        )


def measure(size: ModelSize, device: torch.device, parts: set[str]) -> Iterator[Measurement]:
    model = random_llama(size, device)
    if "decode" in parts:
        yield measure_transformers(model)
    # A step reads every weight but the embedding table.
    weight_bytes = sum(p.nbytes for key, p in model.named_parameters() if "embed_tokens" not in key)
    # Only PyTorch's ops can be compiled, and a CPU's own kernels have no graphs.
    uses_triton = device.type == "cuda" and "compile" not in parts
    target = dense_target(model, size, "auto" if uses_triton else "torch")
    del model
    trainable = method_config_of("eagle3", {}).trainable(None, target, torch.rand(size.vocabulary))

    modes = ["eager", "graphs"] if "decode" in parts else []
    if "compile" in parts:
        modes.append("compiled")
    if modes:
        yield from measure_decoding(target, as_drafter(trainable, target), modes, weight_bytes)
    if "train" in parts:
        yield from measure_training(target, trainable, size.training_tokens)
    if device.type == "cuda":
        peak_gb = torch.cuda.max_memory_allocated() / 1e9
        yield f"Peak memory: {peak_gb:.1f} GB", {"name": "peak_memory", "gb": peak_gb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a toy model")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument(
        "--compile", action="store_true", help="time PyTorch's ops, also compiled"
    )
    selection.add_argument("--only", choices=["decode", "compile", "train"], help="time one part")
    parser.add_argument("--records", type=Path, help="append each figure to this JSON Lines file")
    args = parser.parse_args()
    if not args.small and not torch.cuda.is_available():
        sys.exit("gpu.py: PyTorch finds no CUDA device; pass --small to run a toy on the CPU")

    parts = {args.only} if args.only else {"decode", "train"}
    if args.compile:
        parts.add("compile")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for line, record in measure(TOY if args.small else LLAMA_8B, device, parts):
        print(line, flush=True)
        if args.records:
            append_record(args.records, record)


if __name__ == "__main__":
    main()
