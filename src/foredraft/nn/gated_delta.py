"""The layers of Qwen3.5: Gated DeltaNet, and attention with a gated output. They only decode."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.kernels.state_operands import GateParameters, Recur
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import MLP, Attention, DecoderLayer, LayerShape, Linear, RMSNorm, Weights
from foredraft.nn.state_cache import StateSizes


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of a Gated DeltaNet."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


class ZeroCenteredRMSNorm(RMSNorm):
    """RMS norm whose checkpoint holds its gain less one."""

    def install(self, kernels: Kernels, weight: Tensor) -> None:
        # In 16 bits, the sum would lose most of a small weight.
        self.weight = nn.Parameter(1 + weight.to(kernels.device, torch.float32), False)
        self.kernels = kernels


class ConvWeights(Weights):
    """A depthwise convolution's: [channels, 1, width] in a checkpoint, then [width, channels]."""

    def install(self, kernels: Kernels, weight: Tensor) -> None:
        super().install(kernels, weight[:, 0].T)


class GatedDeltaNet(nn.Module):
    """Linear attention by the gated delta rule, after a short convolution."""

    def __init__(self, shape: LayerShape, delta: DeltaShape, sizes: StateSizes) -> None:
        """It adds its state to `sizes`."""
        super().__init__()
        value_width = delta.heads * delta.value_dim
        channels = 2 * delta.key_heads * delta.key_dim + value_width
        # In the order of their calls, as on the hf_paged tier, so that KV transfer works between.
        self.conv = sizes.add_conv(channels, delta.conv_width, silu=True)
        self.scan = sizes.add_scan(
            delta.heads, delta.key_heads, delta.key_dim, delta.value_dim, delta_rule=True
        )
        parts = {
            "in_proj_qkv": channels,
            "in_proj_z": value_width,
            "in_proj_b": delta.heads,
            "in_proj_a": delta.heads,
        }
        self.in_proj = Linear(shape.width, parts)
        self._widths = [channels, value_width, 2 * delta.heads]
        self.conv1d = ConvWeights(channels, 1, delta.conv_width)
        self.A_log = Weights(delta.heads)
        self.dt_bias = Weights(delta.heads)
        self.norm = RMSNorm(delta.value_dim, shape.eps)
        self.out_proj = Linear(value_width, shape.width)

    def forward(self, x: Tensor, recur: Recur, norm: RMSNorm) -> Tensor:
        """It applies the norm before it, and adds the residual."""
        qkv, output_gates, gates = self.in_proj(x, norm).split(self._widths, dim=1)
        qkv = recur.conv(self.conv, qkv, self.conv1d.weight, None)
        parameters = GateParameters(self.A_log.weight, self.dt_bias.weight)
        mixed = recur.scan(self.scan, qkv, gates, parameters)
        return self.out_proj(self.norm.kernels.gate(mixed, output_gates, self.norm), residual=x)


class GatedAttention(Attention):
    """Attention whose output is multiplied by the sigmoid of another projection."""

    def __init__(self, shape: LayerShape, layer: int) -> None:
        super().__init__(shape, layer)
        self.gate_proj = Linear(shape.width, shape.heads * shape.head_dim, shape.qkv_bias)
        self.q_norm = ZeroCenteredRMSNorm(shape.head_dim, shape.eps)
        self.k_norm = ZeroCenteredRMSNorm(shape.head_dim, shape.eps)
        self.heads = self.heads._replace(q_norm=self.q_norm, k_norm=self.k_norm)

    def forward(
        self, x: Tensor, attend: Attend, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        mixed = attend(self.heads, self.qkv(x, norm))
        gated = self.o_proj.kernels.gate(mixed, self.gate_proj(x, norm), None)
        return self.o_proj(gated, residual=residual)


class GatedAttentionLayer(DecoderLayer):
    """A pre-norm layer around `GatedAttention`. `layer` is its index in the KV cache."""

    def __init__(self, shape: LayerShape, layer: int) -> None:
        super().__init__(shape, layer, attention=GatedAttention(shape, layer))
        self.input_layernorm = ZeroCenteredRMSNorm(shape.width, shape.eps)
        self.post_attention_layernorm = ZeroCenteredRMSNorm(shape.width, shape.eps)


class GatedDeltaLayer(nn.Module):
    """A pre-norm layer around `GatedDeltaNet`."""

    def __init__(self, shape: LayerShape, delta: DeltaShape, sizes: StateSizes) -> None:
        super().__init__()
        self.input_layernorm = ZeroCenteredRMSNorm(shape.width, shape.eps)
        self.linear_attn = GatedDeltaNet(shape, delta, sizes)
        self.post_attention_layernorm = ZeroCenteredRMSNorm(shape.width, shape.eps)
        self.mlp = MLP(shape)

    def forward(self, x: Tensor, recur: Recur) -> Tensor:
        x = self.linear_attn(x, recur, self.input_layernorm)
        return self.mlp(x, self.post_attention_layernorm)
