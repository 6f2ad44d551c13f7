"""Decoding with a smaller language model as the drafter."""

import logging
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.options import Options
from foredraft.core.span import Span
from foredraft.methods.assistant.cut_head import CutHead
from foredraft.methods.base import Drafter
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.targets.interface import Target
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

# How a vocabulary names the tokens that it keeps for later use, such as <unused7> or [control_8].
_RESERVED_TOKEN = re.compile(r"<\D.*\d>|\[\D.*\d\]")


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


class AssistantOptions(Options):
    """The options of a smaller model as the drafter."""

    cut_head: bool = True
    """Score only likely tokens and the text's own, in a quantised smaller model that drafts."""


class AssistantDrafter(Drafter):
    """Drafts by running a whole language model, through the same interface as a target.

    It reads only tokens, the pending one included, and none of the target's hidden states. A
    node's `state` is its `TokenPosition`.
    """

    expands_chains = True

    def __init__(self, model: Target, vocab_size: int, cut_head: CutHead | None = None) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._cut_head = cut_head
        self._root_finals: dict[int, Tensor] = {}  # by slot: the final hidden state [H] at its root
        self._lengths: dict[int, int] = {}  # by slot: the tokens of its text, the root included
        self._next_scratch: dict[int, int] = {}  # by slot: its next free KV cache entry
        self.aux_layers = ()
        self.caches = model.caches
        for cache in self.caches:
            if cache.states:
                cache.states.lead = 1  # it has run the target's pending token
        self.vocabulary = torch.arange(vocab_size, dtype=torch.int32, device=model.kernels.device)

    def reset(self, slot: int) -> None:
        self._model.reset(slot)
        self._root_finals.pop(slot, None)
        if self._cut_head:
            self._cut_head.reset(slot)

    def inherit(self, slot: int, tokens: Sequence[int]) -> None:
        if self._cut_head and len(tokens) > 1:  # a span from position 0 brings its first token
            self._cut_head.extend(slot, tokens)

    def observe(self, spans: Mapping[int, Span]) -> None:
        self._run(spans, ())

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        return self.observe_and_expand({}, nodes)

    def observe_and_expand(self, spans: Mapping[int, Span], nodes: Sequence[DraftNode]) -> Tensor:
        roots = [node for node in nodes if node.depth == 0]
        final = self._run(spans, nodes)
        if roots:
            root_finals = torch.stack([self._root_finals[root.slot] for root in roots])
            final = torch.cat([root_finals, final])
        if self._cut_head:
            return self._cut_head(final, [node.slot for node in nodes])
        return self._model.logits(final)[:, : self._vocab_size].contiguous()

    def _run(self, spans: Mapping[int, Span], nodes: Sequence[DraftNode]) -> Tensor:
        """One pass over the spans and the nodes below the roots, whose final states it returns."""
        layout: Layout = []
        tokens: list[int] = []
        root_indices = {}
        for slot, span in spans.items():
            # A later span starts with the token that ended the one before, which has been run.
            num_seen = 1 if span.start else 0
            new_tokens = span.tokens[num_seen:]
            layout += causal_layout(slot, span.start + num_seen, len(new_tokens))
            tokens += new_tokens
            root_indices[slot] = len(tokens) - 1
            self._lengths[slot] = self._next_scratch[slot] = span.start + len(span.tokens)
            if self._cut_head:
                self._cut_head.extend(slot, new_tokens)
        num_committed = len(tokens)

        for node in nodes:
            self._place(node)
            if node.depth > 0:
                layout.append(node.state)
                tokens.append(node.token)
        final = self._forward(layout, tokens)
        for slot, index in root_indices.items():
            self._root_finals[slot] = final[index].clone()
        return final[num_committed:] if num_committed else final

    def _place(self, node: DraftNode) -> None:
        """Give a node its place in the KV cache. A root has one already, as a committed token."""
        if node.depth == 0:
            node.state = TokenPosition(node.slot, self._lengths[node.slot], ())
        else:
            node.state = node.given.child(self._next_scratch[node.slot])
            self._next_scratch[node.slot] += 1
        for child in node.children.values():  # it may be in this same pass
            child.given = node.state

    def _forward(self, layout: Layout, tokens: list[int]) -> Tensor:
        """The final hidden states [T, H]. They are zero for tokens past the model's context."""
        model = self._model
        # The target's padding and image tokens may lie outside this model's vocabulary.
        ids = [min(token, self._vocab_size - 1) for token in tokens]
        in_context = [
            index for index, place in enumerate(layout) if place.position < model.spec.context
        ]
        if in_context and len(in_context) == len(layout):
            return model.forward(ids, layout, ()).final
        _, final_width = model.spec.end_widths
        final = model.kernels.place(torch.zeros(len(layout), final_width))
        if in_context:
            ids = [ids[index] for index in in_context]
            places = [layout[index] for index in in_context]
            final[in_context] = model.forward(ids, places, ()).final
        return final


class SavedAssistant:
    """A language model on disk whose token ids were checked against the target's."""

    def __init__(
        self, files: DrafterFiles, source: TargetSource, options: AssistantOptions
    ) -> None:
        self._options = options
        self._source = source.beside(files.name)
        ours = _tokens_by_id(self._source)
        theirs = _tokens_by_id(source)
        # Either may have extra tokens at the end, as a chat model has over its base model.
        shared_ids = sorted(ours.keys() & theirs.keys())
        differing = [token_id for token_id in shared_ids if ours[token_id] != theirs[token_id]]
        # A fine-tune may rename special tokens. Their ids are passed on as they are.
        special: set[int] = set()
        if differing:
            special = _special_ids(self._source, ours) & _special_ids(source, theirs)
        for token_id in differing:
            if token_id not in special:
                raise ForedraftError(
                    f"drafter {files.name} has another vocabulary than {source.spec.name} "
                    f"(token {token_id} is {ours[token_id]!r}, not {theirs[token_id]!r}); "
                    "use a model of the same family"
                )
        self._renamed = [(ours[token_id], theirs[token_id]) for token_id in differing]

    def load(self, target: Target) -> AssistantDrafter:
        model = self._source.load()
        if not model.branches:
            raise ForedraftError(
                f"drafter {model.spec.name} runs on the opaque tier, which cannot take back "
                "several passes cheaply; use a trained drafter"
            )
        if self._renamed:
            log.info(
                "The drafter has other names for %d of the target's special tokens, such as %r "
                "for %r.",
                len(self._renamed),
                *self._renamed[0],
            )
        vocab_size = min(model.spec.vocabulary, target.spec.vocabulary)
        cut_head = None
        is_quantised = self._source.quantize == "all" or self._source.has_blocks
        if self._options.cut_head and is_quantised and CutHead.suits(model, vocab_size):
            cut_head = CutHead(model, self._source.tokenizer, vocab_size)
        return AssistantDrafter(model, vocab_size, cut_head)


def _tokens_by_id(source: TargetSource) -> dict[int, str]:
    return {token_id: token for token, token_id in source.tokenizer.get_vocab().items()}


def _special_ids(source: TargetSource, tokens: Mapping[int, str]) -> set[int]:
    """Those of the added and the reserved tokens. A chat's markers are not always flagged."""
    reserved = {token_id for token_id, name in tokens.items() if _RESERVED_TOKEN.fullmatch(name)}
    return reserved | set(source.tokenizer.added_tokens_decoder)
