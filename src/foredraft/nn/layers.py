"""The layers of a Llama-style decoder. One definition trains and decodes.

A new layer holds ordinary parameters. `nn.weights.load` swaps them for what its kernels read.
Activations are [tokens, width]: sequences are told apart by the `Attend` passed in.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend, Heads
from foredraft.kernels.torch_ops import Kernels

_AUTOGRAD = Kernels(torch.device("cpu"), torch.float32)  # its ops follow their inputs' device


@dataclass(frozen=True)
class LayerShape:
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        if min(self.width, self.mlp_width, self.heads, self.kv_heads, self.head_dim) < 1:
            raise ValueError("a layer size is not positive")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.head_dim % 2:
            raise ValueError(f"RoPE cannot pair up the odd head size {self.head_dim}")


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.kernels = eps, _AUTOGRAD

    def install(self, kernels: Kernels, weight: Tensor) -> None:
        self.weight = nn.Parameter(kernels.place(weight).clone(), requires_grad=False)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm([(x, self)])


def norm_and_join(*parts: tuple[Tensor, RMSNorm]) -> Tensor:
    return parts[0][1].kernels.norm(parts)


class Linear(nn.Module):
    """One matmul. Given `outputs` by name, it fuses what checkpoints store as sibling matrices."""

    def __init__(
        self, inputs: int, outputs: int | Mapping[str, int], bias: bool = False, gated: bool = False
    ) -> None:
        super().__init__()
        self.parts = None if isinstance(outputs, int) else dict(outputs)
        rows = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = nn.Parameter(torch.empty(rows, inputs))
        if not self.weight.is_meta:
            nn.init.uniform_(self.weight, -(inputs**-0.5), inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(rows)) if bias else None
        self.gated, self.kernels = gated, _AUTOGRAD
        self._packed: Any = None

    def install(self, kernels: Kernels, weight: Tensor, bias: Tensor | None = None) -> None:
        del self.weight, self.bias
        self._packed, self.kernels = kernels.pack(weight, bias, self.gated), kernels

    def forward(
        self, x: Tensor, norm: RMSNorm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self.kernels.linear(x, self._matrix(), norm, residual)

    def rows(self, ids: Tensor) -> Tensor:
        """Rows of the weight: this layer as an embedding."""
        return self.kernels.gather(self._matrix(), ids)

    def _matrix(self) -> Any:
        return self._packed or (self.weight, self.bias, self.gated)


class Foreign(nn.Module):
    """A layer of another library's, whose tensors keep their own names and shapes."""

    layer: nn.Module

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        raise NotImplementedError


class Attention(nn.Module):
    def __init__(
        self, shape: LayerShape, layer: int, window: int | None = None, inputs: int | None = None
    ) -> None:
        super().__init__()
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        parts = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self.qkv = Linear(inputs or shape.width, parts, shape.qkv_bias)
        self.o_proj = Linear(q, shape.width, shape.out_bias)
        self.q_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.heads = Heads(
            layer, shape.heads, shape.kv_heads, shape.head_dim, window, self.q_norm, self.k_norm
        )

    def forward(
        self, x: Tensor, attend: Attend, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        return self.o_proj(attend(self.heads, self.qkv(x, norm)), residual=residual)


class MLP(nn.Module):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        parts = {"gate_proj": shape.mlp_width, "up_proj": shape.mlp_width}
        self.gate_up = Linear(shape.width, parts, shape.mlp_bias, gated=True)
        self.down_proj = Linear(shape.mlp_width, shape.width, shape.mlp_bias)

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return self.down_proj(self.gate_up(x, norm), residual=x)


class DecoderLayer(nn.Module):
    def __init__(
        self,
        shape: LayerShape,
        layer: int,
        window: int | None = None,
        attention: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.eps)
        self.self_attn: Any = attention or Attention(shape, layer, window)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.eps)
        self.mlp = MLP(shape)

    def forward(self, x: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Given `rows`, the others only lend their keys and values, and have no output."""
        x = self.self_attn(x, attend, self.input_layernorm, residual=x)
        return self.mlp(x if rows is None else x[rows], self.post_attention_layernorm)
