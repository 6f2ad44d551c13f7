"""The three things that we hand to a transformers model in place of its own.

Its attention function becomes ours; its masks become notes of what each would have hidden; and its
cache passes keys and values straight through, to the attention that stores them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.targets.interface import UnsupportedModel

_NAME = "foredraft"

# transformers finds these functions by name, and not every model passes arguments down to them.
_current: ContextVar[tuple[Callable[..., Tensor], bool]] = ContextVar("hooks")


@dataclass(frozen=True)
class MaskNote:
    sees: Callable[..., Tensor]  # (batch, head, query position, key position)
    keys: int  # how many positions that rule covers
    device: torch.device
    size: int | None  # of a chunk, if it is chunked

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 slices its masks to the rows that need logits, which here are all."""
        if any(part.start or part.stop or part.step for part in index):
            raise UnsupportedModel("it cuts its attention mask")
        return self

    @cached_property
    def window(self) -> tuple[int | None, bool]:
        """Its size, and whether it is chunked, from the model's own rule rather than its config."""
        k = torch.arange(self.keys, device=self.device)
        q = torch.stack([k[0], k[self.keys // 2], k[-2], k[-1]])[:, None]
        seen = self.sees(k[:1], k[:1], q, k)
        reach, chunk = int(seen[-1].sum()), self.size or self.keys
        for kind, within in (
            ((None, False), True),
            ((reach, False), q - k < reach),
            ((chunk, True), q // chunk == k // chunk),
        ):
            if torch.equal(seen, (k <= q) & within):
                return kind
        raise UnsupportedModel("its mask is not causal, sliding or chunked")


@contextmanager
def hooked(
    configs: Sequence[Any], attention: Callable[..., Tensor], real_masks: bool = False
) -> Iterator[None]:
    """Route the attention of the modules that hold these configs to `attention`."""
    _register()
    before = [config._attn_implementation_internal for config in configs]
    token = _current.set((attention, real_masks))
    try:
        for config in configs:  # the public setter would reach a vision tower's config too
            config._attn_implementation_internal = _NAME
        yield
    finally:
        _current.reset(token)
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name


def configs_of(decoder: nn.Module, layers: nn.Module) -> list[Any]:
    configs = [each.config for each in (decoder, *layers.modules()) if hasattr(each, "config")]
    return list({id(config): config for config in configs}.values())


def fused(q: Tensor, k: Tensor, v: Tensor, dim: int) -> Tensor:
    """transformers' [1, heads, T, size] -> the rows that an `Attend` takes.

    MLA's values are narrower than its keys. Zeros change no dot product.
    """
    parts = [x if x.shape[3] == dim else F.pad(x, (0, dim - x.shape[3])) for x in (q, k, v)]
    return torch.cat([x[0].transpose(0, 1) for x in parts], dim=1).flatten(1)


def passing_cache(
    offsets: int | Tensor, devices: Sequence[torch.device] = (), keys: int = 0
) -> Any:
    """`offsets` is each row's position less its index, which is what models add to an arange.

    `devices` are the layers'. With `keys`, masks' rules are prepared for that many positions.
    """
    return _cache_class()(offsets, devices, keys)


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    def attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return _current.get()[0](*args, **kwargs), None

    def mask(**kwargs: Any) -> Any:
        if _current.get()[1]:
            return sdpa_mask(**kwargs | {"allow_is_causal_skip": False})
        rule = kwargs["mask_function"], kwargs["kv_length"], kwargs["device"]
        return MaskNote(*rule, kwargs.get("local_size"))

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, mask)


@cache
def _cache_class() -> Any:
    from transformers import Cache

    class PassingCache(Cache):
        """It has no layers, so a model that keeps any other state here fails, and is ruled out."""

        def __init__(self, offsets: int | Tensor, devices: Sequence[Any], keys: int) -> None:
            super().__init__(layers=[])
            self._offsets, self._devices, self._keys = offsets, devices, keys

        def __bool__(self) -> bool:
            return True

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            return keys, values

        def get_seq_length(self, layer_idx: int = 0) -> int | Tensor:
            if isinstance(self._offsets, Tensor) and layer_idx < len(self._devices):
                return self._offsets.to(self._devices[layer_idx])
            return self._offsets

        def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
            return self._keys or query_length, 0

        def get_query_offset(self, layer_idx: int = 0) -> int:
            return 0

    return PassingCache
