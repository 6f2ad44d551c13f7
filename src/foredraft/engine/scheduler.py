"""The scheduler: admission, preemption, prefix caching and chunked prefill."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.engine.executor import ExecutionResult, PrefillChunk, ScheduledBatch
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.kv_snapshot import restore_snapshot, take_snapshot
from foredraft.engine.request import NO_SLOT, Request, RequestOutput
from foredraft.engine.spec.proposer import Proposer
from foredraft.engine.state_checkpoints import choose_checkpoints
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Target

DEFAULT_CACHED_PREFIXES = 2

# Prefill tokens in one step, which keeps activations small and decoding from stalling for long.
_PREFILL_BUDGET_ON_CPU = 512
_PREFILL_BUDGET_ON_ACCELERATOR = 2048
_PREFILL_BUDGET_IN_CHAT = 128  # on a CPU, since Ctrl-C waits for the step to end
# Sharing a prefix copies its last, partial block, which is not worth it for fewer tokens.
_MIN_TOKENS_TO_SHARE = 4
# A request waits for a running one to prefill their common prefix, if that saves this many tokens.
# Admission is in order, so the requests behind it wait too.
_MIN_TOKENS_TO_WAIT_FOR = 16
_WAITING_REQUESTS_COMPARED = 8  # with one that is admitted, to see where their prompts branch


class SchedulerStats(NamedTuple):
    """The state of the queues at one moment."""

    num_running: int
    num_waiting: int
    num_preemptions: int  # since the scheduler was made

    @property
    def num_unfinished(self) -> int:
        return self.num_running + self.num_waiting


class _PrefixHit(NamedTuple):
    """The best that the prefix cache offers a waiting request."""

    source: Request | None  # whose KV cache holds the prefix
    num_tokens: int
    worth_waiting: bool  # a running request is about to compute a much longer one


class Scheduler:
    """Chooses the requests and the tokens of each step, first come, first served.

    An admitted request has a slot: its block table in the target's KV cache and in the drafter's.
    Prefix caching works on whole requests and not on hashes of blocks: a finished request keeps its
    slot until newer ones or a full KV cache push it out, the least recently used first. A new
    request shares blocks with the finished or running one that begins most like it. A hybrid
    model's prefix must also end where that request's recurrent state is, or has a checkpoint.
    """

    def __init__(
        self,
        target: Target,
        kv_manager: KVCacheManager,
        proposer: Proposer | None = None,
        *,
        batch_size: int,
        prefix_caching: bool = True,
        max_cached_prefixes: int = DEFAULT_CACHED_PREFIXES,
        for_chat: bool = False,
    ) -> None:
        """Up to `batch_size` requests run, and `max_cached_prefixes` finished ones keep a slot.

        `for_chat` is for one conversation, whose requests come one at a time. Prefill then has
        short steps, and where no prefix can be shared, a request may take over the last one's slot.
        """
        self._target = target
        self._kv_manager = kv_manager
        self._batch_size = batch_size
        self._wants_prefix_caching = prefix_caching
        self._wanted_cached_prefixes = max_cached_prefixes
        self._for_chat = for_chat
        self._use_proposer(proposer)
        on_cpu = target.kernels.device.type == "cpu"
        self._prefill_budget = _PREFILL_BUDGET_ON_CPU if on_cpu else _PREFILL_BUDGET_ON_ACCELERATOR
        if for_chat and on_cpu and target.caches:  # other tiers may rerun the text for each chunk
            self._prefill_budget = _PREFILL_BUDGET_IN_CHAT

        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # the oldest first
        self._prefix_cache: list[Request] = []  # finished; the least recently used first
        self._num_steps = 0
        self._num_preemptions = 0

    def add_request(self, request: Request) -> None:
        self._waiting.append(request)

    def abort(self, request: Request) -> None:
        if request in self._running:
            self._retire(request)
        elif request in self._waiting:
            self._waiting.remove(request)

    def schedule(self) -> ScheduledBatch:
        """Make room for the running requests, admit waiting ones, and choose the step's tokens."""
        while not self._kv_manager.can_fit(self._cache_demand()):
            if self._prefix_cache:
                self._evict_prefix()
            else:
                self._preempt(self._running[-1])
        while self._waiting and len(self._running) < self._batch_size:
            if not self._admit_next():
                break
        self._num_steps += 1
        return self._form_batch()

    def finish(self, batch: ScheduledBatch, result: ExecutionResult) -> list[RequestOutput]:
        """End the step: record its time, retire finished requests, and report the new tokens."""
        self._record_time(batch, result)
        outputs = [
            RequestOutput(request, result.new_tokens[request], request.finish_reason)
            for request in self._running
            if request in result.new_tokens
        ]
        for output in outputs:
            if output.finish_reason:
                self._retire(output.request)
            elif output.request.prefill_only:
                self._export(output.request)
        return outputs

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats(len(self._running), len(self._waiting), self._num_preemptions)

    def close(self) -> None:
        """Drop every request, and free every slot."""
        for request in (*self._prefix_cache, *self._running):
            self._free_slot(request)
        self._prefix_cache.clear()
        self._running.clear()
        self._waiting.clear()

    # Changing the drafter

    def replace_proposer(self, proposer: Proposer | None, can_catch_up: bool) -> None:
        """Go on with another proposer, whose drafter has seen none of the texts.

        `can_catch_up` says that it reads the hidden states that requests have collected. Those
        that have them then keep their KV cache. Any other is prefilled again, or leaves the
        prefix cache.
        """
        can_catch_up = can_catch_up and self._can_share_with(proposer) == self._can_share_prefixes
        for request in [*self._prefix_cache, *reversed(self._running)]:
            if can_catch_up and request.hidden_states is not None:
                continue
            if request in self._running:
                self._requeue(request)
            else:
                self._prefix_cache.remove(request)
                self._free_slot(request)
        self._use_proposer(proposer)
        if proposer:
            for request in (*self._prefix_cache, *self._running):
                proposer.take_over(request)

    def _use_proposer(self, proposer: Proposer | None) -> None:
        self._proposer = proposer
        can_share = self._can_share_prefixes = self._can_share_with(proposer)
        self._prefix_caching = self._wants_prefix_caching and can_share
        self._takes_over_slots = self._for_chat and self._wants_prefix_caching and not can_share
        keeps_slots = self._prefix_caching or self._takes_over_slots
        self._max_cached_prefixes = self._wanted_cached_prefixes if keeps_slots else 0
        # Room in the KV cache, past a request's tokens, for the draft tokens of one step.
        self._num_lookahead_tokens = proposer.num_lookahead_tokens if proposer else 0
        # A shared prefix ends this many tokens early, since the drafter's entries depend on them.
        self._reads_ahead = proposer.reads_ahead if proposer else 0

    def _can_share_with(self, proposer: Proposer | None) -> bool:
        return bool(self._target.caches) and (proposer is None or proposer.supports_prefix_caching)

    # Chunked prefill

    def _form_batch(self) -> ScheduledBatch:
        """Every decoding request, and as much prefill as the budget allows."""
        requests = self._running
        if requests and not self._target.branches:
            # This target takes neither trees nor batches, so the requests take turns.
            requests = [requests[self._num_steps % len(requests)]]

        decodes = []
        prefilling = []
        for request in requests:
            if request.is_decoding:
                decodes.append(request)
            elif request.media and request.num_computed_tokens == 0:
                # An image's tokens may attend to each other, so its prompt runs whole, and alone.
                whole_prompt = PrefillChunk(request, request.prompt_length)
                return ScheduledBatch(decodes=[], prefills=[whole_prompt])
            else:
                prefilling.append(request)
        # Decoding requests wait for the chunks beside them, so those are kept smaller.
        budget = self._prefill_budget // 2 if decodes else self._prefill_budget
        return ScheduledBatch(decodes, _chunk_prefills(prefilling, budget))

    # Admission and preemption

    def _cache_demand(self) -> dict[int, int]:
        """For each running request's slot, the tokens that the KV cache must have room for.

        That is its whole text, even in the middle of its prefill, and a step's draft tokens.
        """
        lookahead = self._num_lookahead_tokens
        return {request.slot: len(request.tokens) + lookahead for request in self._running}

    def _admit_next(self) -> bool:
        """Start the first waiting request, from any cached prefix. False if it has to wait."""
        request = self._waiting[0]
        if self._takes_over_slots and self._take_over_slot(request):
            self._running.append(self._waiting.popleft())
            return True
        while True:
            hit = self._find_prefix(request)  # again after each eviction, which may have taken it
            if hit.worth_waiting:
                return False
            has_state = self._kv_manager.has_spare_state
            if has_state and self._has_room_for(request, hit):
                break
            if not has_state and self._drop_checkpoints(but=hit.num_tokens):
                continue
            if self._prefix_cache:
                self._evict_prefix()
            elif self._running:
                return False
            else:
                raise ForedraftError("a request does not fit the cache; raise --cache-gb")
        request.slot = self._kv_manager.allocate_slot()
        self._running.append(self._waiting.popleft())
        if request.kv_snapshot is not None:  # another engine has prefilled it
            restore_snapshot(request.kv_snapshot, request, self._target, self._proposer)
            request.kv_snapshot = None
        elif hit.source and hit.num_tokens >= _MIN_TOKENS_TO_SHARE:
            self._share_prefix(hit.source, request, hit.num_tokens)
        if self._prefix_caching and self._kv_manager.state_bytes:
            self._plan_checkpoints(request)
        return True

    def _has_room_for(self, request: Request, hit: _PrefixHit) -> bool:
        demand = self._cache_demand()
        in_shared_blocks = max(0, hit.num_tokens - self._reads_ahead) // BLOCK * BLOCK
        demand[NO_SLOT] = len(request.tokens) + self._num_lookahead_tokens - in_shared_blocks
        if hit.source:
            # An idle drafter lags behind, so it may still have to write the prefix in that slot.
            demand.setdefault(hit.source.slot, hit.num_tokens + self._reads_ahead + 1)
        return self._kv_manager.can_fit(demand)

    def _preempt(self, request: Request) -> None:
        self._requeue(request)
        self._num_preemptions += 1

    def _requeue(self, request: Request) -> None:
        """Free its slot. Its KV cache is recomputed later, which costs less than swapping it."""
        self._running.remove(request)
        self._free_slot(request)
        request.num_computed_tokens = 0
        if request.hidden_states is not None:
            request.hidden_states = []
        self._waiting.appendleft(request)

    def _free_slot(self, request: Request) -> None:
        if self._proposer:
            self._proposer.reset(request.slot)
        self._kv_manager.free_slot(request.slot)

    # Prefix caching

    def _find_prefix(self, request: Request) -> _PrefixHit:
        if not self._prefix_caching or request.kv_snapshot is not None:
            return _PrefixHit(source=None, num_tokens=0, worth_waiting=False)
        common = {
            other: _common_prefix_length(other, request)
            for other in (*self._prefix_cache, *self._running)
            if _can_share(other, request)
        }
        computed = {other: self._computed_prefix(other, length) for other, length in common.items()}
        source = max(computed, key=computed.__getitem__, default=None)
        num_tokens = computed[source] if source else 0
        upcoming = max(
            (self._upcoming_prefix(other, common.get(other, 0)) for other in self._running),
            default=0,
        )
        worth_waiting = upcoming >= num_tokens + _MIN_TOKENS_TO_WAIT_FOR
        return _PrefixHit(source, num_tokens, worth_waiting)

    def _computed_prefix(self, source: Request, num_common: int) -> int:
        """How many of its first `num_common` tokens a request can share now."""
        num_tokens = min(num_common, source.num_computed_tokens)
        is_whole_text = num_tokens == source.num_computed_tokens == len(source.tokens) - 1
        if not is_whole_text:  # at the end of a text, the drafter has all that it needs to go on
            num_tokens = max(0, num_tokens - self._reads_ahead)
        return self._kv_manager.shareable(source.slot, num_tokens)

    def _upcoming_prefix(self, running: Request, num_common: int) -> int:
        """How many of its first `num_common` tokens a running request will be able to share."""
        if not self._kv_manager.state_bytes:
            return num_common - self._reads_ahead
        to_come = range(running.num_computed_tokens + 1, num_common + 1)
        checkpoints = self._kv_manager.checkpoints(running.slot)
        return max((each for each in checkpoints if each + self._reads_ahead in to_come), default=0)

    def _plan_checkpoints(self, request: Request) -> None:
        """Say where a hybrid model is to keep its state, in the prefill that the request starts."""
        if request.media:
            return
        upcoming = islice(self._waiting, _WAITING_REQUESTS_COMPARED)
        branch_points = [
            _common_prefix_length(other, request) - self._reads_ahead
            for other in (*self._prefix_cache, *self._running, *upcoming)
            if other is not request and not other.media
        ]
        start = request.num_computed_tokens
        for length in choose_checkpoints(start, request.prompt_length, branch_points):
            while self._prefix_cache and not self._kv_manager.has_spare_state:
                self._evict_prefix()
            if self._kv_manager.has_spare_state:
                self._kv_manager.request_checkpoint(request.slot, length)

    def _drop_checkpoints(self, but: int) -> bool:
        """Drop one running request's checkpoints of other lengths. False if none has any."""
        for request in self._running:
            if self._kv_manager.checkpoints(request.slot) - {but}:
                self._kv_manager.drop_checkpoints(request.slot, but)
                return True
        return False

    def _share_prefix(self, source: Request, request: Request, num_tokens: int) -> None:
        """Start the request's empty slot with the first `num_tokens` tokens of the source's."""
        self._target.fork(source.slot, request.slot, num_tokens)
        request.num_computed_tokens = num_tokens
        if request.num_new_tokens == 0:  # a hit after preemption is not reported
            request.num_cached_tokens = num_tokens
        if request.hidden_states is not None and source.hidden_states:
            request.hidden_states[:] = HiddenStates.cut(source.hidden_states, 0, num_tokens)
        if self._proposer:
            self._proposer.fork(source, request)
        if source in self._prefix_cache:  # it is now the most recently used
            self._prefix_cache.remove(source)
            self._prefix_cache.append(source)

    def _take_over_slot(self, request: Request) -> bool:
        """Go on in the last request's slot, if this one begins with all that was computed there.

        A state outside our caches can be neither shared nor cut back, but it can be continued.
        """
        if not self._prefix_cache:
            return False
        last = self._prefix_cache.pop()
        num_tokens = last.num_computed_tokens
        if not _can_share(last, request) or _common_prefix_length(last, request) < num_tokens:
            self._free_slot(last)
            return False
        request.slot = last.slot
        request.num_computed_tokens = num_tokens
        request.num_cached_tokens = num_tokens
        if request.hidden_states is not None and last.hidden_states:
            request.hidden_states[:] = last.hidden_states
        return True

    def _retire(self, request: Request) -> None:
        """Move a finished or aborted request from the running ones to the prefix cache."""
        self._running.remove(request)
        self._prefix_cache.append(request)
        if self._proposer:
            self._proposer.finish(request.slot)
        if len(self._prefix_cache) > self._max_cached_prefixes:
            self._evict_prefix()

    def _evict_prefix(self) -> None:
        self._free_slot(self._prefix_cache.pop(0))

    # KV transfer

    def _export(self, request: Request) -> None:
        """Let a prefilled request leave with a copy of its KV cache, for another engine."""
        request.kv_snapshot = take_snapshot(request, self._target, self._proposer)
        self._running.remove(request)
        self._free_slot(request)

    # Statistics

    def _record_time(self, batch: ScheduledBatch, result: ExecutionResult) -> None:
        for request in self._running:
            num_new_in_step = len(result.new_tokens.get(request, ()))
            if request.num_new_tokens == num_new_in_step:  # it had none before this step
                request.first_token_seconds += result.seconds
        if batch.decodes:
            # The step's time is split between decoding and prefill by their numbers of tokens.
            num_tokens = result.num_decode_tokens + batch.num_prefill_tokens
            decode_seconds = result.seconds * result.num_decode_tokens / num_tokens
            for request in batch.decodes:
                request.decode_seconds += decode_seconds / len(batch.decodes)


