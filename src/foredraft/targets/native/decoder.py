"""The native tier: our own decoder, for Llama, Mistral, Qwen2 and Qwen3.

`qwen3_5.py` extends it to a hybrid.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from foredraft.core.layout import Layout
from foredraft.core.options import describe
from foredraft.core.progress import ReportProgress, ignore_progress
from foredraft.core.span import HiddenStates
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.kernels.operands import Attend
from foredraft.kernels.torch_ops import Kernels, Stack
from foredraft.nn import weights
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.layers import DecoderLayer, LayerShape, Linear, RMSNorm
from foredraft.nn.losses import Head
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.config import ModelConfig
from foredraft.targets.interface import (
    KVCacheMixin,
    LogitScaling,
    Media,
    TargetSpec,
    UnsupportedModel,
)
from foredraft.targets.native.tensor_parallel import TensorParallelShard

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
_TYPICAL_LAYERS = 2


@dataclass(frozen=True)
class _Family:
    """What sets a family's layers apart. A string is the config field that holds the value."""

    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    windowed: bool = True  # whether it applies the config's `sliding_window`


_FAMILIES = {
    "llama": _Family(
        qkv_bias="attention_bias", out_bias="attention_bias", mlp_bias="mlp_bias", windowed=False
    ),
    "mistral": _Family(),
    "qwen2": _Family(qkv_bias=True),
    "qwen3": _Family(qkv_bias="attention_bias", out_bias="attention_bias", qk_norm=True),
}


@dataclass(frozen=True)
class NativeConfig:
    """The architecture of a `Decoder`."""

    vocabulary: int
    shape: LayerShape
    rope: Rope
    windows: tuple[int | None, ...]  # each layer's sliding window; its length is the depth
    tied: bool  # whether the head is the embedding

    @classmethod
    def read(cls, config: ModelConfig, spec: TargetSpec) -> Self:
        """Raises `UnsupportedModel` if the config asks for anything that `Decoder` lacks."""
        if spec.family not in _FAMILIES:
            raise UnsupportedModel(f"our decoder has no {spec.family} layers")
        check_supported(config, layer_kinds={"full_attention", "sliding_attention"})
        family = _FAMILIES[spec.family]
        fields = config.text.to_dict()

        def resolve(value: bool | str) -> bool:
            return bool(fields.get(value)) if isinstance(value, str) else value

        shape = replace(
            spec.shape,
            qkv_bias=resolve(family.qkv_bias),
            out_bias=resolve(family.out_bias),
            mlp_bias=resolve(family.mlp_bias),
            qk_norm=family.qk_norm,
        )
        window = fields.get("sliding_window") if family.windowed else None
        kinds = config.layer_kinds or ["sliding_attention"] * spec.layers
        windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
        rope = read_rope(fields)
        if (rope.partial_rotary_factor or 1) < 1:
            raise UnsupportedModel("its RoPE turns only part of each head")
        return cls(
            vocabulary=spec.vocabulary,
            shape=shape,
            rope=rope,
            windows=windows,
            tied=bool(fields.get("tie_word_embeddings")),
        )

    @property
    def num_typical_layers(self) -> int:
        """How many of the first layers stand for all of them in the probe."""
        return min(_TYPICAL_LAYERS, len(self.windows))

    def new_decoder(self) -> "Decoder":
        return Decoder(self)

    def own_tensors(self, stored: Mapping[str, Stored], owner: str) -> dict[str, Stored]:
        """A checkpoint's tensors under the decoder's names. `owner` is for messages."""
        return {
            key.removeprefix("model."): tensor
            for key, tensor in stored.items()
            if not key.endswith("rotary_emb.inv_freq")  # old checkpoints cached it
        }


def check_supported(config: ModelConfig, layer_kinds: set[str]) -> None:
    """Raise `UnsupportedModel` for other types of layer, and for what none of ours can do."""
    if config.remote:
        raise UnsupportedModel("it runs its own code")
    if config.quantised:
        raise UnsupportedModel("its weights are quantised")
    if config.text.is_heterogeneous:
        raise UnsupportedModel("its layers differ")
    if config.text.hidden_act != "silu":
        raise UnsupportedModel(f"its hidden_act is {config.text.hidden_act}")
    other_kinds = set(config.layer_kinds) - layer_kinds
    if other_kinds:
        raise UnsupportedModel(f"it has {min(other_kinds)} layers")


def read_rope(fields: dict[str, Any]) -> Rope:
    try:
        return Rope.from_config(fields)
    except ValidationError as error:
        raise UnsupportedModel(f"its RoPE is not ours ({describe(error)})") from None


class Decoder(nn.Module):
    """A Llama-style model. Its embedding is a `Linear`, so that a tied head shares one matrix."""

    def __init__(self, config: NativeConfig) -> None:
        super().__init__()
        shape = config.shape
        self.embed_tokens = Linear(shape.width, config.vocabulary)
        self.layers = nn.ModuleList(
            DecoderLayer(shape, layer, window) for layer, window in enumerate(config.windows)
        )
        self.norm = RMSNorm(shape.width, shape.eps)
        self.lm_head = self.embed_tokens if config.tied else Linear(shape.width, config.vocabulary)

    def forward(self, attend: Attend, x: Tensor, aux_layers: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Embeddings [T, H] -> the final hidden states, then each aux layer's input, all [T, H]."""
        aux_states = [x] if 0 in aux_layers else []
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x, attend)
            if index in aux_layers:
                aux_states.append(x)
        return self.norm(x), *aux_states


