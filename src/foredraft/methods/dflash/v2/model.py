"""The DFlash 2 model, for training and decoding alike.

In shapes, K is the number of candidates and R the selector's rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.operands import Attend
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.dflash.v2.config import DFlash2Config
from foredraft.methods.plain_tensors import PlainTensors
from foredraft.nn.layers import DecoderLayer, Linear
from foredraft.targets.interface import LogitScaling

_SIDES = 2  # a sublayer's input and its output
_BELOW_ONE = 1 - 2**-24  # keeps the inverse of a saturated cap finite


class BlockConvolution(PlainTensors):
    """Causal depthwise convolutions within each block, before and after one sublayer.

    A coefficient is a base for its channel, plus a term for its group of channels. One projection
    of the sublayer's input gives those terms for both sides. A new one changes nothing.
    """

    def __init__(self, config: DFlash2Config) -> None:
        width = config.shape.width
        identity = torch.zeros(_SIDES, config.conv_kernel_size, width)
        identity[:, 0] = 1
        super().__init__(base_kernel=identity)
        self._block = config.block
        self._sizes = (_SIDES, config.conv_kernel_size, width // config.conv_group_size)
        self.kernel_projection = Linear(width, torch.Size(self._sizes).numel())
        self.kernel_projection.weight.data.zero_()

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` [blocks * block, H] is the sublayer's input, after its norm."""
        bases = self.layer["base_kernel"].to(x.dtype).view(*self._sizes, -1)
        # [blocks, block, sides, kernel size, groups, 1]
        terms = self.kernel_projection(x).view(-1, self._block, *self._sizes, 1)
        x = self._convolve(x, bases[0], terms[:, :, 0])
        return self._convolve(sublayer(x), bases[1], terms[:, :, 1])

    def _convolve(self, x: Tensor, bases: Tensor, terms: Tensor) -> Tensor:
        groups = x.view(-1, self._block, *bases.shape[1:])  # [blocks, block, groups, group size]
        out = (bases[0] + terms[:, :, 0]) * groups
        for back in range(1, len(bases)):
            earlier = F.pad(groups[:, :-back], (0, 0, 0, 0, back, 0))  # zeros before the anchor
            out = out + (bases[back] + terms[:, :, back]) * earlier
        return out.view(x.shape)


class ConvolvedLayer(DecoderLayer):
    """A decoder layer with convolutions around its attention and its MLP."""

    def __init__(self, config: DFlash2Config, layer: int) -> None:
        super().__init__(config.shape, layer, config.windows[layer])
        self.attention_conv = BlockConvolution(config)
        self.mlp_conv = BlockConvolution(config)

    def forward(self, x: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        assert rows is None, "a convolution needs whole blocks"

        def attention(inputs: Tensor) -> Tensor:
            return self.self_attn(inputs, attend, norm=None, residual=None)

        def mlp(inputs: Tensor) -> Tensor:
            return self.mlp.down_proj(self.mlp.gate_up(inputs))

        x = x + self.attention_conv(self.input_layernorm(x), attention)
        return x + self.mlp_conv(self.post_attention_layernorm(x), mlp)


class Candidates(NamedTuple):
    """The head's best tokens at some positions, with what the selector needs to rank them."""

    columns: Tensor  # [..., K]: their indices in the draft vocabulary
    logits: Tensor  # [..., K]
    gates: Tensor  # [..., R]: the projection of each position's state


class CandidateSelector(PlainTensors):
    """Scores a token after another: the sum of predecessor * gate * successor over the rank.

    A new one adds nothing to the logits.
    """

    def __init__(self, config: DFlash2Config) -> None:
        rank = config.selector_rank
        super().__init__(
            predecessor_codebook=torch.randn(config.vocabulary, rank),
            successor_codebook=torch.zeros(config.draft_vocabulary, rank),
        )
        self.hidden_projection = Linear(config.shape.width, rank)

    def forward(self, candidates: Candidates, previous: Tensor) -> Tensor:
        """[..., K] in fp32: the candidates' logits, given the `previous` tokens [...]."""
        table = self.layer["predecessor_codebook"]
        # An image's placeholder token may lie past the end of the table.
        predecessors = F.embedding(previous.to(table.device).clamp(max=len(table) - 1), table)
        successors = F.embedding(candidates.columns, self.layer["successor_codebook"])
        context = predecessors.float() * candidates.gates.float()
        return candidates.logits.float() + (successors.float() * context[..., None, :]).sum(-1)


class DFlash2(DFlash):
    """DFlash with `ConvolvedLayer`s, whose logits are minus infinity outside its candidates."""

    config: DFlash2Config
    only_kernel_ops = False

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__(config)
        self.candidate_selector = CandidateSelector(config)

    def position_terms(self, logits: Tensor, states: Tensor, scaling: LogitScaling) -> Candidates:
        best = logits.topk(self.config.selector_top_k)
        gates = self.candidate_selector.hidden_projection(states)
        return Candidates(best.indices, self.capped(bare_logits(best.values, scaling)), gates)

    def logits_after(self, terms: tuple[Tensor, ...], previous: Tensor) -> Tensor:
        candidates = Candidates(*terms)
        scores = self.candidate_selector(candidates, previous)
        logits = scores.new_full((scores.shape[0], self.config.draft_vocabulary), -torch.inf)
        return logits.scatter(1, candidates.columns, scores)

    @property
    def has_confidence(self) -> bool:
        return True

    def confidence_inputs(
        self, logits: Tensor, states: Tensor, terms: tuple[Tensor, ...]
    ) -> Tensor:
        """[N, 1]: the head's probability that the token is among the candidates at all."""
        columns = Candidates(*terms).columns
        return logits.float().softmax(1).gather(1, columns).sum(1, keepdim=True)

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        """The selector's probabilities sum to one, so a tree would be too deep without this."""
        return states[:, 0].clamp(max=1).logit()

    def capped(self, logits: Tensor) -> Tensor:
        """The head's bare logits, under this drafter's own multiplier and cap."""
        multiplier = self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        if cap:
            return (logits * (multiplier / cap)).tanh() * cap
        return logits if multiplier == 1 else logits * multiplier

    def _make_layer(self, layer: int) -> ConvolvedLayer:
        return ConvolvedLayer(self.config, layer)


def bare_logits(logits: Tensor, scaling: LogitScaling) -> Tensor:
    """Undo a target's logit scale and cap, since engines hand a drafter only its head's matrix.

    Neither changes the order of the tokens, so this can wait until the best are known.
    """
    scale, cap = scaling
    if cap:
        logits = (logits.float() / cap).clamp(-_BELOW_ONE, _BELOW_ONE).atanh() * cap
    return logits if scale == 1 else logits / scale
