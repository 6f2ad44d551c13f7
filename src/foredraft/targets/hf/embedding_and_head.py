"""A transformers model's embedding, final norm and head, and what it does around the head.

Families scale, cap and mask their logits under a dozen config names, so we read none of them. We
put known values in place of the head's output, and see what the model returns.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.losses import Head
from foredraft.targets.hf.parts import Parts
from foredraft.targets.interface import TargetSpec, UnsupportedModel

_PROBES = (0.0, 1.0, 2.0**60)


@dataclass(frozen=True)
class _Tail:
    """logits = cap * tanh(scale * head(final) / cap) + offset, and final = gain * norm(x)."""

    gain: float | None  # None if more than a scale lies between the final norm and the head
    scale: float
    cap: float | None
    offset: Tensor | None  # [V]: a late bias, or minus infinity for tokens that it never gives


class HFEmbeddingAndHead:
    def __init__(
        self,
        spec: TargetSpec,
        parts: Parts,
        kernels: Kernels,
        dtype: torch.dtype,
        run: Callable[[list[int]], Tensor],
    ) -> None:
        """`run` gives the model's own logits for some tokens."""
        self.spec, self.kernels, self.dtype, self._parts = spec, kernels, dtype, parts
        self._tail = _measure_tail(parts, spec.vocabulary, kernels.device, run)

    def embed(self, ids: Tensor) -> Tensor:
        table = self._parts.embedding.weight
        ids = ids.to(table.device).clamp(max=len(table) - 1)  # an image's placeholder may lie past
        return self.kernels.place(F.embedding(ids, table))

    @property
    def norms_last(self) -> bool:
        return self._tail.gain is not None

    def final_norm(self, states: Tensor) -> Tensor:
        if self._parts.norm is None or self._tail.gain is None:
            return states
        normed = self._parts.norm(self.kernels.place(states)[None])[0]
        return self.kernels.place(normed) * self._tail.gain

    def logits(self, final: Tensor) -> Tensor:
        logits, tail = self._matmul(final), self._tail
        if tail.cap:
            logits = (logits.float() * (tail.scale / tail.cap)).tanh_().mul_(tail.cap)
        elif tail.scale != 1:
            logits = logits.float() * tail.scale
        return logits if tail.offset is None else logits + tail.offset

    @torch.no_grad()
    def head(self, ids: Tensor) -> Head:
        # Calling the module also covers heads that are quantised or carry an adapter.
        tail, width, ids = self._tail, self.spec.end_widths[1], ids.to(self.kernels.device)
        bias = self._matmul(torch.zeros(1, width))[0, ids].float()
        step = 256.0  # keeps a 16-bit sum with the bias from swallowing the weight
        columns = [self._matmul(step * rows)[:, ids] for rows in torch.eye(width).split(128)]
        weight = (torch.cat(columns).float() - bias).T.contiguous() * (tail.scale / step)
        offset = None if tail.offset is None else tail.offset[ids]
        return Head(weight, bias * tail.scale if bias.any() else None, tail.cap, offset)

    def _matmul(self, final: Tensor) -> Tensor:
        head = self._parts.head
        dtype = head.weight.dtype if head.weight.dtype == torch.float32 else self.kernels.dtype
        return head(final.to(self.kernels.device, dtype)).to(self.kernels.device)


def _measure_tail(
    parts: Parts, vocabulary: int, device: torch.device, run: Callable[[list[int]], Tensor]
) -> _Tail:
    seen: dict[str, Tensor] = {}

    def replace(_: object, inputs: tuple[Tensor], out: Tensor) -> Tensor:
        if out.numel() != len(_PROBES) * vocabulary:
            raise UnsupportedModel("its head does not give one row for each token")
        seen["final"] = inputs[0]
        probes = torch.tensor(_PROBES, device=out.device)
        return probes.repeat_interleave(vocabulary).view(out.shape)

    with ExitStack() as hooks:
        hooks.enter_context(parts.head.register_forward_hook(replace))
        if parts.norm is not None:
            keep = parts.norm.register_forward_hook(lambda _, __, out: seen.update(normed=out))
            hooks.enter_context(keep)
        zero, one, huge = run([vocabulary // 3 + n for n in range(len(_PROBES))]).double().cpu()
    if "final" not in seen:
        raise UnsupportedModel("its logits do not come from its head")

    column = int(zero.abs().argmin())
    scale, limit = (float(row[column] - zero[column]) for row in (one, huge))
    cap = limit if limit < _PROBES[-1] ** 0.5 else None
    if not 0 < scale < limit:
        raise UnsupportedModel("its logits do not rise with its head's output")
    # A masked token's logit is the same whatever the head says.
    offset = zero.masked_fill(huge <= zero, -torch.inf).float()
    offset = F.pad(offset, (0, vocabulary - len(offset)), value=-torch.inf)
    return _Tail(
        gain=_ratio(seen["final"], seen.get("normed")),
        scale=cap * math.atanh(scale / cap) if cap else scale,
        cap=cap,
        offset=offset.to(device) if offset.any() else None,
    )


def _ratio(above: Tensor, below: Tensor | None) -> float | None:
    """The constant that the one is of the other, if there is one."""
    if below is None or above.numel() != below.numel():
        return None
    a, b = (x.flatten().double().cpu() for x in (above, below))
    ratio = float(a @ b / (b @ b))
    return ratio if (a - ratio * b).norm() < 0.01 * a.norm() else None
