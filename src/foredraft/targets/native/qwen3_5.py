"""Qwen3.5 on the native tier: Gated DeltaNet layers, with an attention layer after every few."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout
from foredraft.core.span import HiddenStates
from foredraft.kernels.operands import Attend
from foredraft.kernels.state_operands import Recur
from foredraft.nn.gated_delta import (
    DeltaShape,
    GatedAttentionLayer,
    GatedDeltaLayer,
    ZeroCenteredRMSNorm,
)
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.state_cache import StateCache, StateSizes
from foredraft.nn.weights import MISMATCH, Stored
from foredraft.targets.config import ModelConfig
from foredraft.targets.interface import Media, TargetSpec, UnsupportedModel
from foredraft.targets.native.decoder import (
    Decoder,
    NativeConfig,
    NativeTarget,
    check_supported,
    read_rope,
)
from foredraft.targets.native.vision import VisionTower, attend_at_angles

FAMILIES = ("qwen3_5", "qwen3_5_text")  # with and without a vision tower

_OTHER_PARTS = re.compile(r"(model\.)?(visual|mtp)\.")  # of a checkpoint, beside the decoder
_DECODER_PREFIX = re.compile(r"(model\.)?(language_model\.)?")


@dataclass(frozen=True)
class HybridConfig(NativeConfig):
    """The architecture of a `HybridDecoder`."""

    delta: DeltaShape
    attends: tuple[bool, ...]  # for each layer: whether it has attention, and not Gated DeltaNet

    @classmethod
    def read(cls, config: ModelConfig, spec: TargetSpec) -> Self:
        check_supported(config, layer_kinds={"full_attention", "linear_attention"})
        if config.gguf:
            raise UnsupportedModel("its GGUF file orders the heads in another way")
        if len(set(config.layer_kinds)) < 2:
            raise UnsupportedModel("its layers are all of one type")
        text = config.text
        biased = text.attention_bias
        return cls(
            vocabulary=spec.vocabulary,
            shape=replace(spec.shape, qkv_bias=biased, out_bias=biased, qk_norm=True),
            rope=read_rope(text.to_dict()),
            windows=(None,) * spec.layers,
            tied=bool(config.whole.tie_word_embeddings or text.tie_word_embeddings),
            delta=DeltaShape(
                heads=text.linear_num_value_heads,
                key_heads=text.linear_num_key_heads,
                key_dim=text.linear_key_head_dim,
                value_dim=text.linear_value_head_dim,
                conv_width=text.linear_conv_kernel_dim,
            ),
            attends=tuple(kind == "full_attention" for kind in config.layer_kinds),
        )

    @property
    def num_typical_layers(self) -> int:
        return 1 + max(self.attends.index(True), self.attends.index(False))

    def new_decoder(self) -> Decoder:
        return HybridDecoder(self)

    def own_tensors(self, stored: Mapping[str, Stored], owner: str) -> dict[str, Stored]:
        tensors = {}
        for key, tensor in stored.items():
            if _OTHER_PARTS.match(key):
                continue
            key = _DECODER_PREFIX.sub("", key, count=1)
            if key.endswith(("A_log", "dt_bias")):
                tensors[f"{key}.weight"] = tensor
            elif ".q_proj." in key:
                queries, gates = self._split_queries_and_gates(tensor, owner)
                tensors[key] = queries
                tensors[key.replace("q_proj", "gate_proj")] = gates
            else:
                tensors[key] = tensor
        return tensors

    def _split_queries_and_gates(self, tensor: Stored, owner: str) -> tuple[Stored, Stored]:
        """A checkpoint's q_proj has each head's query, and then that head's gate."""
        by_head = (self.shape.heads, 2, self.shape.head_dim)
        num_rows = torch.Size(by_head).numel()
        if tensor.shape[:1] != (num_rows,):
            raise ForedraftError(
                f"{owner} has {tensor.name} of shape {list(tensor.shape)}, not of {num_rows} rows; "
                f"{MISMATCH}"
            )

        def part(index: int, whole: Tensor) -> Tensor:
            return whole.unflatten(0, by_head)[:, index].flatten(0, 1)

        return tensor.derived(partial(part, 0)), tensor.derived(partial(part, 1))


class HybridDecoder(Decoder):
    """Qwen3.5's text model. `sizes` are those of its recurrent state."""

    def __init__(self, config: HybridConfig) -> None:
        super().__init__(replace(config, windows=()))
        shape = config.shape
        self.sizes = StateSizes()
        for index in range(len(config.windows)):
            if config.attends[index]:
                self.layers.append(GatedAttentionLayer(shape, layer=sum(config.attends[:index])))
            else:
                self.layers.append(GatedDeltaLayer(shape, config.delta, self.sizes))
        self.norm = ZeroCenteredRMSNorm(shape.width, shape.eps)

    def forward(  # type: ignore[override]
        self, attend: Attend, x: Tensor, aux_layers: tuple[int, ...], recur: Recur
    ) -> tuple[Tensor, ...]:
        aux_states = [x] if 0 in aux_layers else []
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x, recur if isinstance(layer, GatedDeltaLayer) else attend)
            if index in aux_layers:
                aux_states.append(x)
        return self.norm(x), *aux_states


class HybridTarget(NativeTarget):
    """A `Target` that runs our `HybridDecoder`.

    Attributes:
        vision: The model's vision tower, if it has one.
    """

    vision: VisionTower | None = None

    def _set_decoder(self, decoder: Decoder) -> None:
        super()._set_decoder(decoder)
        # After an image, M-RoPE's positions run behind the token index. By slot.
        self._rope_deltas: dict[int, int] = {}

    def _new_cache(self, decoder: Any) -> PagedKVCache:
        shape = self._config.shape
        num_layers = sum(isinstance(layer, GatedAttentionLayer) for layer in decoder.layers)
        states = StateCache(self.kernels, decoder.sizes)
        return PagedKVCache(
            self.kernels, num_layers, shape.kv_heads, shape.head_dim, self._config.rope, states
        )

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        assert self._cache.states
        recur = self._cache.states.recur(layout)
        embeddings = self.embed(torch.tensor(tokens))
        if media:
            assert self.vision
            embeddings, angles, rope_delta = self.vision.encode(tokens, embeddings, media)
            self._rope_deltas[layout[0].slot] = rope_delta
        elif any(token.slot in self._rope_deltas for token in layout):
            positions = [token.position + self._rope_deltas.get(token.slot, 0) for token in layout]
            angles = self._config.rope.table(self._config.shape.head_dim, torch.tensor(positions))
        else:
            stack = self._stack(aux_layers)
            return self._hidden_states(stack(self._cache.attend(layout), embeddings, recur=recur))
        attend = attend_at_angles(self.kernels, self._cache, layout, angles)
        return self._hidden_states(self._decoder(attend, embeddings, aux_layers, recur))

    @property
    def has_fixed_step(self) -> bool:
        return False  # the host plans each pass's recurrences

    def reset(self, slot: int) -> None:
        self._rope_deltas.pop(slot, None)
        super().reset(slot)
