"""Gemma 4's assistant, for training and decoding alike.

Its layers have no keys or values, so the `Attend` that they call takes queries alone:
[T, heads * dim] in and out, for `Heads` with no KV heads whose `layer` is the index of a reading.
Every draft token has the root's position, and sees only the committed text before the root.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.kernels.operands import Attend, Heads
from foredraft.methods.gemma_assistant.config import AssistantConfig
from foredraft.methods.plain_tensors import PlainTensors
from foredraft.nn.layers import LayerShape, Linear, RMSNorm


class QueryAttention(nn.Module):
    """The two projections of an attention whose keys and values are another model's."""

    def __init__(self, config: AssistantConfig, reading_index: int) -> None:
        super().__init__()
        shape = config.shape
        reading = config.readings[reading_index]
        self.q_proj = Linear(shape.width, shape.heads * reading.head_dim)
        self.o_proj = Linear(shape.heads * reading.head_dim, shape.width)
        self.q_norm = RMSNorm(reading.head_dim, shape.eps)
        self.heads = Heads(
            layer=reading_index,
            queries=shape.heads,
            kv=0,
            dim=reading.head_dim,
            window=reading.window,
            q_norm=self.q_norm,
            scale=1.0,
        )

    def forward(self, x: Tensor, attend: Attend, norm: RMSNorm) -> Tensor:
        return self.o_proj(attend(self.heads, self.q_proj(x, norm)))


class GeluMLP(nn.Module):
    """A GeGLU MLP, which applies the norm before it."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        parts = {"gate_proj": shape.mlp_width, "up_proj": shape.mlp_width}
        self.gate_up = Linear(shape.width, parts)
        self.down_proj = Linear(shape.mlp_width, shape.width)

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        gate, up = self.gate_up(x, norm).chunk(2, dim=1)
        return self.down_proj(F.gelu(gate, approximate="tanh") * up)


class AssistantLayer(PlainTensors):
    """A Gemma layer: a norm on each side of both sublayers, and a scalar on its output."""

    def __init__(self, config: AssistantConfig, reading_index: int) -> None:
        super().__init__(layer_scalar=torch.ones(1))
        self.layer.requires_grad_(False)  # Gemma keeps it as a constant
        shape = config.shape
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.self_attn = QueryAttention(config, reading_index)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        self.pre_feedforward_layernorm = RMSNorm(shape.width, shape.eps)
        self.mlp = GeluMLP(shape)
        self.post_feedforward_layernorm = RMSNorm(shape.width, shape.eps)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(x, attend, self.input_layernorm))
        x = x + self.post_feedforward_layernorm(self.mlp(x, self.pre_feedforward_layernorm))
        return x * self.layer["layer_scalar"].to(x.dtype)


class ClusteredHead(PlainTensors):
    """A head that first ranks equal clusters of tokens, and then scores only the best clusters."""

    def __init__(self, config: AssistantConfig, num_clusters: int) -> None:
        super().__init__(weight=torch.empty(config.vocabulary, config.shape.width))
        self.centroids = Linear(config.shape.width, num_clusters)
        # Each cluster's token ids. They are no weights, so the checkpoint sets them.
        self.clusters: Tensor = nn.Buffer(
            torch.empty(num_clusters, 0, dtype=torch.long), persistent=False
        )
        self._top_clusters = config.top_clusters

    @property
    def weight(self) -> Tensor:
        return self.layer["weight"]

    def forward(self, states: Tensor) -> Tensor:
        """[..., H] -> every token's logit, as training scores them."""
        return F.linear(states, self.weight)

    def shortlist(self, states: Tensor) -> Tensor:
        """[..., H] -> [..., S]: the tokens of the best clusters."""
        return self.clusters[self.centroids(states).topk(self._top_clusters).indices].flatten(-2)

    def shortlisted_logits(self, states: Tensor) -> Tensor:
        """[T, H] -> [T, V], minus infinity off the shortlist. Only its rows are read."""
        tokens = self.shortlist(states)
        logits = states.new_full((len(states), len(self.weight)), -torch.inf)
        for row, state, own_tokens in zip(logits, states, tokens, strict=True):
            row[own_tokens] = F.embedding(own_tokens, self.weight).to(state.dtype) @ state
        return logits


class Assistant(nn.Module):
    """Narrow layers between two projections, and a head of their own width.

    The embedding is the target's, scaled as the target scales it.
    """

    def __init__(self, config: AssistantConfig) -> None:
        super().__init__()
        self.config = config
        shape = config.shape
        self.pre_projection = Linear(2 * config.target_width, shape.width)
        self.layers = nn.ModuleList(AssistantLayer(config, reading) for reading in config.layers)
        self.norm = RMSNorm(shape.width, shape.eps)
        self.post_projection = Linear(shape.width, config.target_width)
        self.lm_head: Linear | ClusteredHead
        if config.num_clusters:
            self.lm_head = ClusteredHead(config, config.num_clusters)
        else:
            self.lm_head = Linear(shape.width, config.vocabulary)

    def forward(self, attend: Attend, embeds: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """One draft step, from raw embeddings and states that both have the target's width.

        Returns the next step's states, of that width, and the head's input [T, H].
        """
        embeds = embeds * self.config.target_width**0.5
        x = self.pre_projection(torch.cat([embeds, states], dim=1))
        for layer in self.layers:
            x = layer(x, attend)
        head_input = self.norm(x)
        return self.post_projection(head_input), head_input
