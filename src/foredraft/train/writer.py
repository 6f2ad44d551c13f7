"""The target answers the prompts, and the features are kept from those same passes."""

import logging
import math
import time
from contextlib import closing

from foredraft.core.progress import progress_bar
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.core.span import Features
from foredraft.data.chat import Encoded
from foredraft.data.features import FeatureStore
from foredraft.engine.loop import Loop
from foredraft.engine.request import Request
from foredraft.engine.slots import WarmSlots
from foredraft.targets.interface import Target
from foredraft.train.options import Training
from foredraft.train.prompts import PromptSupply

log = logging.getLogger(__name__)

_HOLD_OUT_EVERY, _HOLD_OUT_MOST = 20, 128
_SMALLEST_BATCH = 6


class Writer:
    def __init__(
        self,
        target: Target,
        taps: tuple[int, ...],
        end_tokens: frozenset[int],
        prompts: PromptSupply,
        options: Training,
        training: FeatureStore,
        held_out: FeatureStore,
    ) -> None:
        self._loop = Loop(target, WarmSlots(target), options.write_batch_size, taps=taps)
        self._end_tokens, self._prompts, self._options = end_tokens, prompts, options
        self._training, self._held_out = training, held_out
        self._stores: dict[Request, FeatureStore] = {}  # for each answer under way
        self._drawn = self._answers = self._finished_rows = self._answer_tokens = 0

    def write(self, limit: int | None, seconds: float | None) -> None:
        """Until `limit` prompts are answered, the time is up or the prompts run out."""
        loop, start = self._loop, time.monotonic()
        most, allowed = limit or math.inf, seconds or math.inf
        with closing(loop), progress_bar("Writing ") as show:
            while (elapsed := time.monotonic() - start) < allowed:
                if self._training.full:
                    log.warning("Features fill half of the disk's free space, so writing stops.")
                    break
                while self._drawn < most and self._has_room(elapsed, allowed) and self._draw():
                    self._drawn += 1
                if not (loop.waiting or loop.running):
                    break
                for request in loop.step():
                    self._finish(request)
                done = self._drawn - len(loop.waiting) - len(loop.running)
                note = (
                    f"{len(self._training.conversations):,} answers, {self._answer_tokens:,} tokens"
                )
                show(
                    max(elapsed / allowed, done / min(most, self._prompts.available or most)), note
                )
            for request in loop.running:  # an answer that was cut short still teaches
                if request in self._stores:
                    self._finish(request)

    def _has_room(self, elapsed: float, allowed: float) -> bool:
        """Start no prompt whose prefill the deadline would waste."""
        active = [*self._loop.running, *self._loop.waiting]
        if len(active) >= self._options.write_batch_size:
            return False
        if len(active) < _SMALLEST_BATCH or allowed == math.inf:
            return True
        rate = (self._finished_rows + sum(r.length for r in active)) / max(elapsed, 1e-9)
        answer = self._options.answer_tokens
        owed = sum(r.limit - r.length + answer * (r not in self._stores) for r in active)
        return 0.8 * owed < rate * (allowed - elapsed)  # some end early

    def _draw(self) -> bool:
        drawn = self._prompts.next()
        if isinstance(drawn, Request):
            self._loop.waiting.append(drawn)
        elif drawn:
            self._answer(drawn)
        return drawn is not None

    def _answer(self, prompt: Encoded) -> None:
        options, index = self._options, self._answers
        self._answers += 1
        turn, place = divmod(index, _HOLD_OUT_EVERY)
        held_out = (place == 0 and turn < _HOLD_OUT_MOST) or self._lacks_held_out()
        # Replaying a greedy chain on an answer matches decoding only if the answer is greedy too.
        temperature = 0.0 if held_out else options.answer_temperature
        sampler = Sampler(temperature, seed=derive_seed(options.seed, index))
        limit = min(len(prompt.tokens) + options.answer_tokens, self._prompts.max_length)
        request = Request(
            prompt.tokens, limit, sampler, self._end_tokens, features=[], media=prompt.media
        )
        self._stores[request] = self._held_out if held_out else self._training
        self._loop.waiting.append(request)

    def _lacks_held_out(self) -> bool:
        return not self._held_out.conversations and self._held_out not in self._stores.values()

    def _finish(self, request: Request) -> None:
        self._finished_rows += request.length
        store = self._stores.pop(request, None)
        if store is None:
            if prompt := self._prompts.written(request):
                self._answer(prompt)
        elif len(request.new_tokens) >= 2:  # the first token is never drafted
            assert request.features
            store.add(request.tokens, request.prompt_length, Features.join(request.features))
            self._answer_tokens += len(request.new_tokens)
        elif request.finish_reason:
            self._prompts.skipped["with an empty answer"] += 1
