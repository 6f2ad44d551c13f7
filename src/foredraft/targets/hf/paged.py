"""The hf_paged tier: transformers' forward, with our attention and paged KV cache.

All of a pass's tokens go in as one sequence, with explicit positions. The model calls its attention
function in the same order in every pass. One trial pass at load records what each call asks for,
and later passes match their calls to that list by order.

Three kinds of layer need more than that: see `recurrent.py`, `latent.py` and `indexer.py`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
from foredraft.nn.latent_cache import LatentCache
from foredraft.nn.state_cache import StateCache
from foredraft.targets.hf.hooks import (
    MaskRule,
    configs_of,
    fuse_qkv,
    passthrough_cache,
    replace_attention,
    replace_functions,
    sources_of,
)
from foredraft.targets.hf.indexer import SPARSE_FAMILIES, Indexers
from foredraft.targets.hf.latent import LatentMaps, find_latent_attention, keep_latent
from foredraft.targets.hf.model import HFModel, HFTarget
from foredraft.targets.hf.recurrent import RecurrentLayers
from foredraft.targets.interface import Media, UnsupportedModel

# The layer types that keep no state but keys and values, and those whose state we may know.
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}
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
    is_latent: bool


@dataclass(frozen=True)
class _AttentionCall:
    """One of the calls that a pass makes to the attention function."""

    cache_key: _CacheKey
    heads: Heads  # `heads.layer` is an index into that KV cache, and not into the model
    latent_maps: LatentMaps | None  # for MLA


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
        self._sources = sources_of(hf_model.parts.decoder)
        self._recurrent = RecurrentLayers(self.kernels)
        self._latent_modules = find_latent_attention(hf_model.parts.layers)
        is_sparse = self.spec.family in SPARSE_FAMILIES
        self._indexers = Indexers(hf_model.parts.layers, self.kernels) if is_sparse else None

        self._calls = self._trace_attention_calls()
        self._states = StateCache(self.kernels, self._recurrent.sizes) if self._recurrent else None
        first_key, *other_keys = dict.fromkeys(call.cache_key for call in self._calls)
        self._caches = {first_key: self._new_cache(first_key, self._states)}
        self._caches |= {cache_key: self._new_cache(cache_key, None) for cache_key in other_keys}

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
            if self._indexers:
                heads = heads._replace(selected=options["indices"][0])
            if call.latent_maps:
                query = call.latent_maps.queries(query)
            qkv = fuse_qkv(query, key, value, heads.dim).to(self.kernels.dtype)
            output = attends[call.cache_key](heads, qkv)
            if media:
                # That filled the KV cache. An image's tokens may see ahead, so the output is
                # computed again under the model's own mask.
                mask = args[0] if args else options["attention_mask"]
                mask = mask.to(query.device)
                output = masked_attention(heads, query.transpose(1, 2), key, value, mask)
            else:
                output = output.view(1, len(tokens), -1, heads.dim)
                output = output[..., : value.shape[3]].to(query.dtype)  # without any padding
            return call.latent_maps.outputs(output) if call.latent_maps else output

        if media:
            inputs = self._hf_model.prepare_inputs(
                tokens, media, cache=passthrough_cache(0), use_cache=True
            )
            last_position = inputs["position_ids"][..., -1].flatten()
            self._rope_deltas[layout[0].slot] = last_position - (len(tokens) - 1)
        else:
            inputs = self._text_inputs(tokens, layout)
        functions = self._recurrent.functions(self._states.recur(layout)) if self._states else {}
        with self._hooked(attention, functions, layout, real_masks=bool(media)):
            hidden_states, _ = self._hf_model.run(inputs, aux_layers)
        return hidden_states

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        if self._indexers:
            return [*self._caches.values(), self._indexers.cache]
        return list(self._caches.values())

    @property
    def attention_layers(self) -> list[tuple[PagedKVCache, Heads]]:
        """Each attention call's KV cache and settings, in order, for a drafter that reads them."""
        return [(self._caches[call.cache_key], call.heads) for call in self._calls]

    def reset(self, slot: int) -> None:
        self._rope_deltas.pop(slot, None)
        super().reset(slot)

    @contextmanager
    def _hooked(
        self,
        attention: Callable[..., Tensor],
        functions: Mapping[str, Callable[..., Any]],
        layout: Layout,
        real_masks: bool = False,
    ) -> Iterator[None]:
        """For one pass, give the model this attention and these functions in place of its own."""
        with ExitStack() as hooks:
            hooks.enter_context(replace_attention(self._configs, attention, real_masks))
            hooks.enter_context(keep_latent(self._latent_modules))
            if self._indexers:
                hooks.enter_context(self._indexers.paged(layout))
                functions = {**functions, **self._indexers.functions()}
            hooks.enter_context(replace_functions(self._sources, functions))
            yield

    def _new_cache(self, cache_key: _CacheKey, states: StateCache | None) -> PagedKVCache:
        layers = 1 + max(call.heads.layer for call in self._calls if call.cache_key == cache_key)
        kernels = self.kernels
        if cache_key.device != kernels.device:
            kernels = kernels.on(cache_key.device)
        # The model has applied RoPE by the time that it calls the attention function.
        if cache_key.is_latent:
            return LatentCache(kernels, layers, cache_key.head_dim, states)
        return PagedKVCache(kernels, layers, cache_key.kv_heads, cache_key.head_dim, None, states)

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
        layout = causal_layout(0, 0, _TRIAL_TOKENS)
        inputs = self._text_inputs(tokens, layout, mask_length)
        tracer = _AttentionTracer(self._latent_modules, is_sparse=self._indexers is not None)
        try:
            with self._hooked(tracer, self._recurrent.tracing_functions(), layout):
                self._hf_model.run(inputs, ())
        except (TypeError, AttributeError) as error:
            if MaskRule.__name__ not in str(error):
                raise
            raise UnsupportedModel("it applies its attention mask itself") from error
        if self._indexers:
            self._indexers.cache.reset(0)
        recurrent_kinds = _RECURRENT_LAYERS.intersection(self._hf_model.config.layer_kinds)
        if recurrent_kinds and not self._recurrent:
            raise UnsupportedModel(f"its {min(recurrent_kinds)} layers are not of a kind we know")
        if not tracer.calls:
            raise UnsupportedModel("it does not use transformers' attention functions")
        return tracer.calls


