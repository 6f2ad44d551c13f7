"""Finding an HF model's parts by its structure, whatever their names."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from foredraft.targets.interface import UnsupportedModel

_FINAL_NORM_NAMES = (
    "norm",
    "ln_f",
    "norm_f",
    "final_norm",
    "final_layernorm",
    "final_layer_norm",
    "layer_norm",
    "embedding_norm",
    "ln_out",
    "out_norm",
)
_MEDIA_ENCODER = re.compile("vision|visual|image|audio")


@dataclass(frozen=True)
class Parts:
    """The modules of an HF model's text decoder."""

    decoder: nn.Module  # the smallest module that holds both the embedding and the layers
    layers: nn.ModuleList
    embedding: Any
    norm: nn.Module | None  # the final norm
    head: Any


def find_parts(model: Any) -> Parts:
    """Raises `UnsupportedModel` unless the model has one embedding, a list of layers and a head."""
    try:
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        embedding = head = None
    if not (hasattr(embedding, "weight") and hasattr(head, "weight")):
        raise UnsupportedModel("it has no single token embedding and head")

    # Climb from the embedding until a module also holds a list of layers.
    path = next(name for name, module in model.named_modules() if module is embedding)
    while path:
        path = path.rpartition(".")[0]
        decoder = model.get_submodule(path)
        layer_lists = _layer_lists(decoder)
        if layer_lists:
            layers, parent = max(layer_lists, key=lambda found: _num_parameters(found[0]))
            norm = _final_norm(decoder, parent)
            return Parts(decoder=decoder, layers=layers, embedding=embedding, norm=norm, head=head)
    raise UnsupportedModel("it has no list of decoder layers")


def _layer_lists(decoder: nn.Module) -> list[tuple[nn.ModuleList, nn.Module]]:
    """Each list of composite modules outside the image and audio encoders, with its parent."""
    found = []
    for name, parent in decoder.named_modules():
        if _MEDIA_ENCODER.search(name):
            continue
        for child in parent.children():
            if isinstance(child, nn.ModuleList) and any(list(item.children()) for item in child):
                found.append((child, parent))
    return found


def _num_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _final_norm(decoder: nn.Module, layers_parent: nn.Module) -> nn.Module | None:
    children = dict(decoder.named_children()) | dict(layers_parent.named_children())
    return next((children[name] for name in _FINAL_NORM_NAMES if name in children), None)
