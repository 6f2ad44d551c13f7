"""DeepSeek's sparse attention on the hf_paged tier.

In each layer a small indexer scores the earlier tokens, and attention sees only the best. The
model's own indexer runs here, on one request's tokens at a time, with its keys in a paged cache.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.core.layout import Layout
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.latent_cache import MAX_TOKENS_AT_ONCE, LatentCache
from foredraft.targets.hf.hooks import MaskRule, replace_methods

# The probe's texts are too short for an indexer to leave out any token, so only the families that
# the tests check are taken.
SPARSE_FAMILIES = ("deepseek_v32", "glm_moe_dsa")


class _Run(NamedTuple):
    """Consecutive tokens of a pass, all of one slot."""

    rows: slice
    slot: int
    entries: list[int]
    visible: Tensor  # [tokens, the slot's entries up to the last of these]


class Indexers:
    """A model's indexers, and the cache of their keys."""

    def __init__(self, layers: nn.Module, kernels: Kernels) -> None:
        self._modules: list[Any] = [
            module for name, module in layers.named_modules() if name.endswith(".indexer")
        ]
        self._device = kernels.device
        self.cache = LatentCache(kernels, len(self._modules), self._modules[0].head_dim)

    def functions(self) -> dict[str, Callable[..., Any]]:
        """Replacements for transformers' functions, which assume one text with no branches."""
        causal = MaskRule(lambda _batch, _head, query, key: key <= query, 2, self._device, None)
        return {
            "create_compression_mask": lambda **_: None,
            "prepare_indexer_keys": lambda keys, _mask, **_: keys,
            "select_indexer_tokens": _select,
            # The choice reaches the attention function as its `indices`.
            "build_attention_mask_from_topk": lambda *_, **__: causal,
        }

    def paged(self, layout: Layout) -> AbstractContextManager[None]:
        """For one pass, have each indexer return [1, T, k] entries of each token's own slot."""
        runs = list(_runs(layout, self._device))
        forwards = {
            module: partial(self._forward, module.forward, layer, runs)
            for layer, module in enumerate(self._modules)
        }
        return replace_methods("forward", forwards)

    def _forward(
        self,
        forward: Callable[..., Tensor],
        layer: int,
        runs: list[_Run],
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: object,
    ) -> Tensor:
        chosen = []
        for run in runs:
            cache = SimpleNamespace(update_compressed_states=partial(self._extend, layer, run))
            chosen.append(
                forward(
                    hidden_states=hidden_states[:, run.rows],
                    q_resid=q_resid[:, run.rows],
                    position_embeddings=tuple(part[:, run.rows] for part in position_embeddings),
                    attention_mask=run.visible,
                    cache=cache,
                )
            )
        return torch.cat(chosen, dim=1)

    def _extend(self, layer: int, run: _Run, keys: Tensor, *_: object) -> Tensor:
        return self.cache.extend(layer, run.slot, run.entries, keys[0])[None]


def _runs(layout: Layout, device: torch.device) -> Iterator[_Run]:
    for slot, group in groupby(range(len(layout)), key=lambda row: layout[row].slot):
        rows = list(group)
        for start in range(rows[0], rows[-1] + 1, MAX_TOKENS_AT_ONCE):
            own_rows = slice(start, min(start + MAX_TOKENS_AT_ONCE, rows[-1] + 1))
            tokens = layout[own_rows]
            entries = [token.branch[-1] for token in tokens]
            visible = torch.zeros(len(tokens), max(entries) + 1, dtype=torch.bool)
            for index, token in enumerate(tokens):
                visible[index, : token.prefix] = True
                visible[index, list(token.branch)] = True
            yield _Run(own_rows, slot, entries, visible.to(device))


def _select(scores: Tensor, visible: Tensor, budget: int, **_: object) -> Tensor:
    """The best `budget` entries by `scores` [1, tokens, entries], and -1 where there are fewer."""
    scores = scores.masked_fill(~visible.to(scores.device), -torch.inf)
    best, entries = scores.topk(min(budget, scores.shape[2]))
    entries = entries.masked_fill(best == -torch.inf, -1)
    return F.pad(entries, (0, budget - entries.shape[2]), value=-1)
