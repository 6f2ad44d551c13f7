"""The hooked tier: the transformers forward, with our attention and cache.

All rows go in as one sequence with explicit positions. Each call that the model makes to its
attention function is a site, told from the others by its place in the pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout, causal_layout
from foredraft.core.span import HiddenStates
from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_ops import Kernels, masked_attention
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.hf.hooks import MaskNote, configs_of, fused, hooked, passing_cache
from foredraft.targets.hf.model import HFModel, HFTarget
from foredraft.targets.interface import Media, UnsupportedModel

_STATELESS_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
# Honoured, implied by the mask, or meant for other parts of the model.
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "dropout", "sliding_window", "position_ids"}
_KNOWN_OPTIONS |= {"logits_to_keep", "cache_position", "position_embeddings"}
_LONGEST_WINDOW = 1 << 20

_Pool = tuple[torch.device, int, int]  # sites of one device, KV head count and size share a cache


@dataclass(frozen=True)
class _Site:
    pool: _Pool
    heads: Heads


class HFPagedTarget(HFTarget):
    branches = True

    def __init__(self, hf_model: HFModel) -> None:
        super().__init__(hf_model)
        _check_config(hf_model)
        self._configs = configs_of(hf_model.parts.decoder, hf_model.parts.layers)
        self._devices = [next(layer.parameters()).device for layer in hf_model.parts.layers]
        self._shifts: dict[int, Tensor] = {}  # [axes]: after an image, M-RoPE runs behind the index
        self._sites = self._find_sites()
        self._caches: dict[_Pool, PagedKVCache] = {}
        for pool in dict.fromkeys(site.pool for site in self._sites):
            device, kv_heads, dim = pool
            layers = 1 + max(site.heads.layer for site in self._sites if site.pool == pool)
            here = device == self.kernels.device
            kernels = self.kernels if here else Kernels(device, self.kernels.dtype)
            self._caches[pool] = PagedKVCache(kernels, layers, kv_heads, dim, rope=None)

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        attends = {pool: cache.attend(layout) for pool, cache in self._caches.items()}
        sites, dtype = iter(self._sites), self.kernels.dtype

        def attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Tensor:
            site = next(sites, None)
            if site is None or k.shape[2] != len(tokens):
                raise ForedraftError(
                    f"{self.spec.name} attends to images in layers of their own; pass --tier opaque"
                )
            heads = site.heads
            out = attends[site.pool](heads, fused(q, k, v, heads.dim).to(dtype))
            if media:  # that filled the cache, but an image's tokens may see ahead
                mask = rest[0] if rest else more["attention_mask"]
                return masked_attention(heads, q.transpose(1, 2), k, v, mask.to(q.device))
            return out.view(1, len(tokens), -1, heads.dim)[..., : v.shape[3]].to(q.dtype)

        if media:
            inputs = self._hf_model.inputs(tokens, media, passing_cache(0), use_cache=True)
            last = inputs["position_ids"][..., -1]
            self._shifts[layout[0].slot] = last.flatten() - (len(tokens) - 1)
        else:
            inputs = self._inputs(tokens, layout)
        with hooked(self._configs, attention, real_masks=bool(media)):
            return self._hf_model.run(inputs, aux_layers)[0]

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        return list(self._caches.values())

    def reset(self, slot: int) -> None:
        self._shifts.pop(slot, None)
        super().reset(slot)

    def _inputs(self, tokens: Sequence[int], layout: Layout, keys: int = 0) -> dict[str, Any]:
        device = self.kernels.device
        ids, positions = torch.tensor([[tokens], [[row.position for row in layout]]], device=device)
        cache = passing_cache(
            positions[0] - torch.arange(len(tokens), device=device), self._devices, keys
        )
        if self._shifts:
            none = torch.zeros_like(next(iter(self._shifts.values())))
            shifts = torch.stack([self._shifts.get(row.slot, none) for row in layout], dim=1)
            positions = positions + (shifts[:, None] if len(shifts) > 1 else shifts)
        return {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": torch.ones_like(ids),
            "use_cache": True,
            str(self._hf_model.cache_name): cache,
        }

    def _find_sites(self) -> list[_Site]:
        sites: list[_Site] = []
        sources: list[tuple[Tensor, Tensor]] = []

        def note(_: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Tensor:
            mask = rest[0] if rest else more.pop("attention_mask", None)
            if not isinstance(mask, MaskNote) or not q.shape[2] == k.shape[2] == 2:
                raise UnsupportedModel("it builds its own attention mask")
            for name, value in more.items():
                if name not in _KNOWN_OPTIONS and not isinstance(value, bool | None):
                    raise UnsupportedModel(f"its attention takes {name}")
            pool = q.device, k.shape[1], max(q.shape[3], v.shape[3])
            # A layer that reuses another's keys and values shares their storage too.
            earlier = zip(sites, sources, strict=True)
            shared = [site.heads.layer for site, (a, b) in earlier if a is k and b is v]
            taken = {site.heads.layer for site in sites if site.pool == pool}
            window, chunked = mask.window
            heads = Heads(
                *(shared[0] if shared else len(taken), q.shape[1], *pool[1:], window),
                chunked=chunked,
                scale=more.get("scaling") or q.shape[3] ** -0.5,
                cap=more.get("softcap"),
                sinks=more.get("s_aux"),
            )
            sites.append(_Site(pool, heads))
            sources.append((k, v))
            return q.new_zeros(1, 2, q.shape[1], v.shape[3])

        keys = min(self.spec.context, _LONGEST_WINDOW) + 2
        inputs = self._inputs([self.spec.vocabulary // 3] * 2, causal_layout(0, 0, 2), keys)
        try:
            with hooked(self._configs, note):
                self._hf_model.run(inputs, ())
        except (TypeError, AttributeError) as error:
            if MaskNote.__name__ not in str(error):
                raise
            raise UnsupportedModel("it applies its attention mask itself") from error
        if not sites:
            raise UnsupportedModel("it does not use transformers' attention functions")
        return sites


def _check_config(hf_model: HFModel) -> None:
    """What a few tokens would not show, and what is clearer said than as a failed pass."""
    config = hf_model.config
    for kind in sorted(set(config.layer_kinds) - _STATELESS_LAYERS):
        raise UnsupportedModel(f"it has {kind} layers")
    if config.rope_switch:
        raise UnsupportedModel(
            f"its RoPE changes for the whole text at {config.rope_switch} tokens"
        )
    if config.cross_attends:
        raise UnsupportedModel("it has cross-attention layers")
    if not (hf_model.takes_positions and hf_model.cache_name):
        raise UnsupportedModel("its forward takes no positions or no cache")
