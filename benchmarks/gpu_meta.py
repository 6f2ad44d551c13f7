"""The real graph step at a real model's shape, on the meta device, which holds no numbers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from foredraft.core.layout import causal_layout
from foredraft.core.span import HiddenStates
from foredraft.engine.executor.cuda_graph.graph import StepGraph
from foredraft.engine.executor.cuda_graph.inputs import SamplingMode, gather_inputs
from foredraft.engine.executor.cuda_graph.step import FixedStep
from foredraft.engine.spec.fixed_trees import TreeSize
from foredraft.kernels.gpu import launcher
from foredraft.kernels.gpu.ops import GpuKernels
from foredraft.kernels.operands import BLOCK, Pages
from foredraft.methods.eagle3.drafter import Eagle3Drafter
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.registry import method_config_of
from foredraft.nn import weights
from foredraft.nn.gated_delta import DeltaShape
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec
from foredraft.targets.native.decoder import Decoder, NativeConfig, NativeTarget, NativeWeights
from foredraft.targets.native.qwen3_5 import HybridConfig, HybridTarget

META = torch.device("meta")
DTYPE = torch.bfloat16
DRAFT_VOCABULARY = 32000
TREE_16 = TreeSize(depth=5, width=4, nodes=15)
_ROPE = Rope(rope_theta=5e5)


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    layers: int
    shape: LayerShape


ARCHITECTURES = {
    "Llama-3.1-8B": Architecture(128256, 32, LayerShape(4096, 14336, 32, 8, 128, 1e-5)),
    "Qwen3-8B": Architecture(151936, 36, LayerShape(4096, 12288, 32, 8, 128, 1e-6, qk_norm=True)),
    "Qwen3-14B": Architecture(151936, 40, LayerShape(5120, 17408, 40, 8, 128, 1e-6, qk_norm=True)),
}


@contextmanager
def launches_go_to(function: Callable[..., None]) -> Iterator[None]:
    """`function` gets the arguments of `launcher.launch`, and no kernel runs."""
    with mock.patch.object(launcher, "launch", function):
        yield


class MetaModels:
    """A target, and an EAGLE-3 drafter for it with the default settings."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.kernels = GpuKernels(META, DTYPE)
        vocabulary, layers, shape = architecture.vocabulary, architecture.layers, architecture.shape
        widths = shape.width, shape.width
        spec = TargetSpec(
            "meta", "llama", vocabulary, 131072, layers, shape, _ROPE, widths, (), False
        )
        config = NativeConfig(vocabulary, shape, _ROPE, (None,) * layers, tied=False)
        with META:
            decoder = Decoder(config)
        self.target_bytes = _read_bytes(decoder)
        stored = NativeWeights(config, _stored(decoder), "meta")
        self.target = NativeTarget(spec, stored, self.kernels, DTYPE)

        method = method_config_of("eagle3", {"draft_vocab_size": DRAFT_VOCABULARY})
        with launches_go_to(lambda *_, **__: None):  # it tries the target's final norm
            trainable: Any = method.trainable(None, self.target, torch.rand(vocabulary))
        self.drafter_config = trainable.model.config
        with META:
            model = Eagle3(self.drafter_config)
        self.drafter_fc_bytes = _read_bytes(model.fc)
        self.drafter_pass_bytes = _read_bytes(model) - self.drafter_fc_bytes
        weights.load(model, _stored(model), self.kernels)
        self.drafter = Eagle3Drafter(model, trainable.vocabulary, self.target)

    def step(
        self, contexts: Sequence[int], size: TreeSize, sampling: SamplingMode
    ) -> Callable[[], object]:
        """One call of a graph, with the copies into it and out of it."""
        batch_size = len(contexts)
        width = math.ceil((max(contexts) + size.depth * size.width + size.nodes + 1) / BLOCK)
        pages = [self._pages(self.architecture.layers, self.architecture.shape, batch_size * width)]
        drafter = self.drafter if size.nodes else None
        aux_layers = drafter.aux_layers if drafter else ()
        pending_states = None
        if drafter:
            config = self.drafter_config
            pages.append(self._pages(config.layers, config.shape, batch_size * width))
            hidden_size = self.architecture.shape.width
            pending_states = HiddenStates(
                torch.empty(batch_size, len(aux_layers) * hidden_size, dtype=DTYPE, device=META),
                torch.empty(batch_size, hidden_size, dtype=DTYPE, device=META),
            )
        tables = np.zeros((width, 2, batch_size), np.int64)
        inputs = gather_inputs([], [], tables, size.depth, self.architecture.vocabulary)
        step = FixedStep(self.target, drafter, aux_layers, size, sampling, bool(drafter), pages)
        graph = StepGraph(step, inputs, width, compiles=False, pool=None)
        return lambda: graph(inputs, pending_states)

    def prefill(self, start: int, num_tokens: int) -> None:
        """The target's eager pass over one chunk."""
        self.target.forward([0] * num_tokens, causal_layout(0, start, num_tokens), ())

    def _pages(self, layers: int, shape: LayerShape, blocks: int) -> Pages:
        keys, values = self.kernels.new_blocks(layers, shape.kv_heads, blocks, shape.head_dim)
        rope = torch.empty(blocks * BLOCK, shape.head_dim, device=META)
        return Pages(keys, values, np.zeros((0, 0), np.int32), rope)


def hybrid_target() -> HybridTarget:
    """Four layers of Qwen3.5-9B's shape. It has no graphs, so there is no step to go with it."""
    shape = LayerShape(4096, 12288, 16, 4, 256, 1e-6, qk_norm=True)
    rope = Rope(rope_theta=1e7, partial_rotary_factor=0.25)
    delta = DeltaShape(heads=32, key_heads=16, key_dim=128, value_dim=128, conv_width=4)
    config = HybridConfig(248320, shape, rope, (None,) * 4, False, delta, (False,) * 3 + (True,))
    spec = TargetSpec("meta", "qwen3_5", 248320, 262144, 4, shape, rope, (4096, 4096), (), False)
    with META:
        stored = _stored(config.new_decoder())
    with mock.patch.object(HybridConfig, "own_tensors", return_value=stored):
        source = NativeWeights(config, stored, "meta")
    return HybridTarget(spec, source, GpuKernels(META, DTYPE), DTYPE)


def _stored(model: torch.nn.Module) -> Mapping[str, weights.Stored]:
    tensors = weights.checkpoint_tensors(model)
    return {name: weights.Stored.of(Path(), name, tensor) for name, tensor in tensors.items()}


def _read_bytes(model: torch.nn.Module) -> int:
    """A pass reads every weight but the embedding table."""
    read = [each for name, each in model.named_parameters() if "embed_tokens" not in name]
    return DTYPE.itemsize * sum(each.numel() for each in read)
