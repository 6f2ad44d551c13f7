"""Compiles the Triton kernels for an A100 and an H100, and fails if one spills. It needs no GPU.

The kernels get the very arguments that real steps give them, at each model's shape in bf16. Other
kinds of layer, dtype and tree must compile too, but may spill.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, NamedTuple, get_args

import torch
import triton
from gpu_meta import ARCHITECTURES, META, TREE_16, MetaModels, hybrid_target, launches_go_to
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.engine.executor.cuda_graph.size_policy import PLAIN, SIZES
from foredraft.kernels import gpu
from foredraft.kernels.gpu import recurrent
from foredraft.kernels.gpu.ops import GpuKernels
from foredraft.kernels.operands import Heads
from foredraft.kernels.step_operands import BatchSampling
from foredraft.kernels.torch_losses import Distillation, Loss
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.state_cache import StateCache, StateSizes

CAPABILITIES = (80, 90)
WARP_SIZE = 32
HYBRID = "Qwen3.5-9B"
OTHERS = "others"
MAX_SHARED_BYTES = 99 * 1024  # of one program on the Ampere and Ada cards, which have the least


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def record_launches(name: str) -> list[Launch]:
    """Of plain and 16-node steps, prefill, eager sampling and a loss. Eight layers will do."""
    models = MetaModels(replace(ARCHITECTURES[name], layers=8))
    launches: list[Launch] = []
    with torch.inference_mode(), launches_go_to(recorder(launches)):
        models.step([1024], PLAIN, "sampled")()
        models.step([1024] * 32, TREE_16, "filtered")()
        models.prefill(start=0, num_tokens=100)
        models.kernels.noise(1, 2, torch.empty(1024, dtype=torch.int32, device=META))
    with launches_go_to(recorder(launches)):
        launch_loss(models.kernels, "kl", ARCHITECTURES[name].vocabulary)
    return launches


def record_hybrid_launches() -> list[Launch]:
    """Of a prefill and of a tree."""
    target = hybrid_target()
    launches: list[Launch] = []
    tree = Tree([0] * 16, [-1, *(node // 2 for node in range(15))])
    with torch.inference_mode(), launches_go_to(recorder(launches)):
        target.forward([0] * 1000, causal_layout(0, 0, 1000), ())
        target.forward(tree.tokens, tree.layout(0, 1000), ())
    return launches


def launch_mamba2() -> None:
    sizes = StateSizes()
    scan = sizes.add_scan(heads=128, key_heads=8, key_dim=128, value_dim=80, delta_rule=False)
    channels = sum(scan.qkv_widths)
    conv = sizes.add_conv(channels, width=4, silu=False)
    recur = StateCache(GpuKernels(META, torch.bfloat16), sizes).recur(causal_layout(0, 0, 16))
    weight = torch.empty(conv.width, channels, device=META)
    x = torch.empty(16, channels, dtype=torch.bfloat16, device=META)
    qkv = recur.conv(conv, x, weight, bias=weight[0])
    recur.scan(scan, qkv, torch.empty(16, 2 * scan.heads, device=META), None)


def launch_loss(kernels: Kernels, loss: Loss, vocabulary: int) -> None:
    logits = torch.empty(3, 64, vocabulary, dtype=torch.bfloat16, device=META)
    labels = torch.empty(1, 64, dtype=torch.long, device=META)
    kernels.token_losses(logits, logits[:1], labels, Distillation(loss, sharpness=1.0))


def record_other_launches() -> list[Launch]:
    launches = []
    sinks = torch.empty(8, device=META)
    layers = [
        (torch.bfloat16, Heads(0, 8, 1, 64, window=128, sinks=sinks)),
        (torch.bfloat16, Heads(0, 8, 4, 256, window=4096, cap=50.0, causal=True)),
        (torch.float16, Heads(0, 8, 8, 80, window=8192, chunked=True)),
        (torch.float32, Heads(0, 4, 2, 12, sinks=sinks[:4])),
    ]
    models = MetaModels(replace(ARCHITECTURES["Llama-3.1-8B"], layers=8))
    with torch.inference_mode(), launches_go_to(recorder(launches)):
        for start, (dtype, heads) in zip((0, 500, 500, 500), layers, strict=True):
            cache = PagedKVCache(GpuKernels(META, dtype), 1, heads.kv, heads.dim, rope=None)
            qkv = torch.empty(
                16, (heads.queries + 2 * heads.kv) * heads.dim, dtype=dtype, device=META
            )
            cache.attend(causal_layout(0, start, 16))(heads, qkv)
        launch_mamba2()
        for size in (SIZES[1], SIZES[3], SIZES[-1]):
            models.step([1024], size, "greedy")()
        ones = torch.ones(1, device=META)
        sampling = BatchSampling(ones.long().repeat(1, 1, 2), ones, ones.long(), ones, filters=True)
        models.kernels.sample(ones.repeat(1, 1, 32000), ones.long()[None], sampling)
    with launches_go_to(recorder(launches)):
        for loss in get_args(Loss):
            launch_loss(models.kernels, loss, vocabulary=32000)
    return launches


def recorder(launches: list[Launch]) -> Callable[..., None]:
    return lambda kernel, _grid, **arguments: launches.append(Launch(kernel, arguments))


def specialize(launch: Launch, target: GPUTarget) -> tuple[ASTSource, dict[str, Any]]:
    """The source and the options that Triton would compile for this launch."""
    kernel, arguments = launch
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    packed = kernel._pack_args(backend, arguments, *bind(**arguments))
    options, signature, constants, attributes = packed
    return ASTSource(kernel, signature, constants, attributes), options.__dict__


def resources_of(compiled: Any) -> Resources:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return Resources(used["REG"], used["STACK"] + used["LOCAL"], compiled.metadata.shared)


def kernel_names(model: str) -> set[str]:
    """Those that the model must launch: the recurrent ones for the hybrid, or else the rest."""
    modules = [import_module(f"{gpu.__name__}.{each.name}") for each in iter_modules(gpu.__path__)]
    modules = [module for module in modules if (module is recurrent) == (model == HYBRID)]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [*ARCHITECTURES, HYBRID, OTHERS]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--sm", nargs="+", type=int, default=CAPABILITIES, help="such as 89")
    args = parser.parse_args()
    faults = []
    compiled_sources = set()
    for model in args.models:
        if model == OTHERS:
            launches = record_other_launches()
        else:
            launches = record_hybrid_launches() if model == HYBRID else record_launches(model)
            missing = kernel_names(model) - {launch.kernel.__name__ for launch in launches}
            faults += [f"no step launches {name}" for name in missing]
        for capability in args.sm:
            target = GPUTarget("cuda", capability, WARP_SIZE)
            for launch in launches:
                source, options = specialize(launch, target)
                if (source.hash(), capability) in compiled_sources:
                    continue
                compiled_sources.add((source.hash(), capability))
                used = resources_of(triton.compile(source, target=target, options=options))
                line = (
                    f"{model} sm_{capability} {source.name}: {used.registers} registers, "
                    f"{used.spilled_bytes} bytes spilled, {used.shared_bytes} shared"
                )
                print(line, flush=True)
                if (used.spilled_bytes and model != OTHERS) or used.shared_bytes > MAX_SHARED_BYTES:
                    faults.append(line)
    if faults:
        sys.exit("gpu_compile.py: " + "\n".join(faults))
    print(f"{len(compiled_sources)} kernels compiled, with no spills at the named models' shapes.")


if __name__ == "__main__":
    main()
