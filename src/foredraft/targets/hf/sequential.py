"""The opaque tier: the transformers forward and cache, one chain at a time.

Each slot keeps its text, and a cache that covers some start of it. A pass first winds the cache
back to text that still stands. Where no cheaper way reaches that far it starts the cache afresh,
so the result is always right and only the cost differs.
"""

import copy
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import Any

from foredraft.core.layout import Layout
from foredraft.core.span import HiddenStates
from foredraft.targets.hf.model import HFModel, HFTarget
from foredraft.targets.interface import Media, UnsupportedModel

_BACKLOG = 8  # accepted tokens that may ride along with later passes before they get their own


class Rollback(Enum):
    """Fastest first."""

    CROP = "cropping its cache"
    # Mamba's parallel scan drops the state that it is given, and its recording loop does not.
    CROP_EACH = "cropping a record of each token's state"
    SNAPSHOT = "copies of its state"
    STEPWISE = "copies of its state, one token a pass, so drafting gains nothing"
    RERUN = "running the whole text at each step, which is slow"


_CROPPING = (Rollback.CROP, Rollback.CROP_EACH)


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    media: Media | None = None
    cache: Any = None
    cached: int = 0  # tokens that the cache covers
    long: bool = False  # whether it was built past LongRoPE's switch
    floor: int | None = None  # how far back the last pass can be cropped
    snapshots: dict[int, Any] = field(default_factory=dict)  # by the tokens that each covers

    def forget(self) -> None:
        self.cache, self.cached, self.floor = None, 0, None


class HFSequentialTarget(HFTarget):
    branches = False

    def __init__(self, hf_model: HFModel, rollback: Rollback) -> None:
        super().__init__(hf_model)
        if rollback is not Rollback.RERUN and not hf_model.cache_name:
            raise UnsupportedModel("it takes no cache")
        if rollback in _CROPPING and hf_model.config.cross_attends:
            raise UnsupportedModel("cropping would cut its images' keys")
        self._rollback, self._switch = rollback, hf_model.config.rope_switch
        self._kv_manager: dict[int, _Slot] = {}

    def forward(
        self,
        tokens: Sequence[int],
        layout: Layout,
        aux_layers: tuple[int, ...],
        media: Media | None = None,
    ) -> HiddenStates:
        parts = []
        for number, group in groupby(zip(tokens, layout, strict=True), lambda pair: pair[1].slot):
            new, rows = zip(*group, strict=True)
            start, slot = rows[0].position, self._kv_manager.setdefault(number, _Slot())
            assert rows[-1].position == start + len(rows) - 1, "this tier takes only chains"
            self._rewind(slot, start)
            slot.tokens[start:], slot.snapshots = new, {}
            slot.media = media if start == 0 else slot.media
            sure = start + sum(len(row.branch) == 1 for row in rows)  # guesses have ancestors
            if slot.media:  # a pass from the start would look for another image at such a guess
                marks = self._hf_model.config.placeholders
                slot.tokens[sure:] = [
                    0 if token in marks else token for token in slot.tokens[sure:]
                ]
            ran = [self._run(slot, end, sure, aux_layers) for end in self._ends(slot, start, sure)]
            # A pass may also cover earlier rows: keep each position's first result.
            done = start
            for end, features in ran:
                if end > done:
                    parts.append(features[len(features) - (end - done) :])
                    done = end
        return HiddenStates.join(parts)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """Nothing to move in a chain. The next pass says where the text stands."""

    def reset(self, slot: int) -> None:
        self._kv_manager.pop(slot, None)

    def _ends(self, slot: _Slot, start: int, sure: int) -> list[int]:
        """Where each pass stops."""
        end = len(slot.tokens)
        ends = {end}
        serial = self._rollback in (Rollback.CROP_EACH, Rollback.STEPWISE)
        if serial and sure - slot.cached > _BACKLOG:
            slot.forget()  # only a first pass takes many tokens at once
        lagging = not slot.cached or start - slot.cached > _BACKLOG
        if self._rollback is Rollback.STEPWISE:
            ends.update(range(slot.cached + 1 if slot.cached else sure, end))
        elif sure < end and self._rollback is not Rollback.RERUN and lagging:
            ends.add(start or sure)
        if self._switch and sure < end and start < self._switch < end:
            ends.add(self._switch)
        return sorted(ends)

    def _run(
        self, slot: _Slot, end: int, sure: int, aux_layers: tuple[int, ...]
    ) -> tuple[int, HiddenStates]:
        hf_model, long = self._hf_model, bool(self._switch and end > self._switch)
        if self._rollback is Rollback.RERUN:
            return end, hf_model.run(hf_model.inputs(slot.tokens[:end], slot.media), aux_layers)[0]

        self._rewind(slot, slot.cached)  # drops what was recorded for the last pass
        if long != slot.long:
            slot.forget()
            slot.long, slot.snapshots = long, {}
        first, guesses = not slot.cached, max(0, end - max(sure, slot.cached))
        if first:
            slot.cache = self._new_cache()
        elif self._rollback in _CROPPING:
            _record(slot.cache, guesses if self._rollback is Rollback.CROP else end - slot.cached)
            slot.floor = end - guesses
        elif guesses:
            slot.snapshots[slot.cached] = _snapshot(slot.cache)

        inputs = hf_model.inputs(slot.tokens[:end], slot.media, slot.cache, slot.cached, True)
        features, output = hf_model.run(inputs, aux_layers, finish=first)
        if first:  # some models make a cache of their own kind
            slot.cache = output.get(hf_model.cache_name, slot.cache)
            if slot.cache is None:
                raise UnsupportedModel("it returns no cache")
        slot.cached = end
        return end, features

    def _rewind(self, slot: _Slot, length: int) -> None:
        if slot.floor is not None and slot.floor <= length <= slot.cached:
            slot.cache.crop(length - slot.cached)
            slot.cached, slot.floor = length, None
        elif length < slot.cached:
            slot.forget()
            if reachable := [covered for covered in slot.snapshots if covered <= length]:
                slot.cached = max(reachable)
                slot.cache = slot.snapshots.pop(slot.cached)

    def _new_cache(self) -> Any:
        from transformers import DynamicCache

        model = self._hf_model.model
        if not model._supports_default_dynamic_cache():
            return None
        # A stray sliding_window would make the cache forget keys that the model's mask still sees.
        typed = self._hf_model.config.layer_kinds
        return DynamicCache(config=model.config.get_text_config(decoder=True) if typed else None)


def _record(cache: Any, tokens: int) -> None:
    """Have the cache keep what it needs to take back the next pass's last `tokens`."""
    # A model's own kind of layer may inherit a crop that knows nothing of its other state.
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    foreign = (kind for kind in kinds if kind.__module__ != "transformers.cache_utils")
    if not getattr(cache, "is_croppable", False) or any("crop" not in vars(k) for k in foreign):
        raise UnsupportedModel("its cache cannot be cropped")
    if inspect.signature(cache.activate_past_recording).parameters:
        cache.activate_past_recording(recurrent_states_to_keep=tokens)
    else:
        cache.activate_past_recording()


def _snapshot(cache: Any) -> Any:
    """Recurrent states are written in place. Keys and values are replaced, so they are shared."""
    shared = [
        tensor
        for layer in getattr(cache, "layers", ())
        if not getattr(layer, "is_compileable", True)
        for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None))
    ]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared})
