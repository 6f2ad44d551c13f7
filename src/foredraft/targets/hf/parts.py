"""Finding a transformers model's parts by its structure, whatever their names."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from foredraft.targets.interface import UnsupportedModel

_FINAL_NORMS = (
    *("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm"),
    *("layer_norm", "embedding_norm", "ln_out", "out_norm"),
)


@dataclass(frozen=True)
class Parts:
    decoder: nn.Module
    layers: nn.ModuleList
    embedding: Any
    norm: nn.Module | None
    head: Any


def find_parts(model: Any) -> Parts:
    try:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        embedding = head = None
    if not all(hasattr(end, "weight") for end in (embedding, head)):
        raise UnsupportedModel("it has no single token embedding and head")

    # The text decoder is the nearest holder of both the embedding and a list of layers.
    path = next(name for name, module in model.named_modules() if module is embedding)
    while path:
        path = path.rpartition(".")[0]
        decoder = model.get_submodule(path)
        stacks = [
            (sum(p.numel() for p in child.parameters()), child, parent)
            for name, parent in decoder.named_modules()
            if not re.search("vision|visual|image|audio", name)
            for child in parent.children()
            if isinstance(child, nn.ModuleList) and any(list(each.children()) for each in child)
        ]
        if stacks:
            _, layers, parent = max(stacks, key=lambda stack: stack[0])
            near = dict(decoder.named_children()) | dict(parent.named_children())
            norm = next((near[name] for name in _FINAL_NORMS if name in near), None)
            return Parts(decoder, layers, embedding, norm, head)
    raise UnsupportedModel("it has no list of decoder layers")
