"""Medusa's heads, for training and decoding alike. From row t, head i guesses token t+i+2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.methods.medusa.config import MedusaConfig
from foredraft.nn.layers import Linear


class Blocks(nn.Module):
    def __init__(self, config: MedusaConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            Linear(config.width, config.width, config.bias) for _ in range(config.blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + F.silu(layer(x))
        return x


class Medusa(nn.Module):
    def __init__(self, config: MedusaConfig) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Blocks(config) for _ in range(config.heads))
        self.lm_heads = nn.ModuleList(
            Linear(config.width, config.draft_vocabulary) for _ in range(config.heads)
        )

    def forward(self, final: Tensor) -> Tensor:
        """[T, H] -> [heads, T, H]"""
        return torch.stack([blocks(final) for blocks in self.blocks])

    def logits(self, states: Tensor) -> Tensor:
        """[K, T, H] -> [K, T, Vd], for the first K heads."""
        return torch.stack([head(x) for head, x in zip(self.lm_heads, states, strict=False)])
