"""Decoding with EAGLE-3."""

import torch
from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.kernels.operands import Attend
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.recurrent import RecurrentDrafter
from foredraft.nn.attention.latent import cache_latents
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.interface import Target
from foredraft.targets.native.decoder import NativeTarget


class Eagle3Drafter(RecurrentDrafter):
    """Drafts with an `Eagle3` model, which has a KV cache of its own."""

    def __init__(self, model: Eagle3, vocabulary: Tensor, target: Target) -> None:
        config = model.config
        kernels = target.kernels
        shape = config.shape
        # A graph on the Triton kernels needs their attention, whose tiles a latent is too wide for.
        has_triton_graphs = kernels.fused and isinstance(target, NativeTarget)
        cache: PagedKVCache
        if config.latent and not has_triton_graphs:
            cache = cache_latents(model, config.rope, kernels)
        else:
            cache = PagedKVCache(
                kernels, config.layers, shape.kv_heads, shape.head_dim, config.head_rope
            )
        super().__init__([cache], config.query_scaling)
        self.aux_layers = config.taps
        self.vocabulary = vocabulary.to(kernels.device, torch.int32)
        self._model = model
        self._embed = model.embedding(target.embed)
        # `kernels.compile` records only kernel calls. These two variants also rearrange tensors in
        # PyTorch, so they run uncompiled.
        can_compile = not config.latent and not config.eh_proj_before_attn
        self._forward = kernels.compile(model) if can_compile else model

    def _first_state(self, hidden_states: HiddenStates) -> Tensor:
        return self._model.mix(hidden_states.aux_states)

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        return self._forward(attend, self._embed(ids), states)

    def _logits(self, head_inputs: Tensor) -> Tensor:
        return self._model.lm_head(head_inputs)
