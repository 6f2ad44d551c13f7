"""Decoding with DFlash."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.layout import TokenPosition, causal_layout
from foredraft.core.span import Span
from foredraft.kernels.operands import Attend
from foredraft.methods.base import Drafter, PendingStates, RootExpansion
from foredraft.methods.dflash.model import DFlash
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.interface import Target


class _Block(NamedTuple):
    """The outputs of one request's block. It is the `state` of every node in its tree."""

    states: Tensor  # [depth, H]
    logits: Tensor  # [depth, Vd], without the Markov term


class DFlashDrafter(Drafter):
    """Runs one block for each root, and answers every deeper node from that block's outputs.

    The KV cache holds the context. A block's keys and values go to scratch entries past its end.
    """

    parallel = True
    fixed = True

    def __init__(self, model: DFlash, vocabulary: Tensor, target: Target) -> None:
        config = model.config
        kernels = target.kernels
        self.aux_layers = config.taps
        self.max_depth = config.depth
        self.vocabulary = vocabulary.to(kernels.device, torch.int32)
        self._model = model
        self._target = target
        self._write_context = kernels.compile(model.write_context)
        self._forward = kernels.compile(model)
        self._cache = PagedKVCache(
            kernels, len(config.windows), config.shape.kv_heads, config.shape.head_dim, config.rope
        )
        self.caches = [self._cache]
        self._lengths: dict[int, int] = {}  # committed positions, by slot

    def reset(self, slot: int) -> None:
        self._cache.reset(slot)
        self._lengths.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        layout = []
        for slot, span in spans.items():
            layout += causal_layout(slot, span.start, len(span))
        aux_states = torch.cat([span.features.aux_states for span in spans.values()])
        self._write_context(self._cache.attend(layout), aux_states)
        for slot, span in spans.items():
            self._lengths[slot] = span.start + len(span)

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        model = self._model
        tokens = torch.tensor([node.token for node in nodes])
        if nodes[0].depth == 0:
            self._expand_roots(nodes, anchors=tokens)
        else:
            for node in nodes:
                node.state = node.given
        if model.confidence_head is not None:
            states = torch.stack([node.state.states[node.depth] for node in nodes])
            probs = model.confidence(states, tokens).float().sigmoid().tolist()
            for node, prob in zip(nodes, probs, strict=True):
                node.confidence = prob
        logits = torch.stack([node.state.logits[node.depth] for node in nodes])
        return model.add_markov_term(logits, tokens)

    def begin(self, pending: PendingStates) -> RootExpansion:
        model = self._model
        window = pending.window
        assert window is not None
        context_attend = window.run(pending.starts, pending.next_tokens.shape[1])
        model.write_context(context_attend, pending.features.aux_states)
        block_attend = window.run(pending.starts + pending.counts, model.config.block, causal=False)
        anchors = pending.last(pending.next_tokens.flatten())
        states, logits = self._run_blocks(block_attend, anchors)

        def extend(_attend: object, depth: int, tokens: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            nodes_per_request = len(tokens) // len(logits)
            node_logits = logits[:, depth].repeat_interleave(nodes_per_request, dim=0)
            node_states = states[:, depth].repeat_interleave(nodes_per_request, dim=0)
            return model.add_markov_term(node_logits, tokens), node_states

        return RootExpansion(model.add_markov_term(logits[:, 0], anchors), states[:, 0], extend)

    def confidence(self, states: Tensor, tokens: Tensor) -> Tensor | None:
        if self._model.confidence_head is None:
            return None
        return self._model.confidence(states, tokens).float().sigmoid()

    def _expand_roots(self, roots: Sequence[DraftNode], anchors: Tensor) -> None:
        """Run the block that follows each root's context, and keep it as the root's state."""
        layout = []
        for root in roots:
            first = self._lengths[root.slot]
            last = first + self._model.config.block - 1
            for entry in range(first, last + 1):
                layout.append(TokenPosition(root.slot, entry, (entry,), ahead=last - entry))
        states, logits = self._run_blocks(self._cache.attend(layout), anchors)
        for root, block_states, block_logits in zip(roots, states, logits, strict=True):
            root.state = _Block(block_states, block_logits)

    def _run_blocks(self, attend: Attend, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """States [blocks, depth, H] and logits [blocks, depth, Vd], without the Markov term."""
        model = self._model
        (outputs,) = self._forward(attend, model.embed_blocks(anchors, self._target.embed))
        states = model.draft_states(outputs).clone()  # the next call overwrites `outputs`
        head = self._target.logits if model.lm_head is None else model.lm_head
        logits = head(states.flatten(0, 1).contiguous())
        return states, logits.unflatten(0, states.shape[:2])
