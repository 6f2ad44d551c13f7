"""Decoding with a smaller language model as the drafter."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.span import Span
from foredraft.methods.base import Drafter
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.targets.interface import Target
from foredraft.targets.source import TargetSource


def recognizes(files: DrafterFiles) -> bool:
    """Whether the files are those of an ordinary language model.

    A trained drafter often has a language model's `model_type`, but then some key or architecture
    in its config shows what it is.
    """
    config = files.raw
    if re.search("draft|eagle|dspark|medusa|speculat", " ".join(config).lower()):
        return False
    if re.search("Draft|Eagle|Spark|Medusa|Speculat", str(config.get("architectures"))):
        return False
    return "model_type" in config


class _Root(NamedTuple):
    """The model's output at a slot's pending token."""

    position: TokenPosition  # the KV cache entries that the root's children attend to
    final: Tensor  # [H]: the final hidden state


class AssistantDrafter(Drafter):
    """Drafts by running a whole language model, through the same interface as a target.

    It reads only tokens, the pending one included, and none of the target's hidden states. A
    node's `state` is its `TokenPosition`.
    """

    def __init__(self, model: Target, target: Target) -> None:
        self._model = model
        self._vocab_size = min(model.spec.vocabulary, target.spec.vocabulary)
        self._roots: dict[int, _Root] = {}  # by slot
        self._next_scratch: dict[int, int] = {}  # by slot: its next free KV cache entry
        self.aux_layers = ()
        self.caches = model.caches
        self.vocabulary = torch.arange(
            self._vocab_size, dtype=torch.int32, device=target.kernels.device
        )

    def reset(self, slot: int) -> None:
        self._model.reset(slot)
        self._roots.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        layout: Layout = []
        tokens: list[int] = []
        last_indices = {}
        for slot, span in spans.items():
            # A later span starts with the token that ended the one before, which has been run.
            num_seen = 1 if span.start else 0
            layout += causal_layout(slot, span.start + num_seen, len(span.tokens) - num_seen)
            tokens += span.tokens[num_seen:]
            last_indices[slot] = len(tokens) - 1
            self._next_scratch[slot] = span.start + len(span.tokens)
        final = self._run(layout, tokens)
        for slot, index in last_indices.items():
            position = TokenPosition(slot, self._next_scratch[slot], ())
            self._roots[slot] = _Root(position, final[index].clone())

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        if nodes[0].depth == 0:  # `observe` has run the roots already
            for node in nodes:
                node.state = self._roots[node.slot].position
            final = torch.stack([self._roots[node.slot].final for node in nodes])
        else:
            for node in nodes:
                node.state = node.given.child(self._next_scratch[node.slot])
                self._next_scratch[node.slot] += 1
            final = self._run([node.state for node in nodes], [node.token for node in nodes])
        return self._model.logits(final)[:, : self._vocab_size].contiguous()

    def _run(self, layout: Layout, tokens: list[int]) -> Tensor:
        """The final hidden states [T, H]. They are zero for tokens past the model's context."""
        model = self._model
        _, final_width = model.spec.end_widths
        final = model.kernels.place(torch.zeros(len(layout), final_width))
        in_context = [
            index for index, place in enumerate(layout) if place.position < model.spec.context
        ]
        if in_context:
            # The target's padding and image tokens may lie outside this model's vocabulary.
            ids = [min(tokens[index], self._vocab_size - 1) for index in in_context]
            places = [layout[index] for index in in_context]
            final[in_context] = model.forward(ids, places, ()).final
        return final


class SavedAssistant:
    """A language model on disk whose token ids were checked against the target's."""

    def __init__(self, files: DrafterFiles, source: TargetSource, options: object) -> None:
        self._source = source.beside(files.name)
        ours = _tokens_by_id(self._source)
        theirs = _tokens_by_id(source)
        # Either may have extra tokens at the end, as a chat model has over its base model.
        for token_id in sorted(ours.keys() & theirs.keys()):
            if ours[token_id] != theirs[token_id]:
                raise ForedraftError(
                    f"drafter {files.name} has another vocabulary than {source.spec.name} "
                    f"(token {token_id} is {ours[token_id]!r}, not {theirs[token_id]!r}); "
                    "use a model of the same family"
                )

    def load(self, target: Target) -> AssistantDrafter:
        model = self._source.load()
        if not model.branches:
            raise ForedraftError(
                f"drafter {model.spec.name} runs on the opaque tier, which cannot take back "
                "several passes cheaply; use a trained drafter"
            )
        return AssistantDrafter(model, target)


def _tokens_by_id(source: TargetSource) -> dict[int, str]:
    return {token_id: token for token, token_id in source.tokenizer.get_vocab().items()}
