"""Decoding with EAGLE-3."""

import torch
from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.kernels.operands import Attend
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.recurrent import RecurrentDrafter
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.interface import Target


class Eagle3Drafter(RecurrentDrafter):
    def __init__(self, model: Eagle3, vocabulary: Tensor, target: Target) -> None:
        config, kernels = model.config, target.kernels
        sizes = config.layers, config.shape.kv_heads, config.shape.head_dim
        super().__init__(PagedKVCache(kernels, *sizes, config.head_rope))
        self.aux_layers, self.vocabulary = config.taps, vocabulary.to(kernels.device, torch.int32)
        self._model, self._embed = model, model.embedding(target.embed)
        # These two variants rearrange tensors in PyTorch, which a recording cannot hold.
        plain = not (config.latent or config.eh_proj_before_attn)
        self._stack = kernels.compile(model) if plain else model

    def _first_state(self, features: HiddenStates) -> Tensor:
        return self._model.mix(features.aux_states)

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        return self._stack(attend, self._embed(ids), states)

    def _logits(self, normed: Tensor) -> Tensor:
        return self._model.lm_head(normed)
