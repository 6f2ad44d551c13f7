"""Decoding with a drafter that reads its own previous state, as EAGLE and MTP do.

Entry t of the drafter's KV cache is built from the target's hidden states at position t and from
token t+1, and it predicts token t+2. So the last committed entry already gives the logits at the
root of the tree. Deeper draft tokens use the scratch entries past the committed ones.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.span import HiddenStates, Span
from foredraft.kernels.operands import Attend
from foredraft.methods.base import Drafter, PendingStates, RootExpansion
from foredraft.nn.attention.query_scaling import QueryScaling, with_scaled_queries
from foredraft.nn.kv_cache import PagedKVCache


class _NodeState(NamedTuple):
    """What an expanded draft node passes on to its children."""

    position: TokenPosition  # the KV cache entries that they attend to
    hidden: Tensor  # [1, H]: the drafter's output, which is their input


class _Root(NamedTuple):
    """The drafter's output at a slot's last committed position."""

    state: _NodeState
    head_input: Tensor  # [1, H]


class RecurrentDrafter(Drafter):
    """Keeps the KV cache and the tree for a model that drafts one token at a time.

    A subclass supplies the model, through `_first_state`, `_run` and `_logits`.
    """

    def __init__(
        self, caches: Sequence[PagedKVCache], query_scaling: QueryScaling | None = None
    ) -> None:
        """`_run_tokens` attends to the first of the `caches`."""
        self.caches = caches
        self.fixed = query_scaling is None  # which takes its positions from the host
        self._query_scaling = query_scaling
        self._roots: dict[int, _Root] = {}  # by slot
        self._next_scratch: dict[int, int] = {}  # by slot: its next free KV cache entry

    def reset(self, slot: int) -> None:
        for cache in self.caches:
            cache.reset(slot)
        self._roots.pop(slot, None)
        self._next_scratch.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        # Accepted draft tokens are run again, on the target's hidden states. That overwrites the
        # entries which were built from the drafter's own states.
        layout: Layout = []
        tokens: list[int] = []
        for slot, span in spans.items():
            layout += causal_layout(slot, span.start, len(span))
            tokens += span.next_tokens
        hidden_states = HiddenStates.join([span.features for span in spans.values()])
        states, head_inputs = self._run_tokens(layout, tokens, self._first_state(hidden_states))

        end = 0
        for slot, span in spans.items():
            end += len(span)
            last = slice(end - 1, end)
            num_committed = span.start + len(span)
            state = _NodeState(TokenPosition(slot, num_committed, ()), states[last].clone())
            self._roots[slot] = _Root(state, head_inputs[last].clone())
            self._next_scratch[slot] = num_committed

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        if nodes[0].depth == 0:  # `observe` has run the roots already
            for node in nodes:
                node.state = self._roots[node.slot].state
            return self._logits(_concatenate([self._roots[node.slot].head_input for node in nodes]))

        layout = []
        for node in nodes:
            layout.append(node.given.position.child(self._next_scratch[node.slot]))
            self._next_scratch[node.slot] += 1
        tokens = [node.token for node in nodes]
        parent_states = _concatenate([node.given.hidden for node in nodes])
        states, head_inputs = self._run_tokens(layout, tokens, parent_states)
        states = states.clone()  # the next run may reuse their memory
        for index, node in enumerate(nodes):
            node.state = _NodeState(layout[index], states[index : index + 1])
        return self._logits(head_inputs)

    def begin(self, pending_states: PendingStates) -> RootExpansion:
        assert pending_states.window is not None
        next_tokens = pending_states.next_tokens
        attend = pending_states.window.run(pending_states.starts, next_tokens.shape[1])
        first_states = self._first_state(pending_states.features)
        states, head_inputs = self._run(attend, next_tokens.flatten(), first_states)
        return RootExpansion(
            logits=self._logits(pending_states.last(head_inputs)),
            states=pending_states.last(states),
            extend=self._run_level,
        )

    def _run_level(
        self, attend: Attend, depth: int, ids: Tensor, parent_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits and states for one level of a fixed-shape tree."""
        states, head_inputs = self._run(attend, ids, parent_states)
        return self._logits(head_inputs), states

    def _run_tokens(self, layout: Layout, tokens: list[int], states: Tensor) -> tuple[Tensor, ...]:
        """Call `_run` on tokens that `layout` places in the paged KV cache."""
        attend = self.caches[0].attend(layout)
        if self._query_scaling:
            positions = torch.tensor([place.position for place in layout])
            attend = with_scaled_queries(attend, self._query_scaling, positions)
        return self._run(attend, torch.tensor(tokens), states)

    def _first_state(self, hidden_states: HiddenStates, /) -> Tensor:
        """The model's input state [T, H] at committed positions, from the target's."""
        raise NotImplementedError

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        """Run the model on `ids` [T] and `states` [T, H].

        Returns the next states and the head's inputs, both [T, H] and valid until the next run.
        """
        raise NotImplementedError

    def _logits(self, head_inputs: Tensor, /) -> Tensor:
        """Apply the head: [T, H] -> [T, Vd]."""
        raise NotImplementedError


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """`torch.cat`, without its copy if there is only one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
