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
from foredraft.targets.interface import LogitScaling, Target


class _Block(NamedTuple):
    """The outputs of one request's block. It is the `state` of every node in its tree."""

    states: Tensor  # [depth, any]: from `DFlash.confidence_inputs`
    terms: tuple[Tensor, ...]  # each [depth, any]: from `DFlash.position_terms`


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
        self._forward = kernels.compile(model) if model.only_kernel_ops else model
        self._scaling = target.logit_scaling if model.lm_head is None else LogitScaling()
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
        if model.has_confidence:
            states = torch.stack([node.state.states[node.depth] for node in nodes])
            probs = model.confidence(states, tokens).float().sigmoid().tolist()
            for node, prob in zip(nodes, probs, strict=True):
                node.confidence = prob
        by_node = [[term[node.depth] for term in node.state.terms] for node in nodes]
        terms = tuple(torch.stack(rows) for rows in zip(*by_node, strict=True))
        return model.logits_after(terms, tokens)

    def begin(self, pending: PendingStates) -> RootExpansion:
        model = self._model
        window = pending.window
        assert window is not None
        context_attend = window.run(pending.starts, pending.next_tokens.shape[1])
        model.write_context(context_attend, pending.features.aux_states)
        block_attend = window.run(pending.starts + pending.counts, model.config.block, causal=False)
        anchors = pending.last(pending.next_tokens.flatten())
        states, terms = self._run_blocks(block_attend, anchors)

        def extend(_attend: object, depth: int, tokens: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            nodes_per_request = len(tokens) // len(states)
            node_states, *node_terms = (
                each[:, depth].repeat_interleave(nodes_per_request, dim=0)
                for each in (states, *terms)
            )
            return model.logits_after(tuple(node_terms), tokens), node_states

        root_terms = tuple(term[:, 0] for term in terms)
        return RootExpansion(model.logits_after(root_terms, anchors), states[:, 0], extend)

    def confidence(self, states: Tensor, tokens: Tensor) -> Tensor | None:
        if not self._model.has_confidence:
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
        states, terms = self._run_blocks(self._cache.attend(layout), anchors)
        for index, root in enumerate(roots):
            root.state = _Block(states[index], tuple(term[index] for term in terms))

    def _run_blocks(self, attend: Attend, anchors: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The inputs of the confidence, and the position terms. Each is [blocks, depth, any]."""
        model = self._model
        (outputs,) = self._forward(attend, model.embed_blocks(anchors, self._target.embed))
        states = model.draft_states(outputs).clone()  # the next call overwrites `outputs`
        head = self._target.logits if model.lm_head is None else model.lm_head
        rows = states.flatten(0, 1).contiguous()
        logits = head(rows)
        terms = model.position_terms(logits, rows, self._scaling)
        results = (model.confidence_inputs(logits, rows, terms), *terms)
        confidence_inputs, *by_block = (each.unflatten(0, states.shape[:2]) for each in results)
        return confidence_inputs, by_block
