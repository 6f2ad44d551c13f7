"""Our own decoder, for Llama, Mistral, Qwen2 and Qwen3."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from foredraft.core.layout import Layout
from foredraft.core.options import describe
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
from foredraft.targets.interface import Cached, Media, TargetSpec, UnsupportedModel
from foredraft.targets.native.tensor_parallel import Split

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class _Family:
    """A switch is a constant, or the name of the config field that sets it."""

    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    windowed: bool = True


_FAMILIES = {
    "llama": _Family("attention_bias", "attention_bias", "mlp_bias", windowed=False),
    "mistral": _Family(),
    "qwen2": _Family(qkv_bias=True),
    "qwen3": _Family("attention_bias", "attention_bias", qk_norm=True),
}


@dataclass(frozen=True)
class NativeConfig:
    vocabulary: int
    shape: LayerShape
    rope: Rope
    windows: tuple[int | None, ...]  # one for each layer
    tied: bool

    @classmethod
    def read(cls, config: ModelConfig, spec: TargetSpec) -> Self:
        if spec.family not in _FAMILIES:
            raise UnsupportedModel(f"our decoder has no {spec.family} layers")
        if config.remote or config.quantised:
            raise UnsupportedModel(
                "it runs its own code" if config.remote else "its weights are quantised"
            )
        if config.text.is_heterogeneous:
            raise UnsupportedModel("its layers differ")
        family, fields = _FAMILIES[spec.family], config.text.to_dict()
        if fields["hidden_act"] != "silu":
            raise UnsupportedModel(f"its hidden_act is {fields['hidden_act']}")
        for kind in set(config.layer_kinds) - {"full_attention", "sliding_attention"}:
            raise UnsupportedModel(f"it has {kind} layers")
        try:
            rope = Rope.from_config(fields)
        except ValidationError as error:
            raise UnsupportedModel(f"its RoPE is not ours ({describe(error)})") from None
        if (rope.partial_rotary_factor or 1) < 1:
            raise UnsupportedModel("its RoPE turns only part of each head")

        def switch(value: bool | str) -> bool:
            return bool(fields.get(value)) if isinstance(value, str) else value

        shape = replace(
            spec.shape,
            qkv_bias=switch(family.qkv_bias),
            out_bias=switch(family.out_bias),
            mlp_bias=switch(family.mlp_bias),
            qk_norm=family.qk_norm,
        )
        window = fields.get("sliding_window") if family.windowed else None
        kinds = config.layer_kinds or ["sliding_attention"] * spec.layers
        windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
        return cls(spec.vocabulary, shape, rope, windows, bool(fields.get("tie_word_embeddings")))


class Decoder(nn.Module):
    def __init__(self, config: NativeConfig) -> None:
        super().__init__()
        shape, vocabulary = config.shape, config.vocabulary
        self.embed_tokens = Linear(shape.width, vocabulary)
        self.layers = nn.ModuleList(
            DecoderLayer(shape, layer, window) for layer, window in enumerate(config.windows)
        )
        self.norm = RMSNorm(shape.width, shape.eps)
        self.lm_head = self.embed_tokens if config.tied else Linear(shape.width, vocabulary)

    def forward(self, attend: Attend, x: Tensor, aux_layers: tuple[int, ...]) -> tuple[Tensor, ...]:
        """The final state, then each tap."""
        tapped = [x] if 0 in aux_layers else []
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x, attend)
            if index in aux_layers:
                tapped.append(x)
        return self.norm(x), *tapped


class NativeWeights:
    """A target's tensors, checked against its config from the files' headers alone."""

    def __init__(self, config: NativeConfig, stored: Mapping[str, Stored], name: str) -> None:
        self.stored = {
            key.removeprefix("model."): tensor
            for key, tensor in stored.items()
            if not key.endswith("rotary_emb.inv_freq")  # old checkpoints cached it
        }
        self.config = replace(config, tied=config.tied and _tie(self.stored))
        with torch.device("meta"):
            weights.check(Decoder(self.config), self.stored, f"target {name}")


def _tie(stored: dict[str, Stored]) -> bool:
    """Keep one copy of a tied matrix. As in transformers, a head that differs stays untied."""
    if _HEAD not in stored:
        return True
    if _EMBEDDING in stored and not torch.equal(stored[_HEAD].read(), stored[_EMBEDDING].read()):
        return False
    stored[_EMBEDDING] = stored.pop(_HEAD)
    return True


class NativeTarget(Cached):
    branches = True

    def __init__(
        self,
        spec: TargetSpec,
        source: NativeWeights,
        kernels: Kernels,
        dtype: torch.dtype,
        group: Group = SINGLE_RANK,
    ) -> None:
        self.spec, self.kernels, self.dtype = spec, kernels, dtype
        # The order in which the members' parts are summed depends on who owns the row.
        self.exact = kernels.exact and group.size <= 2
        self._config, stored = source.config, source.stored
        self._split = Split(source.config.shape, group, spec.name) if group.size > 1 else None
        if self._split:
            self._config = replace(self._config, shape=self._split.shape)
            stored = {key: self._split.part(key, tensor) for key, tensor in stored.items()}
        with torch.device("meta"):
            decoder = Decoder(self._config)
        weights.load(decoder, stored, kernels, dtype)
        self._use(decoder)

    def first_layers(self, count: int) -> Self:
        """A shallower target on the same weights."""
        other, decoder = copy.copy(self), copy.copy(self._decoder)
        decoder._modules = {**decoder._modules, "layers": decoder.layers[:count]}
        other._use(decoder)
        return other

    def _use(self, decoder: Decoder) -> None:
        shape, rope = self._config.shape, self._config.rope
        self._decoder = decoder
        self._cache = PagedKVCache(
            self.kernels, len(decoder.layers), shape.kv_heads, shape.head_dim, rope
        )
        self._stacks: dict[tuple[int, ...], Stack] = {}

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
        if aux_layers not in self._stacks:
            self._stacks[aux_layers] = (
                partial(self._split.run, self._decoder, aux_layers=aux_layers)
                if self._split
                else self.kernels.compile(partial(self._decoder, aux_layers=aux_layers))
            )
        x = self.embed(ids)
        final, *tapped = self._stacks[aux_layers](attend, x)
        # Copied, because a compiled stack reuses its outputs.
        return HiddenStates(torch.cat(tapped, dim=1) if aux_layers else x[:, :0], final.clone())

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
