"""Decoding with Medusa."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.methods.base import Drafter, PendingStates, RootExpansion
from foredraft.methods.medusa.model import Medusa
from foredraft.targets.interface import Target


class MedusaDrafter(Drafter):
    """Runs all heads at the root, with no KV cache.

    No head reads a draft token, so all nodes of one depth have the same children. Every node's
    `state` is its request's logits [heads, Vd].
    """

    parallel = True
    fixed = True

    def __init__(self, model: Medusa, vocabulary: Tensor, target: Target) -> None:
        self.aux_layers = ()
        self.max_depth = model.config.heads
        self.vocabulary = vocabulary.to(target.kernels.device, torch.int32)
        self._model = model
        self._final_states: dict[int, Tensor] = {}  # by slot: [H], at its last committed position

    def reset(self, slot: int) -> None:
        self._final_states.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        for slot, span in spans.items():
            self._final_states[slot] = span.features.final[-1].clone()

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        if nodes[0].depth == 0:
            final_states = torch.stack([self._final_states[node.slot] for node in nodes])
            logits = self._logits(final_states)
            for node, request_logits in zip(nodes, logits.unbind(1), strict=True):
                node.state = request_logits
        else:
            for node in nodes:
                node.state = node.given
        return torch.stack([node.state[node.depth] for node in nodes])

    def begin(self, pending: PendingStates) -> RootExpansion:
        logits = self._logits(pending.last(pending.features.final))

        def extend(_: object, depth: int, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            nodes_per_request = len(tokens) // logits.shape[1]
            return logits[depth].repeat_interleave(nodes_per_request, dim=0), states

        unused_states = logits[0, :, :1]  # [B, 1]: a node hands nothing to its children
        return RootExpansion(logits[0], unused_states, extend)

    def _logits(self, final_states: Tensor) -> Tensor:
        """[B, H] -> [heads, B, Vd]"""
        return self._model.logits(self._model(final_states))
