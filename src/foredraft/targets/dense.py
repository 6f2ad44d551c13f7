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
from foredraft.core.span import Features
from foredraft.core.team import SOLO, Team
from foredraft.kernels.operands import Attend
from foredraft.kernels.twin import Kernels, Stack
from foredraft.nn import weights
from foredraft.nn.cache import Cache
from foredraft.nn.layers import DecoderLayer, LayerShape, Linear, RMSNorm
from foredraft.nn.losses import Head
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.config import ModelConfig
from foredraft.targets.interface import Cached, Media, TargetSpec, Unfit
from foredraft.targets.sharded import Split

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
class DenseConfig:
    vocabulary: int
    shape: LayerShape
    rope: Rope
    windows: tuple[int | None, ...]  # one for each layer
    tied: bool

    @classmethod
    def read(cls, config: ModelConfig, spec: TargetSpec) -> Self:
        if spec.family not in _FAMILIES:
            raise Unfit(f"our decoder has no {spec.family} layers")
        if config.remote or config.quantised:
            raise Unfit("it runs its own code" if config.remote else "its weights are quantised")
        if config.text.is_heterogeneous:
            raise Unfit("its layers differ")
        family, fields = _FAMILIES[spec.family], config.text.to_dict()
        if fields["hidden_act"] != "silu":
            raise Unfit(f"its hidden_act is {fields['hidden_act']}")
        for kind in set(config.layer_kinds) - {"full_attention", "sliding_attention"}:
            raise Unfit(f"it has {kind} layers")
        try:
            rope = Rope.from_config(fields)
        except ValidationError as error:
            raise Unfit(f"its RoPE is not ours ({describe(error)})") from None
        if (rope.partial_rotary_factor or 1) < 1:
            raise Unfit("its RoPE turns only part of each head")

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
    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        shape, vocabulary = config.shape, config.vocabulary
        self.embed_tokens = Linear(shape.width, vocabulary)
        self.layers = nn.ModuleList(
            DecoderLayer(shape, layer, window) for layer, window in enumerate(config.windows)
        )
        self.norm = RMSNorm(shape.width, shape.eps)
        self.lm_head = self.embed_tokens if config.tied else Linear(shape.width, vocabulary)

    def forward(self, attend: Attend, x: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, ...]:
        """The final state, then each tap."""
        tapped = [x] if 0 in taps else []
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x, attend)
            if index in taps:
                tapped.append(x)
        return self.norm(x), *tapped


class DenseWeights:
    """A target's tensors, checked against its config from the files' headers alone."""

    def __init__(self, config: DenseConfig, stored: Mapping[str, Stored], name: str) -> None:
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


class DenseTarget(Cached):
    branches = True

    def __init__(
        self,
        spec: TargetSpec,
        source: DenseWeights,
        kernels: Kernels,
        dtype: torch.dtype,
        team: Team = SOLO,
    ) -> None:
        self.spec, self.kernels, self.dtype = spec, kernels, dtype
        # The order in which the members' parts are summed depends on who owns the row.
        self.exact = kernels.exact and team.size <= 2
        self._config, stored = source.config, source.stored
        self._split = Split(source.config.shape, team, spec.name) if team.size > 1 else None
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
        self._cache = Cache(self.kernels, len(decoder.layers), shape.kv_heads, shape.head_dim, rope)
        self._stacks: dict[tuple[int, ...], Stack] = {}

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        taps: tuple[int, ...],
        media: Media | None = None,
    ) -> Features:
        assert not media
        return self.run(self._cache.attend(layout), torch.tensor(tokens), taps)

    def run(self, attend: Attend, ids: Tensor, taps: tuple[int, ...]) -> Features:
        if taps not in self._stacks:
            self._stacks[taps] = (
                partial(self._split.run, self._decoder, taps=taps)
                if self._split
                else self.kernels.compile(partial(self._decoder, taps=taps))
            )
        x = self.embed(ids)
        final, *tapped = self._stacks[taps](attend, x)
        # Copied, because a compiled stack reuses its outputs.
        return Features(torch.cat(tapped, dim=1) if taps else x[:, :0], final.clone())

    @property
    def caches(self) -> Sequence[Cache]:
        return [self._cache]

    def logits(self, final: Tensor) -> Tensor:
        return self._decoder.lm_head(final)

    def embed(self, ids: Tensor) -> Tensor:
        return self._decoder.embed_tokens.rows(ids)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._decoder.norm(self.kernels.place(states))

    def head(self, ids: Tensor) -> Head:
        return Head(self._decoder.lm_head.rows(ids).float())
