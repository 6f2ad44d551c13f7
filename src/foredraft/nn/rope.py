"""Rotary position embeddings: reading their config, and the table of angles.

The scalings are computed here, and not by transformers' `ROPE_INIT_FUNCTIONS`. Its llama3 and YaRN
frequencies differ from these in the last bit, which would change the logits and losses of stored
drafters and runs. It also lacks the default type, and takes a whole model config, which a drafter
need not have. A test holds the two together.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

# M-RoPE splits a head's frequencies over the time, height and width axes. A text token has the same
# position on all three, and drafters are given only text positions, so these change nothing.
_MROPE_KEYS = ("mrope_section", "mrope_interleaved", "interleaved")

_REQUIRED_FIELDS = {
    "default": (),
    "proportional": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class Rope(BaseModel):
    """A model's RoPE settings. The fields are those of transformers' `rope_parameters`.

    An unknown field is an error. The `repr` is in stored fingerprints, so the class's name and its
    fields must stay as they are.
    """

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
        """From a config.json, whether it has `rope_parameters` or the older `rope_scaling`.

        A nested `rope_theta` wins over the top-level one, which may be a config class's default.
        """
        fields = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        for key in ("rope_parameters", "rope_scaling"):
            fields |= _normalized(config.get(key) or {})
        fields = {key: value for key, value in fields.items() if value is not None}
        context = config.get("max_position_embeddings")
        if context and fields.get("rope_type") in ("llama3", "yarn"):
            original = fields.setdefault("original_max_position_embeddings", context)
            fields.setdefault("factor", context / original)
        return cls.model_validate(fields)

    def to_config(self) -> dict[str, Any]:
        """Keys for a config.json, in the new and the old spelling: each engine reads only one."""
        fields = self.model_dump(exclude_none=True)
        config = {"rope_theta": self.rope_theta, "rope_parameters": fields}
        if self.partial_rotary_factor and self.rope_type != "proportional":
            config["partial_rotary_factor"] = self.partial_rotary_factor
        if self.rope_type != "default":
            config["rope_scaling"] = fields
        return config

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        for name in _REQUIRED_FIELDS[self.rope_type]:
            if getattr(self, name) is None:
                raise ValueError(f"RoPE of type {self.rope_type} needs {name}")
        return self

    def table(self, dim: int, positions: Tensor) -> Tensor:
        """[positions, rotary] fp32 on the CPU: cosines, then sines, for a head of size `dim`."""
        # fp32 angles match transformers'. The fp64 cosine rounds alike however it is vectorised.
        angles = (positions.cpu().float()[:, None] * self.frequencies(dim)).double()
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self._amplitude()).float()

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position for each pair of dimensions: transformers' `inv_freq`."""
        # A partial factor narrows RoPE to a head's first dimensions.
        rotary_dim = int(head_dim * (self.partial_rotary_factor or 1))
        if self.rope_type == "proportional":
            # This type instead keeps the whole head's pairs and frequencies, and stops the slowest.
            unscaled = self._unscaled_frequencies(head_dim)
            rotates = torch.arange(len(unscaled)) < rotary_dim // 2
            return torch.where(rotates, unscaled, 0.0) / (self.factor or 1)

        unscaled = self._unscaled_frequencies(rotary_dim)
        if self.rope_type == "default":
            return unscaled
        assert self.factor
        slowed = unscaled / self.factor
        if self.rope_type == "linear":
            return slowed
        # llama3 and YaRN slow the pairs that turn rarely within the original context, and keep the
        # fast ones. Their ramps go from 0 for a slowed pair to 1 for a kept one.
        if self.rope_type == "llama3":
            ramp = self._llama3_ramp(unscaled)
        else:
            ramp = self._yarn_ramp(rotary_dim, num_pairs=len(unscaled))
        return torch.lerp(slowed, unscaled, ramp.clamp(0, 1))

    def _unscaled_frequencies(self, dim: int) -> Tensor:
        return 1 / self.rope_theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)

    def _llama3_ramp(self, frequencies: Tensor) -> Tensor:
        assert self.original_max_position_embeddings
        assert self.low_freq_factor and self.high_freq_factor
        turns = self.original_max_position_embeddings * frequencies / math.tau
        return (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)

    def _yarn_ramp(self, dim: int, num_pairs: int) -> Tensor:
        def pair_that_makes(turns: float) -> float:
            """The index of the pair that turns this many times within the original context."""
            context = self.original_max_position_embeddings
            assert context
            return dim / 2 * math.log(context / (math.tau * turns), self.rope_theta)

        fast = pair_that_makes(self.beta_fast or 32)
        slow = pair_that_makes(self.beta_slow or 1)
        if self.truncate is not False:
            fast = math.floor(fast)
            slow = math.ceil(slow)
        fast = max(fast, 0)
        slow = min(slow, dim - 1)
        return 1 - (torch.arange(num_pairs) - fast) / (slow - fast or 1e-3)

    def _amplitude(self) -> float:
        """What the cosines and sines are scaled by: YaRN's attention factor."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


def _normalized(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A config's nested RoPE settings under the field names of `Rope`."""
    fields = dict(parameters)
    fields.pop("finetuned", None)  # a note in early YaRN configs
    if "type" in fields:
        fields.setdefault("rope_type", fields.pop("type"))
    if fields.get("rope_type") == "mrope":
        fields["rope_type"] = "default"
    if "mrope_section" in fields or "mrope_interleaved" in fields:
        for key in _MROPE_KEYS:
            fields.pop(key, None)
    return fields
