"""The EAGLE-3 network, for training and decoding alike."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.nn.attention.batched import BatchedAttend, Inputs
from foredraft.nn.attention.latent import LatentAttention
from foredraft.nn.layers import MLP, Attention, DecoderLayer, Linear, RMSNorm, norm_and_join


def _attention(config: Eagle3Config, layer: int, inputs: int) -> nn.Module:
    if config.latent:
        return LatentAttention(config.shape, config.latent, config.rope, layer, inputs)
    return Attention(config.shape, layer, config.windows[layer], inputs)


class FirstLayer(nn.Module):
    """Attends from the embedding and the state side by side. Only the state is carried on."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        shape = config.shape
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.self_attn = _attention(config, layer=0, inputs=2 * shape.width)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        self.mlp = MLP(shape)
        self.norm_before_residual = config.norm_before_residual

    def forward(self, embeds: Tensor, state: Tensor, attend: Attend, rows: Tensor | None) -> Tensor:
        both = norm_and_join((embeds, self.input_layernorm), (state, self.hidden_norm))
        residual = self.hidden_norm(state) if self.norm_before_residual else state
        x = self.self_attn(both, attend, None, residual)
        return self.mlp(x if rows is None else x[rows], self.post_attention_layernorm)


class Eagle3(nn.Module):
    """It takes embeddings rather than ids, so a caller may pass any, such as an image's."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = config
        shape, width, eps = config.shape, config.shape.width, config.shape.eps
        tap, joined = config.target_width, len(config.taps) * config.target_width
        self.embed_tokens = Linear(width, config.vocabulary) if config.own_embedding else None
        self.fc_norm = nn.ModuleList(RMSNorm(tap, eps) for _ in config.taps if config.fc_norm)
        self.input_norm = RMSNorm(joined, eps) if config.norm_before_fc else None
        self.fc = Linear(joined, width)
        if config.eh_proj_before_attn:
            self.enorm, self.eh_proj = RMSNorm(width, eps), Linear(2 * width, width)
        self.layers = nn.ModuleList(
            DecoderLayer(shape, layer, attention=_attention(config, layer, width))
            if layer or config.eh_proj_before_attn
            else FirstLayer(config)
            for layer in range(config.layers)
        )
        self.norm = RMSNorm(width, eps)
        self.lm_head = Linear(width, config.draft_vocabulary)

    def embedding(self, targets: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The target's, unless this drafter has its own."""
        own, last = self.embed_tokens, self.config.vocabulary - 1
        # An image's placeholder may lie past the table.
        return targets if own is None else lambda ids: own.rows(ids.clamp(max=last))

    def batched(self, given: Inputs) -> tuple[Tensor, Tensor]:
        """Logits [B, T, Vd] and states [B, T, H]. It needs its own embedding."""
        assert self.embed_tokens is not None
        aux_states, real, drafted = given.aux_states, given.real, given.drafted
        embeds = self.embed_tokens.rows(given.ids) if given.embeds is None else given.embeds
        states = self.mix(aux_states.flatten(0, 1)).unflatten(0, aux_states.shape[:2])
        states = states if drafted is None else torch.cat([states, drafted], dim=1)
        attend = BatchedAttend(self.config.head_rope, real)
        states, normed = self(attend, embeds.flatten(0, 1), states.flatten(0, 1))
        return self.lm_head(normed).unflatten(0, real.shape), states.unflatten(0, real.shape)

    def mix(self, aux_states: Tensor) -> Tensor:
        """The target's taps [T, taps * H] -> a state [T, H]. Fed-back states skip this."""
        if not self.config.fc_norm:
            return self.fc(aux_states, self.input_norm)
        aux_states = aux_states if self.input_norm is None else self.input_norm(aux_states)
        parts = aux_states.chunk(len(self.fc_norm), dim=1)
        return self.fc(norm_and_join(*zip(parts, self.fc_norm, strict=True)))  # type: ignore[arg-type]

    def forward(
        self, attend: Attend, embeds: Tensor, state: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """From token t+1 and the state at t: the state for the next step, and the head's input.

        Given `rows`, both are for those alone.
        """
        inputs: tuple[Tensor, ...] = embeds, state
        if self.config.eh_proj_before_attn:
            inputs = (self.eh_proj(torch.cat([self.enorm(embeds), state], dim=1)),)
        *earlier, last = self.layers
        for layer in earlier:
            inputs = (layer(*inputs, attend, None),)
        x = last(*inputs, attend, rows)
        normed = self.norm(x)
        return normed if self.config.norm_output else x, normed