def _chunk_prefills(requests: Sequence[Request], budget: int) -> list[PrefillChunk]:
    """Share out `budget` tokens among requests in prefill, which are given oldest first.

    Those with the least left go first, but the oldest is sure of a quarter, so it cannot starve.
    """
    if not requests:
        return []
    remaining = {request: len(request.tokens) - request.num_computed_tokens for request in requests}
    oldest = requests[0]
    granted = {oldest: min(remaining[oldest], budget // 4)}
    budget -= granted[oldest]
    for request in sorted(requests, key=remaining.__getitem__):
        already = granted.get(request, 0)
        more = min(remaining[request] - already, budget)
        granted[request] = already + more
        budget -= more
    return [PrefillChunk(request, count) for request, count in granted.items() if count]


def _can_share(source: Request, request: Request) -> bool:
    if source.media or request.media:  # different images have the same placeholder tokens
        return False
    if request.prompt_logprobs is not None:  # it needs the logits at every token of its prompt
        return False
    # A request that collects hidden states needs those of the prefix too.
    return request.hidden_states is None or source.hidden_states is not None


def _common_prefix_length(source: Request, request: Request) -> int:
    """How many tokens of the source's KV cache would be right for the request.

    It is one less than the tokens that they have in common, because a drafter's entry for a token
    also depends on the next token. So some prefill is always left, which is what prepares the
    drafter for a request. A preempted request leaves two tokens, or it would count as decoding.
    """
    usable = len(request.tokens) - 1 if request.num_new_tokens else len(request.tokens)
    lengths = range(1, min(len(source.tokens), usable) + 1)

    def differ_within(length: int) -> bool:
        return source.tokens[:length] != request.tokens[:length]

    num_equal = bisect_left(lengths, True, key=differ_within)
    return max(0, num_equal - 1)
