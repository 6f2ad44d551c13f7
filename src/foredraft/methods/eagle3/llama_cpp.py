"""An EAGLE-3 drafter in llama.cpp's `eagle3` architecture."""

from torch import Tensor

from foredraft.methods.checkpoint import llama_cpp
from foredraft.methods.checkpoint.llama_cpp import GgufContents
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.targets.interface import TargetSpec

_NAMES = {"input_norm": "enc.output_norm"}
_ROTATED = ("blk.0.attn_q.weight", "blk.0.attn_k.weight")


def as_gguf(
    config: Eagle3Config, tensors: dict[str, Tensor], ids: Tensor, spec: TargetSpec
) -> GgufContents:
    """For a config that `engines.as_read_by` has passed. `ids` [Vd] is the draft vocabulary."""
    head_dim = config.shape.head_dim
    rope_settings, rope_tensors = llama_cpp.rope_contents(config.rope, head_dim)
    settings = {
        **llama_cpp.layer_settings(config.shape, config.layers, spec),
        **rope_settings,
        "target_layers": list(config.taps),
        "target_hidden_size": config.target_width,
        "norm_before_residual": config.norm_before_residual,
        "norm_before_fc": config.norm_before_fc,
    }
    tensors = llama_cpp.renamed(tensors, _NAMES)
    for name in _ROTATED:
        tensors[name] = _with_pairs_adjacent(tensors[name], head_dim)
    tensors |= rope_tensors | llama_cpp.vocabulary_tensors(ids, spec)
    return GgufContents("eagle3", settings, tensors)


def _with_pairs_adjacent(weight: Tensor, head_dim: int) -> Tensor:
    """We rotate dimension i of a head with i + dim / 2, and this architecture 2i with 2i + 1."""
    halves = weight.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)
