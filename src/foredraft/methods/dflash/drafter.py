"""Decoding with DFlash. The cache holds the context; a block goes to scratch, past its end."""

from collections.abc import Mapping, Sequence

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


class DFlashDrafter(Drafter):
    parallel = fixed = True

    def __init__(self, model: DFlash, vocabulary: Tensor, target: Target) -> None:
        config, kernels = model.config, target.kernels
        self.aux_layers, self.max_depth = config.taps, config.depth
        self.vocabulary = vocabulary.to(kernels.device, torch.int32)
        self._model, self._target = model, target
        self._remember, self._run = kernels.compile(model.remember), kernels.compile(model)
        sizes = len(config.windows), config.shape.kv_heads, config.shape.head_dim
        self._cache = PagedKVCache(kernels, *sizes, config.rope)
        self.caches = [self._cache]
        self._lengths: dict[int, int] = {}

    def reset(self, slot: int) -> None:
        self._cache.reset(slot)
        self._lengths.pop(slot, None)

    def observe(self, spans: Mapping[int, Span]) -> None:
        layout = [row for slot, s in spans.items() for row in causal_layout(slot, s.start, len(s))]
        aux_states = torch.cat([span.features.aux_states for span in spans.values()])
        self._remember(self._cache.attend(layout), aux_states)
        self._lengths |= {slot: span.start + len(span) for slot, span in spans.items()}

    def expand(self, guesses: Sequence[DraftNode]) -> Tensor:
        model, tokens = self._model, torch.tensor([guess.token for guess in guesses])
        if guesses[0].depth == 0:
            self._run_blocks(guesses, tokens)
        for guess in guesses:
            guess.state = guess.given
        if model.confidence_head is not None:
            states = torch.stack([guess.state[0][guess.depth] for guess in guesses])
            probs = model.confidence(states, tokens).float().sigmoid().tolist()
            for guess, prob in zip(guesses, probs, strict=True):
                guess.confidence = prob
        logits = torch.stack([guess.state[1][guess.depth] for guess in guesses])
        return model.following(logits, tokens)

    def begin(self, heard: PendingStates) -> RootExpansion:
        model, window = self._model, heard.window
        assert window is not None
        model.remember(
            window.run(heard.starts, heard.next_tokens.shape[1]), heard.features.aux_states
        )
        attend = window.run(heard.starts + heard.counts, model.config.block, causal=False)
        anchors = heard.last(heard.next_tokens.flatten())
        logits = self._blocks(attend, anchors)[1]

        def extend(_: object, depth: int, ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
            rows = logits[:, depth].repeat_interleave(len(ids) // len(logits), dim=0)
            return model.following(rows, ids), given

        return RootExpansion(model.following(logits[:, 0], anchors), logits[:, 0, :1], extend)

    def _blocks(self, attend: Attend, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """[blocks, depth, H] and [blocks, depth, Vd]"""
        model = self._model
        states = model.guessing(
            self._run(attend, model.blocks(anchors, self._target.embed))[0]
        ).clone()
        project = self._target.logits if model.lm_head is None else model.lm_head
        return states, project(states.flatten(0, 1).contiguous()).unflatten(0, states.shape[:2])

    def _run_blocks(self, roots: Sequence[DraftNode], anchors: Tensor) -> None:
        config, layout = self._model.config, []
        for root in roots:
            start = self._lengths[root.slot]
            last = start + config.block - 1
            for at in range(start, last + 1):
                layout.append(TokenPosition(root.slot, at, (at,), ahead=last - at))
        states, logits = self._blocks(self._cache.attend(layout), anchors)
        for root, *block in zip(roots, states, logits, strict=True):
            root.given = block  # [depth, H] and [depth, Vd]
