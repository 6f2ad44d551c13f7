"""The size of a new drafter's layers: about that of a target layer, in a form that engines load."""

import logging
import math
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError

from foredraft.core.errors import ForedraftError
from foredraft.core.options import Options, describe
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec

log = logging.getLogger(__name__)

# A layer up to this wide is cheap enough as it is, so `Sizing.slim` leaves it alone.
_MAX_WIDTH_OF_FULL_LAYER = 1024
_SLIM_HEADS_PER_KV_HEAD = 4
_MIN_SLIM_KV_HEADS = 2


class Sizing(Options):
    """The options that size a new drafter's decoder layers."""

    num_attention_heads: int | None = Field(None, ge=1)
    """Default: the target's, lowered to a divisor of the drafter's width, as engines require."""
    num_key_value_heads: int | None = Field(None, ge=1)
    """KV heads. This and the next two default to the target's last full-attention layer's."""
    head_dim: int | None = Field(None, ge=2, multiple_of=2)
    """The size of a head."""
    intermediate_size: int | None = Field(None, ge=1)
    """The width of the MLP."""
    rope_parameters: dict[str, Any] | None = None
    """JSON such as {"rope_theta": 10000}. Default: the target's base, over the whole head."""

    _copies_target_attention: bool = PrivateAttr(False)
    _is_slim: bool = PrivateAttr(False)

    def slim(self) -> Self:
        """These options, with smaller default sizes if the layer is wide.

        The MLP is no wider than the layer, and attention has half of the target's heads, which
        share few KV heads. That is for runs whose time, and not the drafter's size, is the limit.
        """
        options = self.model_copy()
        options._is_slim = True
        return options

    def copying_target_attention(self) -> Self:
        """These options, with the target's own head count and RoPE as the defaults.

        A run whose saved progress has no `fits_engines` was started with those defaults, and
        needs them to resume.
        """
        options = self.model_copy()
        options._copies_target_attention = True
        return options

    def layer(self, spec: TargetSpec, width: int | None = None) -> tuple[LayerShape, Rope]:
        """The shape and RoPE of a layer of this width, which by default is the target's."""
        target_shape = spec.shape
        width = width or target_shape.width
        if self._is_slim and width > _MAX_WIDTH_OF_FULL_LAYER:
            target_shape = self._slimmed(target_shape, width)
        heads, kv_heads = self._head_counts(target_shape, width)
        try:
            shape = replace(
                target_shape,
                width=width,
                heads=heads,
                kv_heads=kv_heads,
                head_dim=self.head_dim or target_shape.head_dim,
                mlp_width=self.intermediate_size or target_shape.mlp_width,
            )
        except ValueError as error:
            raise ForedraftError(f"{error}; set --num-key-value-heads to a divisor") from None
        return shape, self._rope(spec)

    def _slimmed(self, shape: LayerShape, width: int) -> LayerShape:
        shape = replace(shape, mlp_width=min(shape.mlp_width, width))
        if self.num_attention_heads or self.num_key_value_heads:  # the other must go with it
            return shape
        heads = max(1, shape.heads // 2)
        most = min(shape.kv_heads, max(_MIN_SLIM_KV_HEADS, heads // _SLIM_HEADS_PER_KV_HEAD))
        kv_heads = max(count for count in range(1, most + 1) if heads % count == 0)
        return replace(shape, heads=heads, kv_heads=kv_heads)

    def _head_counts(self, target_shape: LayerShape, width: int) -> tuple[int, int]:
        """The numbers of query heads and of KV heads.

        Engines read a drafter through transformers' `LlamaConfig`, which rejects a head count that
        does not divide the width, even if `head_dim` is given.
        """
        kv_heads = self.num_key_value_heads or target_shape.kv_heads
        if self.num_attention_heads:
            return self.num_attention_heads, kv_heads
        if self._copies_target_attention or width % target_shape.heads == 0:
            return target_shape.heads, kv_heads

        # Take the largest divisor of the width that splits evenly among the KV heads.
        divisors = [heads for heads in range(target_shape.heads, 0, -1) if width % heads == 0]
        for heads in divisors:
            if heads % kv_heads == 0:
                return heads, kv_heads

        # None does, so the KV heads must change too, unless the user chose their number.
        if self.num_key_value_heads:
            return target_shape.heads, kv_heads
        heads = divisors[0]
        if kv_heads == target_shape.heads:  # multi-head attention stays multi-head
            return heads, heads
        return heads, math.gcd(heads, kv_heads)

    def _rope(self, spec: TargetSpec) -> Rope:
        if self.rope_parameters is not None:
            config = {
                "rope_parameters": self.rope_parameters,
                "max_position_embeddings": spec.context,
            }
            try:
                return Rope.from_config(config)
            except ValidationError as error:
                raise ForedraftError(f"--rope-parameters: {describe(error)}; correct it") from None
        if self._copies_target_attention:
            return spec.rope
        # SGLang and llama.cpp rotate a drafter's whole head, whatever its config says.
        return Rope(rope_theta=spec.rope.rope_theta)


def warn_if_engines_reject(shape: LayerShape) -> None:
    """Warn before training if engines would refuse a drafter of this shape, saved as a Llama."""
    if shape.width % shape.heads:
        log.warning(
            "%d heads do not divide the width of %d, so no engine will load this drafter; "
            "for that, choose other --num-attention-heads and --num-key-value-heads.",
            shape.heads,
            shape.width,
        )
