"""A target's ends, read straight from its shards. No decoder layer is fetched or allocated."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.weights import Stored, open_weights
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.embedding_and_head import HFEmbeddingAndHead
from foredraft.targets.hf.loading import compute_in_fp32, renaming
from foredraft.targets.hf.parts import Parts, find_parts
from foredraft.targets.interface import TargetSpec, UnsupportedModel
from foredraft.targets.quiet import summary


class _Output(tuple[Tensor]):
    """A decoder's output with nothing but its last state."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def load_embedding_and_head(
    config: ModelConfig,
    spec: TargetSpec,
    source: str,
    dtype: torch.dtype | None,
    kernels_for: Callable[[torch.dtype], Kernels],
) -> HFEmbeddingAndHead:
    model = config.skeleton()
    parts = find_parts(model)
    tensors = _read(model, parts, spec.name, source)
    dtype = dtype or tensors[parts.embedding, "weight"].dtype
    kernels = kernels_for(dtype)
    placed: dict[int, nn.Parameter] = {}
    for (module, name), tensor in tensors.items():
        if id(tensor) not in placed:
            placed[id(tensor)] = nn.Parameter(tensor.to(kernels.device, dtype), requires_grad=False)
        setattr(module, name, placed[id(tensor)])
    if kernels.device.type == "cpu":
        compute_in_fp32(model, kernels)

    def run(tokens: list[int]) -> Tensor:
        """The model's own code from the final norm on."""
        states = torch.arange(len(tokens) * spec.shape.width).sin().view(1, len(tokens), -1)
        states = kernels.place(states)
        output = _Output([parts.norm(states) if parts.norm else states])
        for body in {parts.decoder, model.base_model} - {model}:
            body.forward = lambda *_, **__: output
        ids = torch.tensor([tokens], device=kernels.device)
        return model(input_ids=ids, return_dict=True).logits[0]

    try:
        with torch.no_grad():
            ends = HFEmbeddingAndHead(spec, parts, kernels, dtype, run)
        if parts.norm is not None and not ends.norms_last:
            raise UnsupportedModel("more than a scale lies between its final norm and its head")
    except Exception as error:  # a weight that is still on the meta device, whatever the op
        raise ForedraftError(
            f"the head of {spec.name} does not run without its other weights ({summary(error)}); "
            "load the whole model"
        ) from None
    return ends


def _read(model: Any, parts: Parts, name: str, source: str) -> dict[tuple[nn.Module, str], Tensor]:
    paths = {module: path for path, module in model.named_modules()}
    ends = [end for end in (parts.embedding, parts.norm, parts.head) if end is not None]
    ours = renaming(model)
    owners = tuple(f"{paths[end]}." for end in ends)
    found = open_weights(source, "target", lambda key: ours(key).startswith(owners))
    stored = {ours(key): tensor for key, tensor in found.items()}

    read = cache(Stored.read)  # one copy of a tied matrix
    tensors: dict[tuple[nn.Module, str], Tensor] = {}
    for module in (module for end in ends for module in end.modules()):
        for kind, parameter in module.named_parameters(recurse=False):
            key = f"{paths[module]}.{kind}"
            # As in transformers, a tied matrix may be saved under either name.
            names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is parameter]
            saved = stored.get(key) or next(filter(None, map(stored.get, names)), None)
            if saved is None:
                raise ForedraftError(f"target {name} lacks the tensor {key}; restore its weights")
            if saved.shape != parameter.shape or saved.dtype is None:
                raise ForedraftError(
                    f"target {name} has {saved.name} quantised or misshapen; "
                    "use a checkpoint that keeps it in bf16, fp16 or fp32"
                )
            tensors[module, kind] = read(saved)
    return tensors
