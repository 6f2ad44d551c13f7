"""Mistral's EAGLE model, for training and decoding alike."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.nn.attention.latent import Latent, LatentAttention
from foredraft.nn.attention.query_scaling import QueryScaling
from foredraft.nn.layers import DecoderLayer, LayerShape, Linear, RMSNorm
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class MistralEagleConfig:
    """Its architecture. The `repr` is part of a drafter's fingerprint, so the names are fixed."""

    shape: LayerShape
    latent: Latent
    rope: Rope
    layers: int
    query_scaling: QueryScaling | None


class MistralEagle(nn.Module):
    """`fc` joins a token's embedding and the previous state, before ordinary decoder layers.

    The embedding and the head are the target's.
    """

    lm_head = None

    def __init__(self, config: MistralEagleConfig) -> None:
        super().__init__()
        self.config = config
        shape = config.shape
        self.fc = Linear(2 * shape.width, shape.width)
        self.layers = nn.ModuleList()
        for layer in range(config.layers):
            attention = LatentAttention(shape, config.latent, config.rope, layer, shape.width)
            self.layers.append(DecoderLayer(shape, layer, attention=attention))
        self.norm = RMSNorm(shape.width, shape.eps)

    def forward(self, attend: Attend, embeds: Tensor, states: Tensor) -> Tensor:
        """`embeds` and `states` [T, H] -> [T, H], which is the head's input and the next step's."""
        states = self.fc(torch.cat([embeds, states], dim=1))
        for layer in self.layers:
            states = layer(states, attend)
        return self.norm(states)
