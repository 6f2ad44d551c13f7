"""Medusa's heads, for training and decoding alike."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.methods.medusa.config import MedusaConfig
from foredraft.nn.layers import Linear


class ResidualBlocks(nn.Module):
    """The part of one head that comes before its projection to the vocabulary."""

    def __init__(self, config: MedusaConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            Linear(config.width, config.width, config.bias) for _ in range(config.blocks)
        )

    def forward(self, states: Tensor) -> Tensor:
        for layer in self.layers:
            states = states + F.silu(layer(states))
        return states


class Medusa(nn.Module):
    """From the target's final hidden state at position t, head i drafts token t + i + 2."""

    def __init__(self, config: MedusaConfig) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(ResidualBlocks(config) for _ in range(config.heads))
        self.lm_heads = nn.ModuleList(
            Linear(config.width, config.draft_vocabulary) for _ in range(config.heads)
        )

    def forward(self, final_states: Tensor) -> Tensor:
        """[T, H] -> [heads, T, H]"""
        return torch.stack([blocks(final_states) for blocks in self.blocks])

    def logits(self, states: Tensor) -> Tensor:
        """[K, T, H] -> [K, T, Vd], for the first K heads."""
        pairs = zip(self.lm_heads, states, strict=False)
        return torch.stack([head(head_states) for head, head_states in pairs])
