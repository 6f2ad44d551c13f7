"""The EAGLE-3 model, for training and decoding alike."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.nn.attention.batched import BatchedAttend, Inputs
from foredraft.nn.attention.latent import LatentAttention
from foredraft.nn.attention.query_scaling import with_scaled_queries
from foredraft.nn.layers import MLP, Attention, DecoderLayer, Linear, RMSNorm, norm_and_join


def _make_attention(config: Eagle3Config, layer: int, input_width: int) -> nn.Module:
    if config.latent:
        return LatentAttention(config.shape, config.latent, config.rope, layer, input_width)
    return Attention(config.shape, layer, config.windows[layer], input_width)


def _make_layer(config: Eagle3Config, layer: int) -> nn.Module:
    if layer == 0 and not config.eh_proj_before_attn:
        return FirstLayer(config)
    attention = _make_attention(config, layer, config.shape.width)
    return DecoderLayer(config.shape, layer, attention=attention)


class FirstLayer(nn.Module):
    """A decoder layer whose attention reads a token's embedding and a state, concatenated.

    Only the state goes along the residual path.
    """

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        shape = config.shape
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.self_attn = _make_attention(config, layer=0, input_width=2 * shape.width)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        self.mlp = MLP(shape)
        self.norm_before_residual = config.norm_before_residual

    def forward(self, embeds: Tensor, state: Tensor, attend: Attend, keep: Tensor | None) -> Tensor:
        """`embeds` and `state` are [T, H]. Given `keep`, the MLP runs only at those indices."""
        joined = norm_and_join((embeds, self.input_layernorm), (state, self.hidden_norm))
        residual = self.hidden_norm(state) if self.norm_before_residual else state
        hidden = self.self_attn(joined, attend, None, residual)  # [T, 2H] -> [T, H]
        if keep is not None:
            hidden = hidden[keep]
        return self.mlp(hidden, self.post_attention_layernorm)


class Eagle3(nn.Module):
    """The EAGLE-3 drafter: `fc`, which mixes the aux hidden states, decoder layers and a head.

    It takes embeddings rather than ids, so a caller may pass any, such as an image's. Its modules
    have the names that checkpoints give them.
    """

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = config
        width = config.shape.width
        eps = config.shape.eps
        aux_width = len(config.taps) * config.target_width
        self.embed_tokens = Linear(width, config.vocabulary) if config.own_embedding else None
        self.fc_norm = nn.ModuleList()
        if config.fc_norm:
            self.fc_norm.extend(RMSNorm(config.target_width, eps) for _ in config.taps)
        self.input_norm = RMSNorm(aux_width, eps) if config.norm_before_fc else None
        self.fc = Linear(aux_width, width)
        if config.eh_proj_before_attn:
            self.enorm = RMSNorm(width, eps)
            self.eh_proj = Linear(2 * width, width)
        self.layers = nn.ModuleList(_make_layer(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(width, eps)
        self.lm_head = Linear(width, config.draft_vocabulary)

    def embedding(self, target_embed: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The function from ids to embeddings: this drafter's own, or else the target's."""
        table = self.embed_tokens
        if table is None:
            return target_embed
        last_id = self.config.vocabulary - 1  # an image's placeholder id may lie past it
        return lambda ids: table.rows(ids.clamp(max=last_id))

    def batched(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Run a padded batch with no KV cache, for logits [B, T, Vd] and states [B, T, H].

        The drafter must have its own embedding.
        """
        assert self.embed_tokens is not None
        embeds = self.embed_tokens.rows(inputs.ids) if inputs.embeds is None else inputs.embeds
        aux_states = inputs.aux_states
        states = self.mix(aux_states.flatten(0, 1)).unflatten(0, aux_states.shape[:2])
        if inputs.drafted is not None:
            states = torch.cat([states, inputs.drafted], dim=1)
        attend = with_scaled_queries(
            BatchedAttend(self.config.head_rope, inputs.real),
            self.config.query_scaling,
            positions=(inputs.real.long().cumsum(1) - 1).clamp(min=0).flatten(),
        )
        states, head_inputs = self(attend, embeds.flatten(0, 1), states.flatten(0, 1))
        logits = self.lm_head(head_inputs)
        batch_shape = inputs.real.shape
        return logits.unflatten(0, batch_shape), states.unflatten(0, batch_shape)

    def mix(self, aux_states: Tensor) -> Tensor:
        """Project the target's aux hidden states [T, aux layers * H] to an input state [T, H].

        The drafter's own states, which deeper steps read, do not go through this.
        """
        if not self.config.fc_norm:
            return self.fc(aux_states, self.input_norm)
        if self.input_norm is not None:
            aux_states = self.input_norm(aux_states)
        by_layer = aux_states.chunk(len(self.fc_norm), dim=1)
        with_norms = zip(by_layer, self.fc_norm, strict=True)
        return self.fc(norm_and_join(*with_norms))  # type: ignore[arg-type]

    def forward(
        self, attend: Attend, embeds: Tensor, state: Tensor, keep: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One draft step, from the embedding of token t+1 and the state at t, both [T, H].

        Returns the state for the next step and the head's input, both [T, H]. Given the indices
        `keep`, both are for those tokens alone.
        """
        # A `FirstLayer` takes two tensors, and an ordinary decoder layer takes one.
        inputs: tuple[Tensor, ...] = (embeds, state)
        if self.config.eh_proj_before_attn:
            joined = torch.cat([self.enorm(embeds), state], dim=1)
            inputs = (self.eh_proj(joined),)
        *earlier_layers, last_layer = self.layers
        for layer in earlier_layers:
            inputs = (layer(*inputs, attend, None),)
        hidden = last_layer(*inputs, attend, keep)
        head_input = self.norm(hidden)
        next_state = head_input if self.config.norm_output else hidden
        return next_state, head_input
