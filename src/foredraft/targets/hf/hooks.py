"""What we hand to an HF model in place of its own.

Its attention function becomes ours. Each of its masks becomes a `MaskRule`, which only describes
the mask. Its KV cache passes keys and values straight through, to the attention that stores them.
Some families also have a few functions or methods replaced, for the length of a pass.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, wraps
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.targets.interface import UnsupportedModel

_IMPLEMENTATION = "foredraft"  # our `attn_implementation`


class _Override(NamedTuple):
    """The arguments of the `replace_attention` block that is running."""

    attention: Callable[..., Tensor]
    real_masks: bool


# transformers finds our functions by name, and not every model passes arguments down to them.
_override: ContextVar[_Override] = ContextVar("attention_override")
_replacements: ContextVar[Mapping[str, Callable[..., Any]] | None] = ContextVar(
    "function_replacements", default=None
)


class Window(NamedTuple):
    """How far back a layer attends."""

    size: int | None  # None for full attention
    chunked: bool = False  # whether it starts at a multiple of its size, instead of sliding


@dataclass(frozen=True)
class MaskRule:
    """Stands in for an attention mask: the function from which transformers would have built it."""

    mask_function: Callable[..., Tensor]  # (batch, head, query position, key position) -> visible
    num_keys: int  # how many positions the function covers
    device: torch.device
    chunk_size: int | None  # if the attention is chunked

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 slices its masks to the tokens that need logits, which here are all of them."""
        if any(part.start or part.stop or part.step for part in index):
            raise UnsupportedModel("it cuts its attention mask")
        return self

    @cached_property
    def window(self) -> Window:
        """The window that the function applies at a few positions, whatever the config says."""
        keys = torch.arange(self.num_keys, device=self.device)  # [K]
        queries = torch.stack([keys[0], keys[self.num_keys // 2], keys[-2], keys[-1]])[:, None]
        zero = keys[:1]  # as the index of the batch and of the head
        visible = self.mask_function(zero, zero, queries, keys)  # [4, K]

        causal = keys <= queries
        if torch.equal(visible, causal):
            return Window(None)
        size = int(visible[-1].sum())
        if torch.equal(visible, causal & (queries - keys < size)):
            return Window(size)
        size = self.chunk_size or self.num_keys
        if torch.equal(visible, causal & (queries // size == keys // size)):
            return Window(size, chunked=True)
        raise UnsupportedModel("its mask is not causal, sliding or chunked")


@contextmanager
def replace_attention(
    configs: Sequence[Any], attention: Callable[..., Tensor], real_masks: bool = False
) -> Iterator[None]:
    """Route the attention of the modules that hold these configs to `attention`.

    It takes the arguments of a transformers attention function, and returns [1, T, heads, dim].
    Its mask is a `MaskRule`, or with `real_masks` a boolean tensor.
    """
    _register_with_transformers()
    implementations = [config._attn_implementation_internal for config in configs]
    token = _override.set(_Override(attention, real_masks))
    try:
        for config in configs:  # the public setter would reach a vision tower's config too
            config._attn_implementation_internal = _IMPLEMENTATION
        yield
    finally:
        _override.reset(token)
        for config, implementation in zip(configs, implementations, strict=True):
            config._attn_implementation_internal = implementation


@contextmanager
def replace_functions(
    sources: Sequence[ModuleType], functions: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    """Route the calls that these Python modules make to functions of these names to `functions`.

    Other threads, and later calls, still get transformers' own.
    """
    for source in sources:
        for name in functions.keys() & vars(source).keys():
            _make_replaceable(source, name)
    token = _replacements.set(functions)
    try:
        yield
    finally:
        _replacements.reset(token)


@cache
def _make_replaceable(source: ModuleType, name: str) -> None:
    original = getattr(source, name)

    @wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (_replacements.get() or {}).get(name, original)(*args, **kwargs)

    setattr(source, name, dispatch)


@contextmanager
def replace_methods(name: str, methods: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each module this function as its method `name`."""
    # A module on another device has a `forward` of its own already, which moves its inputs.
    own = {module: vars(module)[name] for module in methods if name in vars(module)}
    for module, method in methods.items():
        vars(module)[name] = method
    try:
        yield
    finally:
        for module in methods:
            del vars(module)[name]
        for module, method in own.items():
            vars(module)[name] = method


def sources_of(decoder: nn.Module) -> list[ModuleType]:
    """The Python modules that define the decoder's classes, apart from PyTorch's own."""
    names = {type(module).__module__ for module in decoder.modules()}
    return [sys.modules[name] for name in names if not name.startswith("torch.")]


def configs_of(decoder: nn.Module, layers: nn.Module) -> list[Any]:
    """The distinct config objects that the decoder and the modules in `layers` hold."""
    modules = [decoder, *layers.modules()]
    configs = [module.config for module in modules if hasattr(module, "config")]
    return list({id(config): config for config in configs}.values())


def fuse_qkv(query: Tensor, key: Tensor, value: Tensor, head_dim: int) -> Tensor:
    """Three of transformers' [1, heads, T, dim] -> the [T, all heads * head_dim] of an `Attend`.

    MLA's values are narrower than its keys. They are padded with zeros, which change no product.
    """
    parts = []
    for part in (query, key, value):
        if part.shape[3] != head_dim:
            part = F.pad(part, (0, head_dim - part.shape[3]))
        parts.append(part[0].transpose(0, 1))
    return torch.cat(parts, dim=1).flatten(1)


def passthrough_cache(
    offsets: int | Tensor, devices: Sequence[torch.device] = (), mask_length: int = 0
) -> Any:
    """A transformers `Cache` that stores nothing.

    Args:
        offsets: [T], each token's position less its index in the pass. Models add the cache's
            length to an `arange` to get positions, so this is reported as the length.
        devices: Each layer's device.
        mask_length: How many positions each `MaskRule` covers. 0 is the tokens of the pass.
    """
    return _passthrough_cache_class()(offsets, devices, mask_length)


@cache
def _register_with_transformers() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    def attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return _override.get().attention(*args, **kwargs), None  # no attention weights

    def mask(**kwargs: Any) -> Any:
        if _override.get().real_masks:
            kwargs["allow_is_causal_skip"] = False
            return sdpa_mask(**kwargs)
        return MaskRule(
            mask_function=kwargs["mask_function"],
            num_keys=kwargs["kv_length"],
            device=kwargs["device"],
            chunk_size=kwargs.get("local_size"),
        )

    AttentionInterface.register(_IMPLEMENTATION, attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)


@cache
def _passthrough_cache_class() -> Any:
    """Defined in a function, so that importing this module does not import transformers."""
    from transformers import Cache

    class PassthroughCache(Cache):
        """It has no layers, so a model that keeps any other state here fails, and is ruled out."""

        def __init__(
            self, offsets: int | Tensor, devices: Sequence[torch.device], mask_length: int
        ) -> None:
            super().__init__(layers=[])
            self._offsets = offsets
            self._devices = devices
            self._mask_length = mask_length

        def __bool__(self) -> bool:
            return True  # with no layers, its length would make it false

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            return keys, values

        def get_recurrent_state(self, *_: Any, **__: Any) -> None:
            return None

        def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
            return 0

        def update_recurrent_state(self, state: Any, *_: Any, **__: Any) -> None:
            if state is not None:  # a recurrence of ours returns none
                raise UnsupportedModel("its recurrence is not the gated delta rule or Mamba-2's")

        def get_seq_length(self, layer_idx: int = 0) -> int | Tensor:
            if isinstance(self._offsets, Tensor) and layer_idx < len(self._devices):
                return self._offsets.to(self._devices[layer_idx])
            return self._offsets

        def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
            return self._mask_length or query_length, 0

        def get_query_offset(self, layer_idx: int = 0) -> int:
            return 0

    return PassthroughCache
