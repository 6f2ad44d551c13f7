"""Decoding with native modules that only transformers' own `MtpModel` can run.

Their layers keep more than keys and values, so the paged KV cache cannot serve them. Each run of
tokens instead starts from a copy of transformers' cache as its parent left it.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.layout import Layout, TokenPosition
from foredraft.core.span import HiddenStates
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.mtp_model import WholeMtp
from foredraft.targets.interface import Target


class WholeModel(nn.Module):
    """The root of the tensors' names, which all start with "whole."."""

    def __init__(self, target: ModelConfig, modules: int) -> None:
        super().__init__()
        self.whole = WholeMtp(target, modules)


class WholeModuleRunner:
    """A `Runner` for one module of a `WholeMtp`."""

    caches = ()
    fixed = False

    def __init__(self, model: WholeMtp, index: int, target: Target) -> None:
        self.aux_layers: tuple[int, ...] = model.aux_layers
        self._model = model
        self._index = index
        self._target = target
        # By slot and entry: transformers' cache once the token at that entry has run.
        self._after: dict[int, dict[int, Any]] = defaultdict(dict)
        self._committed: dict[int, int] = {}  # by slot: the longest prefix that it has seen

    def reset(self, slot: int) -> None:
        self._after.pop(slot, None)
        self._committed.pop(slot, None)

    def first_states(self, hidden_states: HiddenStates) -> Tensor:
        return self._model.first_states(hidden_states.aux_states, hidden_states.final)

    def run_layout(self, layout: Layout, tokens: list[int], states: Tensor) -> Tensor:
        embeds = self._target.embed(torch.tensor(tokens))
        outputs = []
        for rows in _chains(layout):
            first = layout[rows.start]
            after = self._after[first.slot]
            if first.prefix > self._committed.get(first.slot, 0):  # the older caches are dead
                self._committed[first.slot] = first.prefix
                after = self._after[first.slot] = {first.prefix - 1: after[first.prefix - 1]}
            parent = _parent_entry(first)
            cache = self._model.new_cache() if parent < 0 else copy.deepcopy(after[parent])
            outputs.append(
                self._model(self._index, cache, first.position, embeds[rows], states[rows])
            )
            after[layout[rows.stop - 1].branch[-1]] = cache
        return torch.cat(outputs)


def _parent_entry(token: TokenPosition) -> int:
    """The entry of the token that this one follows, or -1 at the start of a text."""
    return token.branch[-2] if len(token.branch) > 1 else token.prefix - 1


def _chains(layout: Layout) -> Iterator[slice]:
    """The longest runs of tokens in which each follows the one before."""
    start = 0
    for row in range(1, len(layout)):
        earlier, token = layout[row - 1], layout[row]
        if token.slot != earlier.slot or _parent_entry(token) != earlier.branch[-1]:
            yield slice(start, row)
            start = row
    yield slice(start, len(layout))
