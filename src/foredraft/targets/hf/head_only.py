"""The head-only target: an embedding, final norm and head, read straight from their shards.

They are put into the HF model's skeleton. No decoder layer is fetched or allocated.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import Stored, open_weights
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.embedding_and_head import HFEmbeddingAndHead
from foredraft.targets.hf.from_gguf import assign_weights
from foredraft.targets.hf.loading import compute_in_fp32, key_renamer
from foredraft.targets.hf.parts import Parts, find_parts
from foredraft.targets.interface import TargetSpec, UnsupportedModel
from foredraft.targets.quiet import summary

# By (module, parameter name). The entries of a tied matrix are one tensor.
_Weights = dict[tuple[nn.Module, str], Tensor]


class _DecoderOutput(tuple[Tensor]):
    """Stands in for a decoder's `ModelOutput`. Every field is None but `last_hidden_state`."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def load_embedding_and_head(
    config: ModelConfig,
    spec: TargetSpec,
    source: str,
    dtype: torch.dtype | None,
    kernels_for: Callable[[torch.dtype], Kernels],
) -> HFEmbeddingAndHead:
    """Load from the folder or hub id `source`. With no `dtype`, the embedding's is kept."""
    model = config.skeleton()
    parts = find_parts(model)
    weights = _read_weights(model, parts, spec.name, source)
    if dtype is None:
        dtype = weights[parts.embedding, "weight"].dtype
    kernels = kernels_for(dtype)
    _assign_weights(weights, kernels.device, dtype)
    return _wrap(model, parts, spec, kernels, dtype)


def load_gguf_embedding_and_head(
    config: ModelConfig,
    spec: TargetSpec,
    stored: Mapping[str, Stored],
    dtype: torch.dtype,
    kernels: Kernels,
) -> HFEmbeddingAndHead:
    """Load from a GGUF file's tensors. Quantised ones stay so, where the kernels allow."""
    model = config.skeleton()
    parts = find_parts(model)
    prefixes = _prefixes(model, parts)
    wanted = {name: tensor for name, tensor in stored.items() if name.startswith(prefixes)}
    assign_weights(model, wanted, kernels)
    return _wrap(model, parts, spec, kernels, dtype)


def _wrap(
    model: Any, parts: Parts, spec: TargetSpec, kernels: Kernels, dtype: torch.dtype
) -> HFEmbeddingAndHead:
    """The head-only target on a skeleton in which those parts have their weights."""
    if kernels.device.type == "cpu":
        compute_in_fp32(model, kernels)

    reference_logits = partial(_logits_without_layers, model, parts, kernels, spec.shape.width)
    try:
        with torch.no_grad():
            loaded = HFEmbeddingAndHead(spec, parts, kernels, dtype, reference_logits)
        if parts.norm is not None and not loaded.norm_feeds_head:
            raise UnsupportedModel("more than a scale lies between its final norm and its head")
    except Exception as error:  # each op fails in its own way on a weight that is not loaded
        raise ForedraftError(
            f"the head of {spec.name} does not run without its other weights ({summary(error)}); "
            "load the whole model"
        ) from None
    return loaded


def _logits_without_layers(
    model: Any, parts: Parts, kernels: Kernels, width: int, tokens: list[int]
) -> Tensor:
    """[T, V] from the model's own code from the final norm on, with made-up hidden states."""
    states = torch.arange(len(tokens) * width).sin().view(1, len(tokens), width)
    states = kernels.place(states)
    if parts.norm:
        states = parts.norm(states)
    output = _DecoderOutput([states])
    for body in (parts.decoder, model.base_model):
        if body is not model:
            body.forward = lambda *_, **__: output
    ids = torch.tensor([tokens], device=kernels.device)
    return model(input_ids=ids, return_dict=True).logits[0]


def _assign_weights(weights: _Weights, device: torch.device, dtype: torch.dtype) -> None:
    parameters: dict[int, nn.Parameter] = {}  # by the tensor's id, so that tied weights stay tied
    for (module, name), tensor in weights.items():
        if id(tensor) not in parameters:
            parameters[id(tensor)] = nn.Parameter(tensor.to(device, dtype), requires_grad=False)
        setattr(module, name, parameters[id(tensor)])


def _wanted_modules(parts: Parts) -> list[nn.Module]:
    return [part for part in (parts.embedding, parts.norm, parts.head) if part is not None]


def _prefixes(model: Any, parts: Parts) -> tuple[str, ...]:
    """What the names of those modules' parameters start with."""
    paths = {module: path for path, module in model.named_modules()}
    return tuple(f"{paths[part]}." for part in _wanted_modules(parts))


def _read_weights(model: Any, parts: Parts, name: str, source: str) -> _Weights:
    """Read the parameters of the embedding, final norm and head, fetching only their shards."""
    paths = {module: path for path, module in model.named_modules()}
    prefixes = _prefixes(model, parts)
    rename = key_renamer(model)
    found = open_weights(source, "target", lambda key: rename(key).startswith(prefixes))
    stored = {rename(key): tensor for key, tensor in found.items()}

    read = cache(Stored.read)  # one copy of a tied matrix
    modules = [module for part in _wanted_modules(parts) for module in part.modules()]
    weights: _Weights = {}
    for module in modules:
        for parameter_name, parameter in module.named_parameters(recurse=False):
            key = f"{paths[module]}.{parameter_name}"
            saved = stored.get(key) or _find_tied(model, parameter, stored)
            if saved is None:
                raise ForedraftError(f"target {name} lacks the tensor {key}; restore its weights")
            if saved.shape != parameter.shape or saved.dtype is None:
                raise ForedraftError(
                    f"target {name} has {saved.name} quantised or misshapen; "
                    "use a checkpoint that keeps it in bf16, fp16 or fp32"
                )
            weights[module, parameter_name] = read(saved)
    return weights


def _find_tied(model: Any, parameter: nn.Parameter, stored: dict[str, Stored]) -> Stored | None:
    """The parameter under any of its names. As in transformers, a tied one may have either."""
    for key, candidate in model.named_parameters(remove_duplicate=False):
        if candidate is parameter and key in stored:
            return stored[key]
    return None
