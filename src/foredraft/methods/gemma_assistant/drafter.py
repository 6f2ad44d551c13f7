"""Decoding with Gemma 4's assistant, on the target's KV cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.errors import ForedraftError
from foredraft.core.layout import TokenPosition
from foredraft.core.span import Span
from foredraft.kernels.operands import BLOCK, Heads
from foredraft.kernels.torch_attention import split_heads
from foredraft.methods.base import Drafter
from foredraft.methods.gemma_assistant.config import Reading
from foredraft.methods.gemma_assistant.model import Assistant, ClusteredHead
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.hf.paged import HFPagedTarget
from foredraft.targets.interface import Target


class _Text(NamedTuple):
    """All that the assistant keeps of a slot."""

    length: int  # committed positions, which the target's KV cache holds
    final: Tensor  # [1, target's H]: the target's final hidden state at the last of them


class _CacheReader:
    """Attention over one layer of the target's KV cache, for the queries of one pass.

    The kernels always write a token's own key and value, and attend to them. So each query brings
    a copy of the last committed ones, which goes to the first scratch entry and stands in for them.
    """

    def __init__(
        self,
        reading: Reading,
        cache: PagedKVCache,
        target_heads: Heads,
        slots: list[int],
        lengths: list[int],
    ) -> None:
        pairs = list(zip(slots, lengths, strict=True))
        self._attend = cache.attend([TokenPosition(slot, n - 1, (n,)) for slot, n in pairs])
        self._target_heads = target_heads
        pages = cache.pages(())
        blocks = [int(pages.tables[slot, (n - 1) // BLOCK]) for slot, n in pairs]
        offsets = [(n - 1) % BLOCK for n in lengths]
        storages = (pages.keys, pages.values)
        last = torch.cat([each[target_heads.layer][:, blocks, offsets] for each in storages])
        self._last_entries = last.transpose(0, 1).flatten(1)  # [T, 2 * KV heads * dim]
        self._rope = reading.rope.table(reading.head_dim, torch.tensor(lengths))

    def __call__(self, heads: Heads, queries: Tensor) -> Tensor:
        rotated, _, _ = split_heads(heads, queries, self._rope.to(queries.device))
        # The target's layers may be spread over several devices.
        rotated = rotated.flatten(1).to(self._last_entries.device)
        qkv = torch.cat([rotated, self._last_entries.to(queries.dtype)], dim=1)
        settings = self._target_heads._replace(
            queries=heads.queries, window=heads.window, scale=heads.scale
        )
        return self._attend(settings, qkv).to(queries.device)


class AssistantDrafter(Drafter):
    """Has no KV cache, so it needs no prefill, and a draft node passes on only its state."""

    aux_layers = ()

    def __init__(self, model: Assistant, target: Target) -> None:
        if not isinstance(target, HFPagedTarget):
            raise ForedraftError(
                f"Gemma 4's assistant reads the paged KV cache, and {target.spec.name} is on the "
                "opaque tier, which has none; drop --tier, or use another drafter"
            )
        config = model.config
        self.vocabulary = torch.arange(config.vocabulary).to(target.kernels.device, torch.int32)
        self._model = model
        self._target = target
        self._read_layers = [target.attention_layers[layer] for layer in config.taps]
        head = model.lm_head
        self._head = head.shortlisted_logits if isinstance(head, ClusteredHead) else head
        self._texts: dict[int, _Text] = {}  # by slot

    def reset(self, slot: int) -> None:
        self._texts.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        for slot, span in spans.items():
            self._texts[slot] = _Text(span.start + len(span), span.features.final[-1:].clone())

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        slots = [node.slot for node in nodes]
        lengths = [self._texts[slot].length for slot in slots]
        layers = zip(self._model.config.readings, self._read_layers, strict=True)
        readers = [_CacheReader(reading, *layer, slots, lengths) for reading, layer in layers]

        def attend(heads: Heads, queries: Tensor) -> Tensor:
            return readers[heads.layer](heads, queries)

        embeds = self._target.embed(torch.tensor([node.token for node in nodes]))
        given = [node.given if node.depth else self._texts[node.slot].final for node in nodes]
        states, head_inputs = self._model(attend, embeds, torch.cat(given))
        for node, state in zip(nodes, states.split(1), strict=True):
            node.state = state
        return self._head(head_inputs)
