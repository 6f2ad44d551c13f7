"""The hf_paged tier: transformers' forward, with our attention and paged KV cache.

All of a pass's tokens go in as one sequence, with explicit positions. The model calls its attention
function in the same order in every pass. One trial pass at load records what each call asks for,
and later passes match their calls to that list by order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout, causal_layout
from foredraft.core.span import HiddenStates
from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_attention import masked_attention
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.hf.hooks import (
    MaskRule,
    configs_of,
    fuse_qkv,
    passthrough_cache,
    replace_attention,
)
from foredraft.targets.hf.model import HFModel, HFTarget
from foredraft.targets.interface import Media, UnsupportedModel

# The layer types that keep no state but keys and values.
_SUPPORTED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
# Arguments of the attention function that we honour, that the mask implies, or that are meant for
# other parts of the model.
_KNOWN_OPTIONS = {
    "scaling",
    "softcap",
    "s_aux",
    "dropout",
    "sliding_window",
    "position_ids",
    "logits_to_keep",
    "cache_position",
    "position_embeddings",
}
_LONGEST_WINDOW = 1 << 20  # the trial pass looks this far back for the edge of a window
_TRIAL_TOKENS = 2


class _CacheKey(NamedTuple):
    """Layers that agree on all of these share one `PagedKVCache`."""

    device: torch.device
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class _AttentionCall:
    """One of the calls that a pass makes to the attention function."""

    cache_key: _CacheKey
    heads: Heads  # `heads.layer` is an index into that KV cache, and not into the model


class HFPagedTarget(HFTarget):
    """A `Target` that verifies trees and batches on an HF model, by replacing its attention."""

    branches = True

    def __init__(self, hf_model: HFModel) -> None:
        super().__init__(hf_model)
        _check_supported(hf_model)
        self._configs = configs_of(hf_model.parts.decoder, hf_model.parts.layers)
        self._layer_devices = [next(layer.parameters()).device for layer in hf_model.parts.layers]
        # After an image, M-RoPE's positions run behind the token index. By slot, [axes] each.
        self._rope_deltas: dict[int, Tensor] = {}
        self._calls = self._trace_attention_calls()
        cache_keys = dict.fromkeys(call.cache_key for call in self._calls)
        self._caches = {cache_key: self._new_cache(cache_key) for cache_key in cache_keys}

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        attends = {cache_key: cache.attend(layout) for cache_key, cache in self._caches.items()}
        calls = iter(self._calls)

        def attention(
            _module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
        ) -> Tensor:
            call = next(calls, None)
            if call is None or key.shape[2] != len(tokens):
                raise ForedraftError(
                    f"{self.spec.name} attends to images in layers of their own; pass --tier opaque"
                )
            heads = call.heads
            qkv = fuse_qkv(query, key, value, heads.dim).to(self.kernels.dtype)
            output = attends[call.cache_key](heads, qkv)
            if media:
                # That filled the KV cache. An image's tokens may see ahead, so the output is
                # computed again under the model's own mask.
                mask = args[0] if args else options["attention_mask"]
                mask = mask.to(query.device)
                return masked_attention(heads, query.transpose(1, 2), key, value, mask)
            output = output.view(1, len(tokens), -1, heads.dim)
            return output[..., : value.shape[3]].to(query.dtype)  # without MLA's padding

        if media:
            inputs = self._hf_model.prepare_inputs(
                tokens, media, cache=passthrough_cache(0), use_cache=True
            )
            last_position = inputs["position_ids"][..., -1].flatten()
            self._rope_deltas[layout[0].slot] = last_position - (len(tokens) - 1)
        else:
            inputs = self._text_inputs(tokens, layout)
        with replace_attention(self._configs, attention, real_masks=bool(media)):
            hidden_states, _ = self._hf_model.run(inputs, aux_layers)
        return hidden_states

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        return list(self._caches.values())

    def reset(self, slot: int) -> None:
        self._rope_deltas.pop(slot, None)
        super().reset(slot)

    def _new_cache(self, cache_key: _CacheKey) -> PagedKVCache:
        layers = [call.heads.layer for call in self._calls if call.cache_key == cache_key]
        kernels = self.kernels
        if cache_key.device != kernels.device:
            kernels = kernels.on(cache_key.device)
        # The model has applied RoPE by the time that it calls the attention function.
        return PagedKVCache(
            kernels, max(layers) + 1, cache_key.kv_heads, cache_key.head_dim, rope=None
        )

    def _text_inputs(
        self, tokens: Sequence[int], layout: Layout, mask_length: int = 0
    ) -> dict[str, Any]:
        """The model's arguments for a pass without images."""
        device = self.kernels.device
        # Both are [1, T], and reach the device in one transfer.
        ids, positions = torch.tensor(
            [[tokens], [[token.position for token in layout]]], device=device
        )
        offsets = positions[0] - torch.arange(len(tokens), device=device)
        if self._rope_deltas:
            positions = positions + self._rope_deltas_of(layout)
        return {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": torch.ones_like(ids),
            "use_cache": True,
            str(self._hf_model.cache_name): passthrough_cache(
                offsets, self._layer_devices, mask_length
            ),
        }

    def _rope_deltas_of(self, layout: Layout) -> Tensor:
        """What to add to each token's position: [axes, 1, T] for M-RoPE, and otherwise [1, T]."""
        no_delta = torch.zeros_like(next(iter(self._rope_deltas.values())))
        per_token = [self._rope_deltas.get(token.slot, no_delta) for token in layout]
        deltas = torch.stack(per_token, dim=1)  # [axes, T]
        return deltas[:, None] if len(deltas) > 1 else deltas

    def _trace_attention_calls(self) -> list[_AttentionCall]:
        """Run the trial pass. Raises `UnsupportedModel` if a call asks for what we cannot do."""
        tokens = [self.spec.vocabulary // 3] * _TRIAL_TOKENS
        mask_length = min(self.spec.context, _LONGEST_WINDOW) + _TRIAL_TOKENS
        inputs = self._text_inputs(tokens, causal_layout(0, 0, _TRIAL_TOKENS), mask_length)
        tracer = _AttentionTracer()
        try:
            with replace_attention(self._configs, tracer):
                self._hf_model.run(inputs, ())
        except (TypeError, AttributeError) as error:
            if MaskRule.__name__ not in str(error):
                raise
            raise UnsupportedModel("it applies its attention mask itself") from error
        if not tracer.calls:
            raise UnsupportedModel("it does not use transformers' attention functions")
        return tracer.calls


class _AttentionTracer:
    """The trial pass's attention function. It records each call, and returns zeros."""

    def __init__(self) -> None:
        self.calls: list[_AttentionCall] = []
        self._keys_and_values: list[tuple[Tensor, Tensor]] = []  # of each call

    def __call__(
        self, _module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        """`query`, `key` and `value` are [1, heads, T, dim]."""
        mask = args[0] if args else options.pop("attention_mask", None)
        covers_only_the_pass = query.shape[2] == key.shape[2] == _TRIAL_TOKENS
        if not isinstance(mask, MaskRule) or not covers_only_the_pass:
            raise UnsupportedModel("it builds its own attention mask")
        for name, option in options.items():
            if name not in _KNOWN_OPTIONS and not isinstance(option, bool | None):
                raise UnsupportedModel(f"its attention takes {name}")

        head_dim = max(query.shape[3], value.shape[3])
        cache_key = _CacheKey(query.device, kv_heads=key.shape[1], head_dim=head_dim)
        heads = Heads(
            layer=self._cache_layer(cache_key, key, value),
            queries=query.shape[1],
            kv=cache_key.kv_heads,
            dim=head_dim,
            window=mask.window.size,
            chunked=mask.window.chunked,
            scale=options.get("scaling") or query.shape[3] ** -0.5,
            cap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        self.calls.append(_AttentionCall(cache_key, heads))
        self._keys_and_values.append((key, value))
        return query.new_zeros(1, _TRIAL_TOKENS, query.shape[1], value.shape[3])

    def _cache_layer(self, cache_key: _CacheKey, key: Tensor, value: Tensor) -> int:
        """The layer of the KV cache that stores these keys and values."""
        # A layer that reuses another's keys and values shares their storage too.
        for call, (other_key, other_value) in zip(self.calls, self._keys_and_values, strict=True):
            if other_key is key and other_value is value:
                return call.heads.layer
        taken = {call.heads.layer for call in self.calls if call.cache_key == cache_key}
        return len(taken)


def _check_supported(hf_model: HFModel) -> None:
    """Rule out what the probe's few tokens would not show, or would show with no clear reason."""
    config = hf_model.config
    other_kinds = set(config.layer_kinds) - _SUPPORTED_LAYERS
    if other_kinds:
        raise UnsupportedModel(f"it has {min(other_kinds)} layers")
    if config.rope_switch:
        raise UnsupportedModel(
            f"its RoPE changes for the whole text at {config.rope_switch} tokens"
        )
    if config.cross_attends:
        raise UnsupportedModel("it has cross-attention layers")
    if not (hf_model.takes_positions and hf_model.cache_name):
        raise UnsupportedModel("its forward takes no positions or no cache")
