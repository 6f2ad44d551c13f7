"""The hf_sequential tier: transformers' forward and KV cache, one chain at a time.

Each slot keeps its text, and an HF cache that covers a prefix of it. A pass first rewinds the cache
past any rejected draft tokens. Where no cheaper way reaches that far it starts the cache afresh, so
the result is always right and only the cost differs.
"""

import copy
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import Any

from foredraft.core.layout import Layout, TokenPosition
from foredraft.core.span import HiddenStates
from foredraft.targets.hf.model import HFModel, HFTarget
from foredraft.targets.interface import Media, UnsupportedModel

# Restoring a snapshot drops accepted tokens from the cache too, so later passes run them again.
# Once there are more than this many, they get a pass of their own.
_MAX_UNCACHED_TOKENS = 8


class Rollback(Enum):
    """The ways to take rejected draft tokens out of an HF cache, fastest first.

    Each value completes the log's "undone by ...".
    """

    CROP = "cropping its cache"
    # Mamba's parallel scan drops the state that it is given, and its recording loop does not.
    CROP_EACH = "cropping a record of each token's state"
    SNAPSHOT = "copies of its state"
    STEPWISE = "copies of its state, one token a pass, so drafting gains nothing"
    RERUN = "running the whole text at each step, which is slow"


_CROPPING = (Rollback.CROP, Rollback.CROP_EACH)
# With these, only a pass on an empty cache takes many tokens at once.
_TOKEN_BY_TOKEN = (Rollback.CROP_EACH, Rollback.STEPWISE)


@dataclass
class _Sequence:
    """One slot's text and HF cache."""

    tokens: list[int] = field(default_factory=list)  # the last pass's draft tokens included
    draft_start: int = 0  # the index in `tokens` of the first of those
    media: Media | None = None
    cache: Any = None
    num_cached: int = 0  # how many tokens the cache covers
    long_rope: bool = False  # whether the cache was built with LongRoPE's long frequencies
    min_crop_length: int | None = None  # how far back the last pass can be cropped, if at all
    snapshots: dict[int, Any] = field(default_factory=dict)  # copies of the cache, by `num_cached`

    def drop_cache(self) -> None:
        self.cache = None
        self.num_cached = 0
        self.min_crop_length = None


