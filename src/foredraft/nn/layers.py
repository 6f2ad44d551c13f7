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
from foredraft.kernels.quantized import Weight
from foredraft.kernels.torch_ops import Kernels

# What a layer runs on until `install`: differentiable torch ops, on their inputs' device.
_AUTOGRAD = Kernels(torch.device("cpu"), torch.float32)


@dataclass(frozen=True)
class LayerShape:
    """The sizes of a decoder layer. Its `repr` is in stored fingerprints, so rename nothing."""

    width: int  # the hidden size
    mlp_width: int  # the intermediate size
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
    """RMS norm with a learnt gain. A `Linear` can be given one to apply inside its own op."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps
        self.kernels = _AUTOGRAD

    def install(self, kernels: Kernels, weight: Tensor) -> None:
        """Switch to decoding on `kernels`, with this weight."""
        self.weight = nn.Parameter(kernels.place(weight).clone(), requires_grad=False)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm([(x, self)])


class Weights(nn.Module):
    """A small learnt tensor that some other layer's op reads, in fp32."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def install(self, kernels: Kernels, weight: Tensor) -> None:
        """Switch to decoding on `kernels`, with this weight."""
        own = torch.empty(weight.shape, dtype=torch.float32, device=kernels.device)
        self.weight = nn.Parameter(own.copy_(weight), requires_grad=False)


def norm_and_join(*parts: tuple[Tensor, RMSNorm]) -> Tensor:
    """Apply each norm to its tensor [T, width], and concatenate the results along the width."""
    _, first_norm = parts[0]
    return first_norm.kernels.norm(parts)


class Linear(nn.Module):
    """One matmul, with an optional norm before it, and SwiGLU and a residual after it.

    Given `outputs` by name, it fuses what checkpoints store as sibling matrices, such as q_proj,
    k_proj and v_proj. If `gated`, its weight is [gate; up], and its output half as wide.
    """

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
        self.gated = gated
        self.kernels = _AUTOGRAD
        self._packed: Any = None

    def install(self, kernels: Kernels, weight: Weight, bias: Tensor | None = None) -> None:
        """Switch to decoding on `kernels`: the parameters are replaced by a packed weight."""
        del self.weight, self.bias
        self._packed = kernels.pack(weight, bias, self.gated)
        self.kernels = kernels

    def forward(
        self, x: Tensor, norm: RMSNorm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self.kernels.linear(x, self._matrix(), norm, residual)

    def rows(self, ids: Tensor) -> Tensor:
        """The weight's rows at `ids`, which makes this layer an embedding."""
        return self.kernels.gather(self._matrix(), ids)

    def _matrix(self) -> Any:
        return self._packed or (self.weight, self.bias, self.gated)


class Foreign(nn.Module):
    """Wraps a layer from another library, whose tensors keep their own names and shapes."""

    layer: nn.Module

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        """Switch to decoding on `kernels`, with this state dict for `layer`."""
        raise NotImplementedError


class Attention(nn.Module):
    """Grouped-query attention's weights. RoPE, masks and the KV cache belong to the `Attend`."""

    def __init__(
        self, shape: LayerShape, layer: int, window: int | None = None, inputs: int | None = None
    ) -> None:
        """`window` is a sliding window. `inputs` is the input's width, if not the hidden size."""
        super().__init__()
        q_width = shape.heads * shape.head_dim
        kv_width = shape.kv_heads * shape.head_dim
        parts = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv = Linear(inputs or shape.width, parts, shape.qkv_bias)
        self.o_proj = Linear(q_width, shape.width, shape.out_bias)
        self.q_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else None
        self.heads = Heads(
            layer=layer,
            queries=shape.heads,
            kv=shape.kv_heads,
            dim=shape.head_dim,
            window=window,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
        )

    def forward(
        self, x: Tensor, attend: Attend, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        return self.o_proj(attend(self.heads, self.qkv(x, norm)), residual=residual)


class MLP(nn.Module):
    """A SwiGLU MLP, which applies the norm before it and adds the residual."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        parts = {"gate_proj": shape.mlp_width, "up_proj": shape.mlp_width}
        self.gate_up = Linear(shape.width, parts, shape.mlp_bias, gated=True)
        self.down_proj = Linear(shape.mlp_width, shape.width, shape.mlp_bias)

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return self.down_proj(self.gate_up(x, norm), residual=x)


class DecoderLayer(nn.Module):
    """A pre-norm transformer layer. `attention` replaces the usual `Attention` if it is given."""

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
        """Given `rows` of `x`, only those get an output. The others still give keys and values."""
        x = self.self_attn(x, attend, self.input_layernorm, residual=x)
        return self.mlp(x if rows is None else x[rows], self.post_attention_layernorm)
