"""A decoder layer of the target's own HF class, for drafters that are built from one."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.layout import Layout, causal_layout
from foredraft.kernels.operands import Attend, Heads
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.latent_cache import LatentCache
from foredraft.nn.layers import Foreign
from foredraft.targets.hf.hooks import (
    configs_of,
    fuse_qkv,
    replace_attention,
    replace_functions,
    replace_methods,
    sources_of,
)
from foredraft.targets.hf.indexer import Indexers
from foredraft.targets.hf.latent import LatentMaps, find_latent_attention, keep_latent
from foredraft.targets.hf.loading import compute_part_in_fp32
from foredraft.targets.interface import UnsupportedModel

ATTENTION_KINDS = ("full_attention", "sliding_attention")
_MROPE_AXES = 3  # time, height and width, which are all equal for text
_UNTRAINED_OPTIONS = ("sinks", "attn_logit_softcapping")  # training's attention has neither


class BorrowedLayer(Foreign):
    """One of transformers' decoder layers, on the meta device until `install`.

    It applies its own RoPE, and calls our attention. In training, MLA is expanded and a sparse
    layer attends to every token. `new_caches` switches both to the form that decodes.
    """

    def __init__(self, layer: nn.Module, rotary: Any, kind: str, window: int | None) -> None:
        """`rotary` is the target's RoPE module, and `kind` is the layer's type."""
        super().__init__()
        for module in layer.modules():
            if any(getattr(module, name, None) is not None for name in _UNTRAINED_OPTIONS):
                raise UnsupportedModel("its attention has a soft cap or sinks")
        self.layer = layer
        self._window = window
        # The tuple keeps it from becoming a submodule, which would put it among the weights.
        self._rotary = (rebuilt(rotary),)
        has_rope_by_kind = "layer_type" in inspect.signature(rotary.forward).parameters
        self._rope_options = {"layer_type": kind} if has_rope_by_kind else {}
        self._latent_modules: list[nn.Module] = []
        self._latent_maps: LatentMaps | None = None
        self._indexers: Indexers | None = None
        for layer_config in self._configs():
            layer_config._experts_implementation = "eager"
        for indexer in self._indexer_modules():
            indexer.requires_grad_(False)  # its choice has no gradient

    def set_window(self, window: int | None) -> None:
        """Make the layer slide, or with None attend in full.

        This is for EXAONE, whose full-attention layers also go without RoPE.
        """
        attention: Any = self.layer.get_submodule("self_attn")
        attention.is_sliding = window is not None
        self._window = window
        if window:
            attention.sliding_window = window

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        """Load these weights for decoding on `kernels`."""
        install_weights(self.layer, kernels, tensors)

    @torch.no_grad()
    def new_caches(self, kernels: Kernels, width: int) -> list[PagedKVCache]:
        """Prepare to decode. Returns its KV cache, and then its indexer's if it has one."""
        example = kernels.place(torch.ones(1, width))
        self._latent_modules = find_latent_attention(self.layer)
        if self._latent_modules:
            self._latent_maps = LatentMaps(self._latent_modules[0], like=example)
        if self._indexer_modules():
            self._indexers = Indexers(self.layer, kernels)

        # A layer of transformers' shows the shape of its keys only when it runs.
        calls = []

        def record(heads: Heads, qkv: Tensor) -> Tensor:
            calls.append(heads)
            return qkv[:, : heads.queries * heads.dim]  # any tensor of the output's shape

        with self.decoding(causal_layout(0, 0, 1)):
            self(example, record, torch.zeros(1, dtype=torch.long))
        if len(calls) != 1:
            raise UnsupportedModel("its layer does not call transformers' attention just once")
        (heads,) = calls
        if not self._latent_modules:
            return [PagedKVCache(kernels, 1, heads.kv, heads.dim, rope=None)]
        caches: list[PagedKVCache] = [LatentCache(kernels, 1, heads.dim)]
        if self._indexers:
            self._indexers.cache.reset(0)
            caches.append(self._indexers.cache)
        return caches

    @contextmanager
    def decoding(self, layout: Layout) -> Iterator[None]:
        """The context of each pass after `new_caches`."""
        with ExitStack() as hooks:
            hooks.enter_context(keep_latent(self._latent_modules))
            if self._indexers:
                hooks.enter_context(self._indexers.paged(layout))
                functions = self._indexers.functions()
                hooks.enter_context(replace_functions(sources_of(self.layer), functions))
            yield

    def forward(self, x: Tensor, attend: Attend, positions: Tensor) -> Tensor:
        """Hidden states [T, H] at `positions` [T] -> [T, H]."""
        maps = self._latent_maps

        def attention(
            _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
        ) -> Tensor:
            if maps:
                query = maps.queries(query)
            head_dim = max(query.shape[3], value.shape[3])
            heads = Heads(
                layer=0,
                queries=query.shape[1],
                kv=key.shape[1],
                dim=head_dim,
                window=options.get("sliding_window") or self._window,
                scale=options["scaling"],
                selected=options["indices"][0] if self._indexers else None,
            )
            output = attend(heads, fuse_qkv(query, key, value, head_dim))
            output = output.view(1, len(x), -1, head_dim)[..., : value.shape[3]]
            return maps.outputs(output) if maps else output

        rotary = self._rotary[0]
        position_ids = positions[None].to(x.device)  # [1, T]
        rope_positions = position_ids
        if hasattr(rotary, "mrope_section"):
            rope_positions = position_ids.expand(_MROPE_AXES, 1, -1)
        cos_sin = rotary(x[None], rope_positions, **self._rope_options)
        with replace_attention(self._configs(), attention), self._dense_unless_decoding():
            output = self.layer(
                x[None], position_embeddings=cos_sin, attention_mask=None, position_ids=position_ids
            )
        if isinstance(output, tuple):  # GLM-5's adds the tokens that its indexer chose
            output = output[0]
        return output[0].contiguous()

    @contextmanager
    def _dense_unless_decoding(self) -> Iterator[None]:
        """Skip the indexer, which keeps every token of a text that is within its budget."""
        indexers = self._indexer_modules()
        if self._indexers or not indexers:
            yield
            return

        def nothing(*_: object, **__: object) -> None:
            return None

        with (
            replace_methods("forward", dict.fromkeys(indexers, nothing)),
            replace_functions(sources_of(self.layer), {"build_attention_mask_from_topk": nothing}),
        ):
            yield

    def _configs(self) -> list[Any]:
        return configs_of(self.layer, self.layer)

    def _indexer_modules(self) -> list[nn.Module]:
        return [each for name, each in self.layer.named_modules() if name.endswith(".indexer")]


def rebuilt(rotary: Any) -> Any:
    """A RoPE module with values, from one on the meta device."""
    with torch.device("cpu"):
        return type(rotary)(config=rotary.config)


def install_weights(module: nn.Module, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
    """Give a meta-device module of transformers' these weights, for decoding on `kernels`."""
    if not kernels.exact:
        buffers = dict(module.named_buffers())  # a router's bias needs its precision
        tensors = {
            name: tensor.to(kernels.device) if name in buffers else kernels.place(tensor)
            for name, tensor in tensors.items()
        }
    module.load_state_dict(tensors, assign=True)
    module.requires_grad_(False)
    if kernels.exact:
        compute_part_in_fp32(module, kernels)
