"""Decoding with Mistral's EAGLE."""

import torch
from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.kernels.operands import Attend
from foredraft.methods.mistral_eagle.model import MistralEagle
from foredraft.methods.recurrent import RecurrentDrafter
from foredraft.nn.attention.latent import cache_latents
from foredraft.targets.interface import Target


class MistralEagleDrafter(RecurrentDrafter):
    """Drafts with a `MistralEagle` model, from the target's final hidden state."""

    def __init__(self, model: MistralEagle, target: Target) -> None:
        config = model.config
        kernels = target.kernels
        super().__init__([cache_latents(model, config.rope, kernels)], config.query_scaling)
        if kernels.fused:  # a graph would need Triton's attention, which has no latent form
            self.fixed = False
        self.aux_layers = ()
        self.vocabulary = torch.arange(target.spec.vocabulary).to(kernels.device, torch.int32)
        self._model = model
        self._target = target

    def _first_state(self, hidden_states: HiddenStates) -> Tensor:
        return hidden_states.final

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        outputs = self._model(attend, self._target.embed(ids), states)
        return outputs, outputs

    def _logits(self, head_inputs: Tensor) -> Tensor:
        return self._target.logits(head_inputs)
