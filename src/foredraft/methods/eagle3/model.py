"""The EAGLE-3 network, for training and decoding alike."""

from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.methods.eagle3.config import Eagle3Config
from foredraft.nn.layers import MLP, Attention, DecoderLayer, Linear, RMSNorm, norm_and_join


class FirstLayer(nn.Module):
    """Attends from the embedding and the state side by side. Only the state is carried on."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        shape = config.shape
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.hidden_norm = RMSNorm(shape.width, shape.eps)
        self.self_attn = Attention(shape, layer=0, inputs=2 * shape.width)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        self.mlp = MLP(shape)
        self.norm_before_residual = config.norm_before_residual

    def forward(self, embeds: Tensor, state: Tensor, attend: Attend) -> Tensor:
        both = norm_and_join((embeds, self.input_layernorm), (state, self.hidden_norm))
        residual = self.hidden_norm(state) if self.norm_before_residual else state
        x = self.self_attn(both, attend, None, residual)
        return self.mlp(x, self.post_attention_layernorm)


class Eagle3(nn.Module):
    """The embedding is the target's, and is not part of this module."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = config
        width, eps, taps = config.shape.width, config.shape.eps, len(config.taps)
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in config.taps if config.fc_norm)
        self.input_norm = RMSNorm(taps * width, eps) if config.norm_before_fc else None
        self.fc = Linear(taps * width, width)
        later = (DecoderLayer(config.shape, layer) for layer in range(1, config.layers))
        self.layers = nn.ModuleList([FirstLayer(config), *later])
        self.norm = RMSNorm(width, eps)
        self.lm_head = Linear(width, config.draft_vocabulary)

    def mix(self, taps: Tensor) -> Tensor:
        """The target's taps [T, taps * H] -> a state [T, H]. Fed-back states skip this."""
        if self.config.fc_norm:
            parts = taps.chunk(len(self.fc_norm), dim=1)
            taps = norm_and_join(*zip(parts, self.fc_norm, strict=True))  # type: ignore[arg-type]
        return self.fc(taps, self.input_norm)

    def forward(self, attend: Attend, embeds: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From token t+1 and the state at t: the state for the next step, and the head's input."""
        first, *later = self.layers
        x = first(embeds, state, attend)
        for layer in later:
            x = layer(x, attend)
        normed = self.norm(x)
        return normed if self.config.norm_output else x, normed
