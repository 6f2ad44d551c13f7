"""Mistral's own layout: the keys of its params.json, and the tensors of consolidated.safetensors.

A fine-tuned one has the same keys and tensors, under the file names that every drafter of ours has.
"""

from dataclasses import asdict
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.mistral_eagle.model import MistralEagle, MistralEagleConfig
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import TargetSpec
from foredraft.targets.source import TargetSource

# From Mistral's name for each module to ours. Those of a layer follow "layers.N.".
_NAMES = {
    "eagle_linear": "fc",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wq_a": "self_attn.q_a_proj",
    "attention.q_a_norm": "self_attn.q_a_layernorm",
    "attention.wq_b": "self_attn.q_b_proj",
    "attention.wkv_a_with_mqa": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_a_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_b": "self_attn.kv_b_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_TARGET_COPIES = ("tok_embeddings.weight", "output.weight")
_WEIGHT_SCALE = "qscale_weight"
_ACTIVATION_SCALE = "qscale_act"  # unused, since activations are not rounded here


class _Yarn(fields.Fields):
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    alpha: PositiveFloat = 1.0
    beta: PositiveFloat = 32.0
    apply_scale: bool = True


class _Params(fields.LatentFields):
    """The keys of params.json."""

    dim: PositiveInt
    hidden_dim: PositiveInt
    n_layers: int = Field(gt=0, le=64)
    n_heads: PositiveInt
    norm_eps: PositiveFloat
    vocab_size: PositiveInt
    rope_theta: PositiveFloat = 10000.0
    yarn: _Yarn | None = None
    llama_4_scaling: fields.QueryScalingFields | None = None
    # Variants that are not implemented.
    activation: Literal["silu"] = "silu"
    sliding_window: None = None
    dsa: None = None


def recognizes(files: DrafterFiles) -> bool:
    if not {"dim", "n_layers"} <= files.config.keys():
        return False
    return files.config_only or "eagle_linear.weight" in files.stored


def read(files: DrafterFiles, source: TargetSource) -> tuple[MistralEagleConfig, dict[str, Stored]]:
    """The config, and the tensors by our names."""
    if not files.config.get("kv_lora_rank"):
        raise files.refuse("a Mistral EAGLE without latent attention")
    if any(".experts." in name for name in files.stored):
        raise files.refuse("a Mistral EAGLE with a mixture of experts")
    with fields.reading(files.name):
        parsed = _Params.read(files.config)
        config = _config_of(parsed)
    spec = source.spec
    fields.check_sizes(
        files.name,
        spec,
        width=(parsed.dim, spec.end_widths[1]),
        embedding_width=(parsed.dim, spec.end_widths[0]),
        vocabulary=(parsed.vocab_size, spec.vocabulary),
    )
    with torch.device("meta"):
        model = MistralEagle(config)
    return config, files.checked(model, _by_our_names(files))


def _config_of(parsed: _Params) -> MistralEagleConfig:
    latent = parsed.latent
    heads = parsed.n_heads
    return MistralEagleConfig(
        shape=LayerShape(parsed.dim, parsed.hidden_dim, heads, heads, latent.dim, parsed.norm_eps),
        latent=latent,
        rope=_rope_of(parsed),
        layers=parsed.n_layers,
        query_scaling=parsed.llama_4_scaling.scaling if parsed.llama_4_scaling else None,
    )


def _rope_of(parsed: _Params) -> Rope:
    yarn = parsed.yarn
    if yarn is None:
        return Rope(rope_theta=parsed.rope_theta)
    return Rope(
        rope_type="yarn",
        rope_theta=parsed.rope_theta,
        factor=yarn.factor,
        original_max_position_embeddings=yarn.original_max_position_embeddings,
        beta_fast=yarn.beta,
        beta_slow=yarn.alpha,
        attention_factor=1.0,  # YaRN's temperature is on the whole score, or else nowhere
        mscale_all_dim=1.0 if yarn.apply_scale else None,
    )


def _by_our_names(files: DrafterFiles) -> dict[str, Stored]:
    stored = {}
    for name, tensor in files.stored.items():
        if name in _TARGET_COPIES:
            files.assume(f"its {name} is taken to be the target's")
        elif not name.endswith((_WEIGHT_SCALE, _ACTIVATION_SCALE)):
            scales = files.stored.get(name.removesuffix("weight") + _WEIGHT_SCALE)
            stored[_renamed(name, _NAMES)] = _widened(files, tensor, scales) if scales else tensor
    return stored


def _widened(files: DrafterFiles, matrix: Stored, scales: Stored) -> Stored:
    """An FP8 matrix in bfloat16. It has one scale, or one for each of some equal blocks."""
    factors = scales.read() if scales.shape else scales.read(...)  # type: ignore[arg-type]
    factors = torch.atleast_2d(factors.float())
    counts = factors.shape  # of the blocks, down and across
    is_tiled = len(matrix.shape) == len(counts) == 2 and (len(scales.shape) == 2 or counts[1] == 1)
    if not is_tiled or matrix.shape[0] % counts[0] or matrix.shape[1] % counts[1]:
        raise ForedraftError(
            f"drafter {files.name} has a {scales.name} that does not tile its matrix; "
            "use its FP8 or bfloat16 checkpoint"
        )

    def make() -> Tensor:
        blocks = matrix.read().float().view(counts[0], -1, counts[1], matrix.shape[1] // counts[1])
        return (blocks * factors[:, None, :, None]).view(matrix.shape).bfloat16()

    return Stored(matrix.file, matrix.name, matrix.shape, torch.bfloat16, make)


def _renamed(name: str, names: dict[str, str]) -> str:
    for old, new in names.items():
        if name == f"{old}.weight" or name.endswith(f".{old}.weight"):
            return name.removesuffix(f"{old}.weight") + f"{new}.weight"
    return name


def write(
    config: MistralEagleConfig, tensors: dict[str, Tensor], spec: TargetSpec
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors."""
    shape = config.shape
    rope = config.rope
    params: dict[str, Any] = {
        "dim": shape.width,
        "hidden_dim": shape.mlp_width,
        "n_layers": config.layers,
        "n_heads": shape.heads,
        "norm_eps": shape.eps,
        "vocab_size": spec.vocabulary,
        "rope_theta": rope.rope_theta,
        **asdict(config.latent),
    }
    if rope.rope_type == "yarn":
        params["yarn"] = {
            "factor": rope.factor,
            "original_max_position_embeddings": rope.original_max_position_embeddings,
            "alpha": rope.beta_slow,
            "beta": rope.beta_fast,
            "apply_scale": bool(rope.mscale_all_dim),
        }
    if config.query_scaling:
        params["llama_4_scaling"] = config.query_scaling._asdict()
    mistral_names = {ours: theirs for theirs, ours in _NAMES.items()}
    return params, {_renamed(name, mistral_names): tensor for name, tensor in tensors.items()}
