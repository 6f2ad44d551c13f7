"""A hybrid HF model's convolutions and recurrences on the hf_paged tier.

Its layers keep their own projections, norms and gates. Only the functions that carry state from
token to token are replaced, by ours on a `StateCache`. As with attention, a trial pass records the
calls, and later passes match theirs to that list by order.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.kernels.state_operands import Conv, Recur, Scan
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.state_cache import StateSizes
from foredraft.targets.interface import UnsupportedModel


class _ConvCall(NamedTuple):
    conv: Conv
    weight: Tensor  # [width, channels]
    bias: Tensor | None


class RecurrentLayers:
    """The calls that one pass makes to stateful functions, and the state that those need."""

    def __init__(self, kernels: Kernels) -> None:
        self.sizes = StateSizes()
        self._kernels = kernels
        self._convs: list[_ConvCall] = []
        self._scans: list[Scan] = []

    def __bool__(self) -> bool:
        """Whether the trial pass met any."""
        return bool(self._convs or self._scans)

    def tracing_functions(self) -> dict[str, Callable[..., Any]]:
        """The trial pass's replacements, by transformers' names. They return zeros."""
        return _functions(self._trace_conv, self._trace_scan)

    def functions(self, recur: Recur) -> dict[str, Callable[..., Any]]:
        """The replacements for one pass. All state is on the first device, whatever the layer's."""
        convs: Iterator[_ConvCall] = iter(self._convs)
        scans: Iterator[Scan] = iter(self._scans)
        device = self._kernels.device

        def conv(_conv1d: nn.Conv1d, x: Tensor, _silu: bool) -> Tensor:
            call = next(convs)
            rows = self._kernels.place(x).contiguous()
            return recur.conv(call.conv, rows, call.weight, call.bias).to(x)

        def scan(q: Tensor, k: Tensor, v: Tensor, gates: Tensor, _delta_rule: bool) -> Tensor:
            qkv = torch.cat([part.flatten(1) for part in (q, k, v)], dim=1)
            out = recur.scan(next(scans), self._kernels.place(qkv), gates.to(device), None)
            return out.view(v.shape).to(v)

        return _functions(conv, scan)

    def _trace_conv(self, conv1d: nn.Conv1d, x: Tensor, silu: bool) -> Tensor:
        channels, _, width = conv1d.weight.shape
        device = self._kernels.device
        weight = conv1d.weight[:, 0].T.to(device, torch.float32).contiguous()
        bias = None if conv1d.bias is None else conv1d.bias.to(device, torch.float32)
        self._convs.append(_ConvCall(self.sizes.add_conv(channels, width, silu), weight, bias))
        return torch.zeros_like(x)

    def _trace_scan(
        self, _q: Tensor, k: Tensor, v: Tensor, _gates: Tensor, delta_rule: bool
    ) -> Tensor:
        _, key_heads, key_dim = k.shape
        _, heads, value_dim = v.shape
        self._scans.append(self.sizes.add_scan(heads, key_heads, key_dim, value_dim, delta_rule))
        return torch.zeros_like(v)


def _functions(
    conv: Callable[[nn.Conv1d, Tensor, bool], Tensor],
    scan: Callable[[Tensor, Tensor, Tensor, Tensor, bool], Tensor],
) -> dict[str, Callable[..., Any]]:
    """transformers' stateful functions, in terms of two of ours.

    `conv` takes the module, [T, channels] and whether SiLU follows. `scan` takes q, k and v, each
    [T, heads, size], the gates of `Recur.scan` in fp32, and whether it is the delta rule.
    """

    def causal_conv1d_forward(
        conv1d: nn.Conv1d,
        x: Tensor,  # [1, channels, T]
        _cache: object,
        _layer: int,
        activation: str | None = None,
        dilation: int = 1,
        **_: object,
    ) -> Tensor:
        if activation not in (None, "silu", "swish") or dilation != 1:
            raise UnsupportedModel("its convolutions are not plain ones with SiLU")
        return conv(conv1d, x[0].T, activation is not None).T[None]

    def gated_delta_rule(
        q: Tensor,  # [1, T, heads, size]
        k: Tensor,
        v: Tensor,
        g: Tensor,  # [1, T, heads]: the log decays
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: object,
    ) -> tuple[Tensor, None]:
        if not use_qk_l2norm_in_kernel:
            raise UnsupportedModel("its delta rule does not normalise its keys")
        gates = torch.cat([beta[0].float(), g[0].float()], dim=1)
        return scan(q[0], k[0], v[0], gates, True)[None], None  # no state for the model to keep

    def mamba2_scan_forward(
        mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, _cache: object, **_: object
    ) -> Tensor:
        """Each is [1, T, width]. B is the keys, C the queries, and a time step is the strength."""
        steps = F.softplus(dt[0].float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
        gates = torch.cat([steps, -mixer.A_log.float().exp() * steps], dim=1)
        q, k = (part[0].unflatten(1, (mixer.n_groups, -1)) for part in (c, b))
        v = x[0].unflatten(1, (mixer.num_heads, -1))
        return (scan(q, k, v, gates, False) + mixer.D[:, None] * v).flatten(1)[None]

    return {
        "causal_conv1d_forward": causal_conv1d_forward,
        "torch_chunk_gated_delta_rule": gated_delta_rule,
        "mamba2_scan_forward": mamba2_scan_forward,
    }
