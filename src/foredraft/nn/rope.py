"""Rotary position embeddings: reading their config, and the table of angles."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

# M-RoPE deals a head's frequencies over the time, height and width axes. A text token has the same
# position on all three, and drafters are given only text positions, so these change nothing.
_MROPE_KEYS = ("mrope_section", "mrope_interleaved", "interleaved")


class Rope(BaseModel):
    """The fields are those of transformers' `rope_parameters`. An unknown one is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float | None = Field(None, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None  # llama3
    high_freq_factor: PositiveFloat | None = None
    attention_factor: float | None = None  # YaRN, from here on
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read either spelling. The nested base wins: the flat one may be a class default."""
        fields = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        for key in ("rope_parameters", "rope_scaling"):
            nested = dict(config.get(key) or {})
            nested.pop("finetuned", None)  # a note in early YaRN configs
            if "type" in nested:
                nested.setdefault("rope_type", nested.pop("type"))
            if nested.get("rope_type") == "mrope":
                nested["rope_type"] = "default"
            if "mrope_section" in nested or "mrope_interleaved" in nested:
                nested = {name: value for name, value in nested.items() if name not in _MROPE_KEYS}
            fields |= nested
        fields = {key: value for key, value in fields.items() if value is not None}
        context = config.get("max_position_embeddings")
        if context and fields.get("rope_type") in ("llama3", "yarn"):
            original = fields.setdefault("original_max_position_embeddings", context)
            fields.setdefault("factor", context / original)
        return cls.model_validate(fields)

    def to_config(self) -> dict[str, Any]:
        """Both spellings, since each engine reads only one."""
        fields = self.model_dump(exclude_none=True)
        config = {"rope_theta": self.rope_theta, "rope_parameters": fields}
        if self.partial_rotary_factor and self.rope_type != "proportional":
            config["partial_rotary_factor"] = self.partial_rotary_factor
        return config if self.rope_type == "default" else config | {"rope_scaling": fields}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        stretched = ["factor", "original_max_position_embeddings"]
        needed = {
            "default": [],
            "proportional": [],
            "linear": ["factor"],
            "llama3": [*stretched, "low_freq_factor", "high_freq_factor"],
            "yarn": stretched,
        }
        for name in needed[self.rope_type]:
            if getattr(self, name) is None:
                raise ValueError(f"RoPE of type {self.rope_type} needs {name}")
        return self

    def table(self, dim: int, positions: Tensor) -> Tensor:
        """[positions, rotary] fp32 on the CPU: cosines, then sines, for a head of size `dim`."""
        # fp32 angles match transformers'. The fp64 cosine rounds alike however it is vectorised.
        angles = (positions.cpu().float()[:, None] * self._frequencies(dim)).double()
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self._amplitude()).float()

    def _frequencies(self, dim: int) -> Tensor:
        # A partial factor narrows RoPE to a head's first dimensions. The proportional type instead
        # keeps the whole head's pairs and frequencies, and stops the slowest.
        rotary = int(dim * (self.partial_rotary_factor or 1))
        dim = dim if self.rope_type == "proportional" else rotary
        plain = 1 / self.rope_theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        if self.rope_type == "proportional":
            return plain * (torch.arange(len(plain)) < rotary // 2) / (self.factor or 1)
        if self.rope_type == "default":
            return plain
        assert self.factor
        if self.rope_type == "linear":
            return plain / self.factor

        # Both slow the pairs that turn rarely within the original context, and keep the fast ones.
        context = self.original_max_position_embeddings
        assert context
        if self.rope_type == "llama3":
            assert self.low_freq_factor and self.high_freq_factor
            turns = context * plain / math.tau
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        else:
            fast, slow = (
                dim / 2 * math.log(context / (math.tau * beta), self.rope_theta)
                for beta in (self.beta_fast or 32, self.beta_slow or 1)
            )
            if self.truncate is not False:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, dim - 1)
            kept = 1 - (torch.arange(len(plain)) - fast) / (slow - fast or 1e-3)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
