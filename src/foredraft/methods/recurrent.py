"""Decoding with a drafter that feeds on its own states, token by token.

Draft cache entry t is built from the target's features at t and token t+1, and guesses token t+2.
So the last committed entry already holds the root's guesses, and deeper guesses go to scratch.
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
from foredraft.nn.kv_cache import PagedKVCache


class _Expanded(NamedTuple):
    row: TokenPosition  # what the guess's children see
    state: Tensor  # [1, H]


class RecurrentDrafter(Drafter):
    def __init__(self, cache: PagedKVCache) -> None:
        self._cache, self.caches, self.fixed = cache, [cache], True
        self._roots: dict[int, tuple[_Expanded, Tensor]] = {}  # with the head's input
        self._scratch: dict[int, int] = {}  # each slot's next free entry

    def reset(self, slot: int) -> None:
        self._cache.reset(slot)
        self._roots.pop(slot, None)
        self._scratch.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        # This overwrites the accepted guesses' entries, which were built from fed-back states.
        layout = [row for slot, s in spans.items() for row in causal_layout(slot, s.start, len(s))]
        tokens = [token for span in spans.values() for token in span.next_tokens]
        features = HiddenStates.join([span.features for span in spans.values()])
        states, normed = self._run_tokens(layout, tokens, self._first_state(features))
        end = 0
        for slot, span in spans.items():
            end += len(span)
            self._scratch[slot] = length = span.start + len(span)
            root = _Expanded(TokenPosition(slot, length, ()), states[end - 1 : end].clone())
            self._roots[slot] = root, normed[end - 1 : end].clone()

    def expand(self, guesses: Sequence[DraftNode]) -> Tensor:
        if guesses[0].depth == 0:
            for guess in guesses:
                guess.state = self._roots[guess.slot][0]
            return self._logits(join([self._roots[guess.slot][1] for guess in guesses]))

        layout = []
        for guess in guesses:
            layout.append(guess.given.row.child(self._scratch[guess.slot]))
            self._scratch[guess.slot] += 1
        given = join([guess.given.state for guess in guesses])
        states, normed = self._run_tokens(layout, [guess.token for guess in guesses], given)
        states = states.clone()
        for index, guess in enumerate(guesses):
            guess.state = _Expanded(layout[index], states[index : index + 1])
        return self._logits(normed)

    def begin(self, heard: PendingStates) -> RootExpansion:
        def extend(attend: Attend, _: int, ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
            states, normed = self._run(attend, ids, given)
            return self._logits(normed), states

        assert heard.window is not None
        attend = heard.window.run(heard.starts, heard.next_tokens.shape[1])
        first = self._first_state(heard.features)
        states, normed = self._run(attend, heard.next_tokens.flatten(), first)
        return RootExpansion(self._logits(heard.last(normed)), heard.last(states), extend)

    def _run_tokens(self, layout: Layout, tokens: list[int], states: Tensor) -> tuple[Tensor, ...]:
        return self._run(self._cache.attend(layout), torch.tensor(tokens), states)

    def _first_state(self, features: HiddenStates) -> Tensor:
        raise NotImplementedError

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        """The next states and the head's inputs, which last only until the next run."""
        raise NotImplementedError

    def _logits(self, normed: Tensor) -> Tensor:
        raise NotImplementedError


def join(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)