class _AttentionTracer:
    """The trial pass's attention function. It records each call, and returns zeros."""

    def __init__(self, latent_modules: Sequence[Any], is_sparse: bool) -> None:
        self._latent_modules = latent_modules
        self._known_options = _KNOWN_OPTIONS | {"indices"} if is_sparse else _KNOWN_OPTIONS
        self.calls: list[_AttentionCall] = []
        self._keys_and_values: list[tuple[Tensor, Tensor]] = []  # of each call

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        """`query`, `key` and `value` are [1, heads, T, dim]."""
        mask = args[0] if args else options.pop("attention_mask", None)
        covers_only_the_pass = query.shape[2] == key.shape[2] == _TRIAL_TOKENS
        if not isinstance(mask, MaskRule) or not covers_only_the_pass:
            raise UnsupportedModel("it builds its own attention mask")
        for name, option in options.items():
            if name not in self._known_options and not isinstance(option, bool | None):
                raise UnsupportedModel(f"its attention takes {name}")

        is_latent = module in self._latent_modules
        if is_latent and key is not value:
            raise UnsupportedModel("it changes its keys or values after expanding their latent")
        latent_maps = LatentMaps(module, like=query) if is_latent else None
        head_dim = max(key.shape[3], value.shape[3])
        cache_key = _CacheKey(query.device, key.shape[1], head_dim, is_latent)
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
        self.calls.append(_AttentionCall(cache_key, heads, latent_maps))
        self._keys_and_values.append((key, value))
        output = query.new_zeros(1, _TRIAL_TOKENS, query.shape[1], value.shape[3])
        return latent_maps.outputs(output) if latent_maps else output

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
    other_kinds = set(config.layer_kinds) - _ATTENTION_LAYERS - _RECURRENT_LAYERS
    if hf_model.spec.family in SPARSE_FAMILIES:
        other_kinds.discard("indexed_attention")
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
