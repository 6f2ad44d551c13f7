"""Decoding with a smaller model. It reads the tokens alone, the pending one included."""

import re
from collections.abc import Mapping, Sequence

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
    """Drafters often borrow a language model's type, but they say what else they are."""
    config = files.raw
    marks = re.search("draft|eagle|dspark|medusa|speculat", " ".join(config).lower())
    names = re.search("Draft|Eagle|Spark|Medusa|Speculat", str(config.get("architectures")))
    return "model_type" in config and not marks and not names


class AssistantDrafter(Drafter):
    def __init__(self, model: Target, target: Target) -> None:
        self._model, self._size = model, min(model.spec.vocabulary, target.spec.vocabulary)
        self.aux_layers, self.caches = (), model.caches
        self.vocabulary = torch.arange(self._size, dtype=torch.int32, device=target.kernels.device)
        self._roots: dict[
            int, tuple[TokenPosition, Tensor]
        ] = {}  # what its children see; its final state
        self._scratch: dict[int, int] = {}  # each slot's next free entry

    def reset(self, slot: int) -> None:
        self._model.reset(slot)
        self._roots.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        layout, tokens, ends = [], [], {}
        for slot, span in spans.items():
            skip = 1 if span.start else 0  # the last span ended with this token
            layout += causal_layout(slot, span.start + skip, len(span.tokens) - skip)
            tokens += span.tokens[skip:]
            ends[slot], self._scratch[slot] = len(tokens), span.start + len(span.tokens)
        final = self._run(layout, tokens)
        for slot, end in ends.items():
            self._roots[slot] = TokenPosition(slot, self._scratch[slot], ()), final[end - 1].clone()

    def expand(self, guesses: Sequence[DraftNode]) -> Tensor:
        if guesses[0].depth == 0:
            for guess in guesses:
                guess.state = self._roots[guess.slot][0]
            final = torch.stack([self._roots[guess.slot][1] for guess in guesses])
        else:
            for guess in guesses:
                guess.state = guess.given.child(self._scratch[guess.slot])
                self._scratch[guess.slot] += 1
            final = self._run([g.state for g in guesses], [g.token for g in guesses])
        return self._model.logits(final)[:, : self._size].contiguous()

    def _run(self, layout: Layout, tokens: list[int]) -> Tensor:
        """Final states. Past its own context it has no idea, which zeros say."""
        model = self._model
        final = model.kernels.place(torch.zeros(len(layout), model.spec.end_widths[1]))
        if within := [at for at, row in enumerate(layout) if row.position < model.spec.context]:
            # A target's padded or image tokens may lie outside this vocabulary.
            ids = [min(tokens[at], self._size - 1) for at in within]
            final[within] = model.forward(ids, [layout[at] for at in within], ()).final
        return final


class SavedAssistant:
    def __init__(self, files: DrafterFiles, source: TargetSource, _: object) -> None:
        name = files.name
        self._source = source.beside(name)
        ours, theirs = (
            {index: token for token, index in each.tokenizer.get_vocab().items()}
            for each in (self._source, source)
        )
        # One may add tokens at the end, as a chat model does to its base.
        for index in sorted(ours.keys() & theirs.keys()):
            if ours[index] != theirs[index]:
                raise ForedraftError(
                    f"drafter {name} has another vocabulary than {source.spec.name} (token {index} "
                    f"is {ours[index]!r}, not {theirs[index]!r}); use a model of the same family"
                )

    def load(self, target: Target) -> AssistantDrafter:
        model = self._source.load()
        if not model.branches:
            raise ForedraftError(
                f"drafter {model.spec.name} runs on the opaque tier, which cannot take back "
                "several passes cheaply; use a trained drafter"
            )
        return AssistantDrafter(model, target)
