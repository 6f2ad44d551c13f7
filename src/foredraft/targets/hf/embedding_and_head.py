"""An HF model's embedding, final norm and head, and what it does around the head.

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
from foredraft.targets.interface import LogitScaling, TargetSpec, UnsupportedModel

# The values that stand in for the head's output. Zero shows the offset, one the scale, and the huge
# one the soft cap.
_HUGE = 2.0**60
_TEST_VALUES = (0.0, 1.0, _HUGE)
# Two tensors are proportional if the best multiple of one misses the other by under this share.
_PROPORTIONAL_TOLERANCE = 0.01
# `head` reads the weights by multiplying with rows of an identity matrix, this many at a time.
_IDENTITY_ROWS = 128
_IDENTITY_SCALE = 256.0  # keeps a 16-bit sum with the bias from swallowing the weight


@dataclass(frozen=True)
class _HeadTransform:
    """What a model does around its head:

    final = gain * norm(x)
    logits = cap * tanh(scale * head(final) / cap) + offset
    """

    gain: float | None  # None if more than a scale lies between the final norm and the head
    scale: float
    cap: float | None
    offset: Tensor | None  # [V]: a late bias, or minus infinity for tokens that it never gives


class HFEmbeddingAndHead:
    """An `EmbeddingAndHead` on an HF model's modules."""

    def __init__(
        self,
        spec: TargetSpec,
        parts: Parts,
        kernels: Kernels,
        dtype: torch.dtype,
        reference_logits: Callable[[list[int]], Tensor],
    ) -> None:
        """`reference_logits` runs the model's own code on some tokens, and returns [T, V]."""
        self.spec = spec
        self.kernels = kernels
        self.dtype = dtype
        self._parts = parts
        self._transform = _measure_transform(
            parts, spec.vocabulary, kernels.device, reference_logits
        )
        self.logit_scaling = LogitScaling(self._transform.scale, self._transform.cap)

    def embed(self, ids: Tensor) -> Tensor:
        table = self._parts.embedding.weight
        # An image's placeholder token may lie past the end of the table.
        ids = ids.to(table.device).clamp(max=len(table) - 1)
        return self.kernels.place(F.embedding(ids, table))

    @property
    def norm_feeds_head(self) -> bool:
        """Whether the head's input is the final norm's output, up to a scale."""
        return self._transform.gain is not None

    def final_norm(self, states: Tensor) -> Tensor:
        if self._parts.norm is None or self._transform.gain is None:
            return states
        normed = self._parts.norm(self.kernels.place(states)[None])[0]
        return self.kernels.place(normed) * self._transform.gain

    def logits(self, final: Tensor) -> Tensor:
        transform = self._transform
        logits = self._run_head(final)
        if transform.cap:
            logits = logits.float() * (transform.scale / transform.cap)
            logits.tanh_().mul_(transform.cap)
        elif transform.scale != 1:
            logits = logits.float() * transform.scale
        if transform.offset is not None:
            logits = logits + transform.offset
        return logits

    @torch.no_grad()
    def head(self, ids: Tensor) -> Head:
        # The weights are found by calling the module, which also covers heads that are quantised
        # or carry an adapter.
        transform = self._transform
        width = self.spec.end_widths[1]
        ids = ids.to(self.kernels.device)
        bias = self._run_head(torch.zeros(1, width))[0, ids].float()  # [ids]
        outputs = [
            self._run_head(_IDENTITY_SCALE * rows)[:, ids]
            for rows in torch.eye(width).split(_IDENTITY_ROWS)
        ]
        scaled_weight = (torch.cat(outputs).float() - bias).T.contiguous()  # [ids, H]
        return Head(
            weight=scaled_weight * (transform.scale / _IDENTITY_SCALE),
            bias=bias * transform.scale if bias.any() else None,
            cap=transform.cap,
            offset=None if transform.offset is None else transform.offset[ids],
        )

    def _run_head(self, final: Tensor) -> Tensor:
        """The head module alone, [T, H] -> [T, V]."""
        head = self._parts.head
        dtype = torch.float32 if head.weight.dtype == torch.float32 else self.kernels.dtype
        return head(final.to(self.kernels.device, dtype)).to(self.kernels.device)


def _measure_transform(
    parts: Parts,
    vocabulary: int,
    device: torch.device,
    reference_logits: Callable[[list[int]], Tensor],
) -> _HeadTransform:
    """Work out the transform from the logits that the model makes of `_TEST_VALUES`."""
    logits, head_input, norm_output = _run_on_test_values(parts, vocabulary, reference_logits)
    at_zero, at_one, at_huge = logits  # [V] each

    token = int(at_zero.abs().argmin())  # the least offset, so a token that is not masked
    rise_at_one = float(at_one[token] - at_zero[token])
    rise_at_huge = float(at_huge[token] - at_zero[token])
    if not 0 < rise_at_one < rise_at_huge:
        raise UnsupportedModel("its logits do not rise with its head's output")
    cap = None
    scale = rise_at_one
    if rise_at_huge < math.sqrt(_HUGE):  # far less than any mere scale would leave
        cap = rise_at_huge
        scale = cap * math.atanh(rise_at_one / cap)

    # A masked token's logit is the same whatever the head says. A model may also drop the tokens
    # that pad its vocabulary.
    offset = at_zero.masked_fill(at_huge <= at_zero, -torch.inf).float()
    offset = F.pad(offset, (0, vocabulary - len(offset)), value=-torch.inf)
    return _HeadTransform(
        gain=_constant_ratio(head_input, norm_output),
        scale=scale,
        cap=cap,
        offset=offset.to(device) if offset.any() else None,
    )


def _run_on_test_values(
    parts: Parts, vocabulary: int, reference_logits: Callable[[list[int]], Tensor]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Run one token for each test value, with that value in place of all of the head's outputs.

    Returns the model's logits [3, V] in fp64, the head's input, and the final norm's output.
    """
    captured: dict[str, Tensor] = {}

    def replace_head_output(_module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if output.numel() != len(_TEST_VALUES) * vocabulary:
            raise UnsupportedModel("its head does not give one row for each token")
        captured["head_input"] = inputs[0]
        values = torch.tensor(_TEST_VALUES, device=output.device)
        return values.repeat_interleave(vocabulary).view(output.shape)

    def capture_norm_output(_module: object, _inputs: object, output: Tensor) -> None:
        captured["norm_output"] = output

    # Special tokens sit at either end of a vocabulary.
    tokens = [vocabulary // 3 + index for index in range(len(_TEST_VALUES))]
    with ExitStack() as hooks:
        hooks.enter_context(parts.head.register_forward_hook(replace_head_output))
        if parts.norm is not None:
            hooks.enter_context(parts.norm.register_forward_hook(capture_norm_output))
        logits = reference_logits(tokens).double().cpu()
    if "head_input" not in captured:
        raise UnsupportedModel("its logits do not come from its head")
    return logits, captured["head_input"], captured.get("norm_output")


def _constant_ratio(scaled: Tensor, base: Tensor | None) -> float | None:
    """The constant c for which `scaled` is c * `base`, if there is one."""
    if base is None or scaled.numel() != base.numel():
        return None
    scaled = scaled.flatten().double().cpu()
    base = base.flatten().double().cpu()
    ratio = float(scaled @ base / (base @ base))  # by least squares
    residual = (scaled - ratio * base).norm()
    return ratio if residual < _PROPORTIONAL_TOLERANCE * scaled.norm() else None
