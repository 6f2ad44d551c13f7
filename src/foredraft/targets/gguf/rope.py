"""A GGUF file's RoPE settings as transformers' `rope_parameters`."""

import math
from typing import Any

import torch

from foredraft.nn.rope import Rope
from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.gguf.tensors import read_values

_DEFAULT_THETA = 10000.0
# Llama 3's scaling is stored as a divisor for each frequency. These are the settings that its
# models have, and the original contexts that are tried with them.
_LLAMA3_RAMP = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXTS = [1 << power for power in (13, *range(4, 21))]
_DIVISOR_TOLERANCE = 1e-4  # relative: they were computed in fp32
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


def read_theta(file: GgufFile, key: str = "freq_base") -> float:
    theta = file.get(f"{{arch}}.rope.{key}", float) or _DEFAULT_THETA
    if theta <= 1:
        raise damaged(file.path, f"its RoPE has the base {theta:g}")
    return theta


def read_rope(file: GgufFile, head_dim: int) -> dict[str, Any]:
    theta = read_theta(file)
    rotated = file.get("{arch}.rope.dimension_count", int) or head_dim
    if not 0 < rotated <= head_dim or rotated % 2:
        raise damaged(file.path, f"its RoPE turns {rotated} of a head's {head_dim} values")
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if rotated < head_dim:
        parameters["partial_rotary_factor"] = rotated / head_dim

    if "rope_factors_long.weight" in file.tensors:
        return parameters | _longrope(file, rotated)
    if file.get("{arch}.rope.scaling.attn_factor", float) not in (None, 1):
        raise file.refusal("scales its RoPE's amplitude, which is not supported")
    scaling = _stated_scaling(file)
    if "rope_freqs.weight" in file.tensors:
        if scaling:
            raise file.refusal("scales its RoPE in two ways at once")
        scaling = _llama3(file, theta, rotated)
    return parameters | scaling


def read_proportional_rope(file: GgufFile, head_dim: int) -> dict[str, Any]:
    """Gemma 4's, in which the slowest pairs do not turn. The file gives those a huge divisor."""
    divisors = _divisors(file, "rope_freqs.weight", head_dim)
    return {
        "rope_type": "proportional",
        "rope_theta": read_theta(file),
        "partial_rotary_factor": int((divisors == 1).sum()) / len(divisors),
    }


def _stated_scaling(file: GgufFile) -> dict[str, Any]:
    kind = file.get("{arch}.rope.scaling.type", str) or "linear"
    factor = file.get("{arch}.rope.scaling.factor", float)
    factor = factor or file.get("{arch}.rope.scale_linear", float)  # its older name
    if kind not in ("none", "linear", "yarn"):
        raise file.refusal(f"has the RoPE scaling {kind!r:.40}, which is not supported")
    if kind == "none" or not factor or factor == 1:
        return {}
    if factor < 0:
        raise damaged(file.path, f"its RoPE is scaled by {factor:g}")
    scaling: dict[str, Any] = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = _original_context(file)
        for key, name in _YARN_KEYS.items():
            if value := file.get(f"{{arch}}.rope.scaling.{key}", float):
                scaling[name] = value
        if (truncate := file.get("{arch}.rope.scaling.yarn_truncate", bool)) is not None:
            scaling["truncate"] = truncate
    return scaling


def _original_context(file: GgufFile) -> int:
    stated = file.get("{arch}.rope.scaling.original_context_length", int)
    return stated or file.require("{arch}.context_length", int)


def _longrope(file: GgufFile, rotated: int) -> dict[str, Any]:
    scaling = {
        "rope_type": "longrope",
        "long_factor": _divisors(file, "rope_factors_long.weight", rotated).tolist(),
        "short_factor": _divisors(file, "rope_factors_short.weight", rotated).tolist(),
        "original_max_position_embeddings": _original_context(file),
    }
    if attention_factor := file.get("{arch}.rope.scaling.attn_factor", float):
        scaling["attention_factor"] = attention_factor
    return scaling


def _llama3(file: GgufFile, theta: float, rotated: int) -> dict[str, Any]:
    """The settings of Llama 3's scaling that give the file's divisors."""
    divisors = _divisors(file, "rope_freqs.weight", rotated)
    if bool((divisors == 1).all()):
        return {}
    expected = Rope(rope_theta=theta).frequencies(rotated) / divisors
    for context in _LLAMA3_CONTEXTS:
        scaling: dict[str, Any] = {
            "rope_type": "llama3",
            "factor": float(divisors.max()),
            "original_max_position_embeddings": context,
            **_LLAMA3_RAMP,
        }
        frequencies = Rope(rope_theta=theta, **scaling).frequencies(rotated)
        if torch.allclose(frequencies, expected, rtol=_DIVISOR_TOLERANCE, atol=0):
            return scaling
    raise file.refusal("has RoPE frequencies that are not Llama 3's, which is not supported")


def _divisors(file: GgufFile, name: str, rotated: int) -> torch.Tensor:
    """A tensor with a positive number for each pair of dimensions."""
    entry = file.tensors.get(name)
    if entry is None or entry.shape != (rotated // 2,):
        raise damaged(file.path, f"its {name} does not have {rotated // 2} values")
    divisors = read_values(entry).float()
    if not all(0 < divisor < math.inf for divisor in divisors.tolist()):
        raise damaged(file.path, f"its {name} is not all positive")
    return divisors