class HFSequentialTarget(HFTarget):
    """A `Target` for any causal HF model. A batch's requests take turns, each with a chain."""

    branches = False

    def __init__(self, hf_model: HFModel, rollback: Rollback) -> None:
        super().__init__(hf_model)
        if rollback is not Rollback.RERUN and not hf_model.cache_name:
            raise UnsupportedModel("it takes no cache")
        if rollback in _CROPPING and hf_model.config.cross_attends:
            raise UnsupportedModel("cropping would cut its images' keys")
        self.rollback = rollback
        self._rope_switch = hf_model.config.rope_switch
        self._sequences: dict[int, _Sequence] = {}  # by slot

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        parts = []
        placed_tokens = zip(tokens, layout, strict=True)
        for slot, chain in groupby(placed_tokens, key=lambda pair: pair[1].slot):
            chain_tokens, chain_layout = zip(*chain, strict=True)
            sequence = self._sequences.setdefault(slot, _Sequence())
            start = chain_layout[0].position
            if start == 0:
                sequence.media = media
            self._append_chain(sequence, chain_tokens, chain_layout)
            parts += self._run_from(sequence, start, aux_layers)
        return HiddenStates.join(parts)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """A chain has nothing to move. The next pass's positions show how much was accepted."""

    def reset(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def _append_chain(
        self, sequence: _Sequence, tokens: Sequence[int], layout: Sequence[TokenPosition]
    ) -> None:
        """Replace the text from the chain's first position on, and rewind the cache to there."""
        start = layout[0].position
        assert layout[-1].position == start + len(layout) - 1, "this tier takes only chains"
        self._rewind(sequence, start)
        sequence.tokens[start:] = tokens
        sequence.snapshots = {}
        # A draft token's branch holds its ancestors too. Any other token's holds only itself.
        sequence.draft_start = start + sum(len(token.branch) == 1 for token in layout)
        if sequence.media:
            # A pass from the start of the text would look for another image at a drafted
            # placeholder, so an ordinary token runs in its place.
            placeholders = self._hf_model.config.placeholders
            for index in range(sequence.draft_start, len(sequence.tokens)):
                if sequence.tokens[index] in placeholders:
                    sequence.tokens[index] = 0

    def _run_from(
        self, sequence: _Sequence, start: int, aux_layers: tuple[int, ...]
    ) -> list[HiddenStates]:
        """The hidden states of the tokens from `start` on, in one part for each HF pass."""
        num_uncached = sequence.draft_start - sequence.num_cached
        if self.rollback in _TOKEN_BY_TOKEN and num_uncached > _MAX_UNCACHED_TOKENS:
            sequence.drop_cache()
        parts = []
        done = start
        for end in self._pass_ends(sequence, start):
            hidden_states = self._run_pass(sequence, end, aux_layers)
            # A pass may also cover earlier tokens. Each position keeps its first result.
            num_new = end - done
            if num_new > 0:
                parts.append(hidden_states[len(hidden_states) - num_new :])
                done = end
        return parts

    def _pass_ends(self, sequence: _Sequence, start: int) -> list[int]:
        """The text lengths at which the HF passes stop, ascending. Usually there is one pass."""
        length = len(sequence.tokens)
        has_drafts = sequence.draft_start < length
        cache_lags = sequence.num_cached == 0 or start - sequence.num_cached > _MAX_UNCACHED_TOKENS
        ends = {length}
        if self.rollback is Rollback.STEPWISE:
            first_end = sequence.num_cached + 1 if sequence.num_cached else sequence.draft_start
            ends.update(range(first_end, length))
        elif has_drafts and cache_lags and self.rollback is not Rollback.RERUN:
            # Bring the cache up to date first, so that a rejection does not undo that work.
            ends.add(start if start > 0 else sequence.draft_start)
        # Draft tokens past LongRoPE's switch must not change the results of the tokens before it.
        if self._rope_switch and has_drafts and start < self._rope_switch < length:
            ends.add(self._rope_switch)
        return sorted(ends)

    def _run_pass(self, sequence: _Sequence, end: int, aux_layers: tuple[int, ...]) -> HiddenStates:
        """Run the tokens before `end` that the cache does not cover, and add them to it."""
        hf_model = self._hf_model
        text = sequence.tokens[:end]
        if self.rollback is Rollback.RERUN:
            hidden_states, _ = hf_model.run(
                hf_model.prepare_inputs(text, sequence.media), aux_layers
            )
            return hidden_states

        self._rewind(sequence, sequence.num_cached)  # drops what was recorded for the last pass
        long_rope = self._rope_switch is not None and end > self._rope_switch
        if long_rope != sequence.long_rope:  # every cached key has the wrong frequencies
            sequence.drop_cache()
            sequence.snapshots = {}
            sequence.long_rope = long_rope
        is_first_pass = sequence.num_cached == 0
        if is_first_pass:
            sequence.cache = self._new_cache()
        else:
            self._prepare_rollback(sequence, end)

        inputs = hf_model.prepare_inputs(
            text,
            sequence.media,
            cache=sequence.cache,
            num_cached=sequence.num_cached,
            use_cache=True,
        )
        hidden_states, output = hf_model.run(inputs, aux_layers, return_output=is_first_pass)
        if is_first_pass:  # some models make a cache of their own kind
            sequence.cache = output.get(hf_model.cache_name, sequence.cache)
            if sequence.cache is None:
                raise UnsupportedModel("it returns no cache")
        sequence.num_cached = end
        return hidden_states

    def _prepare_rollback(self, sequence: _Sequence, end: int) -> None:
        """Save what `_rewind` needs to take back the draft tokens of a pass up to `end`."""
        num_drafts = max(0, end - max(sequence.draft_start, sequence.num_cached))
        if self.rollback in _CROPPING:
            num_recorded = (
                num_drafts if self.rollback is Rollback.CROP else end - sequence.num_cached
            )
            _record_states(sequence.cache, num_recorded)
            sequence.min_crop_length = end - num_drafts
        elif num_drafts:
            sequence.snapshots[sequence.num_cached] = _snapshot(sequence.cache)

    def _rewind(self, sequence: _Sequence, length: int) -> None:
        """Make the cache cover at most `length` tokens: crop it, restore a snapshot, or drop it."""
        min_length = sequence.min_crop_length
        if min_length is not None and min_length <= length <= sequence.num_cached:
            sequence.cache.crop(length - sequence.num_cached)  # a negative count, or zero
            sequence.num_cached = length
            sequence.min_crop_length = None
        elif length < sequence.num_cached:
            sequence.drop_cache()
            usable = [num_cached for num_cached in sequence.snapshots if num_cached <= length]
            if usable:
                sequence.num_cached = max(usable)
                sequence.cache = sequence.snapshots.pop(sequence.num_cached)

    def _new_cache(self) -> Any:
        """An empty `DynamicCache`, or None if the model makes a cache of its own."""
        from transformers import DynamicCache

        model = self._hf_model.model
        if not model._supports_default_dynamic_cache():
            return None
        if self._hf_model.config.layer_kinds:
            return DynamicCache(config=model.config.get_text_config(decoder=True))
        # A stray sliding_window would make the cache forget keys that the model's mask still sees.
        return DynamicCache(config=None)


def _record_states(cache: Any, num_tokens: int) -> None:
    """Have the cache keep what it needs to crop the next pass's last `num_tokens`."""
    if not _can_crop(cache):
        raise UnsupportedModel("its cache cannot be cropped")
    if inspect.signature(cache.activate_past_recording).parameters:
        cache.activate_past_recording(recurrent_states_to_keep=num_tokens)
    else:  # transformers 5.17 records no recurrent states
        cache.activate_past_recording()


def _can_crop(cache: Any) -> bool:
    if not getattr(cache, "is_croppable", False):
        return False
    # A model's own kind of layer may inherit a crop that knows nothing of its other state.
    layer_classes = {type(layer) for layer in getattr(cache, "layers", ())}
    return all(
        layer_class.__module__ == "transformers.cache_utils" or "crop" in vars(layer_class)
        for layer_class in layer_classes
    )


def _snapshot(cache: Any) -> Any:
    """A copy of the cache that later passes leave unchanged.

    Recurrent states are written in place, so they are copied. A dynamic layer's keys and values
    are replaced by new tensors, so they are shared.
    """
    shared = [
        tensor
        for layer in getattr(cache, "layers", ())
        if not getattr(layer, "is_compileable", True)
        for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None))
    ]
    return copy.deepcopy(cache, memo={id(tensor): tensor for tensor in shared})