class NativeWeights:
    """A target's tensors, checked against its config from the files' headers alone."""

    def __init__(self, config: NativeConfig, stored: Mapping[str, Stored], name: str) -> None:
        owner = f"target {name}"
        self.stored = config.own_tensors(stored, owner)
        self.config = config
        if config.tied and _head_differs(self.stored):
            self.config = replace(config, tied=False)  # as transformers does
        elif config.tied and _HEAD in self.stored:
            self.stored[_EMBEDDING] = self.stored.pop(_HEAD)  # keep one copy
        with torch.device("meta"):
            weights.check(self.config.new_decoder(), self.stored, owner)


def _head_differs(stored: Mapping[str, Stored]) -> bool:
    """Whether the checkpoint holds both an embedding and a head, with different values."""
    if _HEAD not in stored or _EMBEDDING not in stored:
        return False
    return not torch.equal(stored[_HEAD].read(), stored[_EMBEDDING].read())


class NativeTarget(KVCacheMixin):
    """A `Target` that runs our `Decoder`, or this rank's tensor-parallel shard of it."""

    branches = True
    logit_scaling = LogitScaling()

    def __init__(
        self,
        spec: TargetSpec,
        source: NativeWeights,
        kernels: Kernels,
        dtype: torch.dtype,
        group: Group = SINGLE_RANK,
        report: ReportProgress = ignore_progress,
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.dtype = dtype
        # The order in which the ranks' partial results are summed depends on which rank owns the
        # token. With two terms, the order changes nothing.
        self.exact = kernels.exact and group.size <= 2
        self._config = source.config
        stored = source.stored
        self._shard = None
        if group.size > 1:
            self._shard = TensorParallelShard(source.config.shape, group, spec.name)
            self._config = replace(self._config, shape=self._shard.shape)
            stored = {key: self._shard.shard_tensor(key, tensor) for key, tensor in stored.items()}
        with torch.device("meta"):
            decoder = self._config.new_decoder()
        ends = (decoder.embed_tokens, decoder.lm_head)
        # A 16-bit checkpoint may keep a few tensors in fp32, which only another dtype rounds.
        cast = None if dtype == stored[_EMBEDDING].dtype else dtype
        weights.load(decoder, stored, kernels, cast, ends, report)
        self._set_decoder(decoder)

    def first_layers(self, count: int) -> Self:
        """A target with only the first `count` layers, on the same weights."""
        decoder = copy.copy(self._decoder)
        # A shallow copy shares `_modules`, so assigning to `layers` would change the original.
        decoder._modules = {**decoder._modules, "layers": decoder.layers[:count]}
        shallow = copy.copy(self)
        shallow._set_decoder(decoder)
        return shallow

    def _set_decoder(self, decoder: Decoder) -> None:
        """Run this decoder from now on, with an empty KV cache."""
        self._decoder = decoder
        self._cache = self._new_cache(decoder)
        # The decoder's forward, compiled once for each choice of aux layers.
        self._stacks: dict[tuple[int, ...], Stack] = {}

    def _new_cache(self, decoder: Decoder) -> PagedKVCache:
        shape = self._config.shape
        return PagedKVCache(
            self.kernels, len(decoder.layers), shape.kv_heads, shape.head_dim, self._config.rope
        )

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        assert not media
        return self.run(self._cache.attend(layout), torch.tensor(tokens), aux_layers)

    def run(self, attend: Attend, ids: Tensor, aux_layers: tuple[int, ...]) -> HiddenStates:
        """`forward` on ids [T] with the caller's attention, as a CUDA graph needs."""
        return self._hidden_states(self._stack(aux_layers)(attend, self.embed(ids)))

    def _stack(self, aux_layers: tuple[int, ...]) -> Stack:
        if aux_layers not in self._stacks:
            self._stacks[aux_layers] = self._build_stack(aux_layers)
        return self._stacks[aux_layers]

    @staticmethod
    def _hidden_states(outputs: Sequence[Tensor]) -> HiddenStates:
        """Copies of the decoder's outputs, because a compiled stack reuses its buffers."""
        final = outputs[0].clone()
        aux_states = outputs[1:]
        return HiddenStates(torch.cat(list(aux_states), 1) if aux_states else final[:, :0], final)

    def _build_stack(self, aux_layers: tuple[int, ...]) -> Stack:
        if self._shard:
            return partial(self._shard.forward, self._decoder, aux_layers=aux_layers)
        return self.kernels.compile(partial(self._decoder, aux_layers=aux_layers))

    @property
    def has_fixed_step(self) -> bool:
        """Whether `run` is a whole pass, which a CUDA graph can then hold."""
        return self._shard is None

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        return [self._cache]

    def logits(self, final: Tensor) -> Tensor:
        return self._decoder.lm_head(final)

    def embed(self, ids: Tensor) -> Tensor:
        return self._decoder.embed_tokens.rows(ids)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._decoder.norm(self.kernels.place(states))

    def head(self, ids: Tensor) -> Head:
        return Head(self._decoder.lm_head.rows(ids).float())
