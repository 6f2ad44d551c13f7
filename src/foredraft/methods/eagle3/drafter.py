"""Decoding with EAGLE-3.

Draft cache entry t is built from the target's features at t and token t+1, and guesses token t+2.
So the last committed entry already holds the root's guesses, and deeper guesses go to scratch.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.core.guess import Guess
from foredraft.core.layout import Layout, Row, causal_rows
from foredraft.core.span import Span
from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.model import Eagle3
from foredraft.nn import weights
from foredraft.nn.cache import Cache
from foredraft.targets.interface import Target, TargetSpec


class _Expanded(NamedTuple):
    row: Row  # what the guess's children see
    state: Tensor  # [1, H]


class Eagle3Drafter:
    def __init__(self, model: Eagle3, vocabulary: Tensor, target: Target) -> None:
        config = model.config
        self.taps = config.taps
        self.vocabulary = vocabulary.to(target.kernels.device, torch.int32)
        self._model, self._target = model, target
        self._stack = target.kernels.compile(model)
        sizes = config.layers, config.shape.kv_heads, config.shape.head_dim
        self._cache = Cache(target.kernels, *sizes, config.rope)
        self._roots: dict[int, tuple[_Expanded, Tensor]] = {}  # with the head's input
        self._scratch: dict[int, int] = {}  # each slot's next free entry

    def reset(self, slot: int) -> None:
        self._cache.reset(slot)
        self._roots.pop(slot, None)
        self._scratch.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        # This overwrites the accepted guesses' entries, which were built from fed-back states.
        layout = [row for slot, s in spans.items() for row in causal_rows(slot, s.start, len(s))]
        tokens = [token for span in spans.values() for token in span.next_tokens]
        taps = _join([span.features.taps for span in spans.values()])
        states, normed = self._run(layout, tokens, self._model.mix(taps))
        end = 0
        for slot, span in spans.items():
            end += len(span)
            self._scratch[slot] = length = span.start + len(span)
            root = _Expanded(Row(slot, length, ()), states[end - 1 : end].clone())
            self._roots[slot] = root, normed[end - 1 : end].clone()

    def expand(self, guesses: Sequence[Guess]) -> Tensor:
        if guesses[0].depth == 0:
            for guess in guesses:
                guess.state = self._roots[guess.slot][0]
            return self._model.lm_head(_join([self._roots[guess.slot][1] for guess in guesses]))

        layout = []
        for guess in guesses:
            layout.append(guess.given.row.child(self._scratch[guess.slot]))
            self._scratch[guess.slot] += 1
        given = _join([guess.given.state for guess in guesses])
        states, normed = self._run(layout, [guess.token for guess in guesses], given)
        states = states.clone()
        for index, guess in enumerate(guesses):
            guess.state = _Expanded(layout[index], states[index : index + 1])
        return self._model.lm_head(normed)

    def _run(self, layout: Layout, tokens: list[int], states: Tensor) -> tuple[Tensor, ...]:
        """The results last only until the next run."""
        embeds = self._target.embed(torch.tensor(tokens))
        return self._stack(self._cache.attend(layout), embeds, states)


def _join(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)


class SavedEagle3:
    def __init__(self, name: str | Path, config: Mapping[str, Any], spec: TargetSpec) -> None:
        self._config = formats.read_config(name, config, spec)
        self._stored, self._vocabulary = formats.read_tensors(name, self._config, spec)

    def load(self, target: Target) -> Eagle3Drafter:
        with torch.device("meta"):
            model = Eagle3(self._config)
        weights.load(model, self._stored, target.kernels)
        return Eagle3Drafter(model, self._vocabulary, target)
