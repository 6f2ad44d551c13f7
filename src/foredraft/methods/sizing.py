"""The size of a drafter's layers: that of one target layer, unless the user says otherwise."""

from dataclasses import replace
from typing import Any

from pydantic import Field, ValidationError

from foredraft.core.errors import ForedraftError
from foredraft.core.options import Options, describe
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import TargetSpec


class Sizing(Options):
    num_attention_heads: int | None = Field(None, ge=1)
    """This and the next four default to those of the target's last full-attention layer."""
    num_key_value_heads: int | None = Field(None, ge=1)
    """KV heads, which must divide the heads."""
    head_dim: int | None = Field(None, ge=2, multiple_of=2)
    """The size of a head."""
    intermediate_size: int | None = Field(None, ge=1)
    """The width of the MLP."""
    rope_parameters: dict[str, Any] | None = None
    """JSON such as {"rope_theta": 10000}. It replaces the target's RoPE whole."""

    def layer(self, spec: TargetSpec) -> tuple[LayerShape, Rope]:
        like, given = spec.shape, self.rope_parameters
        try:
            shape = replace(
                like,
                heads=self.num_attention_heads or like.heads,
                kv_heads=self.num_key_value_heads or like.kv_heads,
                head_dim=self.head_dim or like.head_dim,
                mlp_width=self.intermediate_size or like.mlp_width,
            )
            fields = {"rope_parameters": given, "max_position_embeddings": spec.context}
            return shape, spec.rope if given is None else Rope.from_config(fields)
        except ValidationError as error:
            raise ForedraftError(f"--rope-parameters: {describe(error)}; correct it") from None
        except ValueError as error:
            raise ForedraftError(f"{error}; set --num-key-value-heads to a divisor") from None
