"""Data parallelism: one waiting queue on rank 0, and an engine core on each replica.

The replicas step together. Each joins the same two collectives at every step, whether it is idle
and however deep it drafts: rank 0 broadcasts an order, and then all gather their results.

A replica decodes a copy of each request. The caller's own object stays on rank 0, and is brought up
to date after every step.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, lru_cache, partial
from typing import NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.chat.template import Chat
from foredraft.data.grammar.compiler import GrammarCompiler
from foredraft.data.grammar.constraint import Constraint, Rules
from foredraft.distributed.group import Group
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Logprobs, Pass, Request, RequestOutput
from foredraft.engine.scheduler import SchedulerStats

_CONSTRAINTS_KEPT = 16  # on each replica


class CoreArguments(NamedTuple):
    """The arguments of `Runner.new_core`. As an order, it makes each replica build such a core."""

    options: DecodingConfig
    drafting: bool
    max_cached_prefixes: int


class Signal(Enum):
    """The orders that carry no data."""

    CLOSE = auto()  # close the core
    IDLE = auto()  # do nothing; it only keeps the collective from timing out
    LEAVE = auto()  # return from `follow`


class _NewRequest(NamedTuple):
    """A request that can be pickled. The replica makes its text stream and constraint anew."""

    request: Request
    stops: tuple[str, ...]
    kept_tokens: frozenset[int]
    rules: Rules | None


class _StepOrder(NamedTuple):
    """The order to step. Requests are named by ids that rank 0 gives them."""

    new_by_rank: list[dict[int, _NewRequest]]
    aborted_ids: list[int]


_Order = CoreArguments | _StepOrder | Signal


class _RequestUpdate(NamedTuple):
    """What one step added to a request's lists, and its statistics after that step."""

    tokens: list[int]
    from_draft: list[bool]
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs] | None  # all of them, once the first new token is there
    failure: str | None
    passes: list[Pass]
    num_cached_tokens: int
    first_token_seconds: float
    decode_seconds: float


@dataclass
class _StepReply:
    """One replica's result: an update for each of its requests by id, or why the step failed."""

    updates: dict[int, _RequestUpdate]
    error: str | None = None


class Replica:
    """One replica's engine core, with the requests that rank 0 has sent it."""

    def __init__(self, core: EngineCore, chat: Chat) -> None:
        self.core = core
        self._chat = chat
        self._requests: dict[int, Request] = {}  # by id
        # A constraint never changes, so requests share it. Compiling one holds up the step.
        self._starting_constraint = lru_cache(_CONSTRAINTS_KEPT)(
            partial(_compiled, cache(partial(GrammarCompiler, chat)))
        )

    def step(self, new: dict[int, _NewRequest], aborted_ids: list[int]) -> _StepReply:
        for request_id, (request, stops, kept_tokens, rules) in new.items():
            request.text = self._chat.stream(stops, kept_tokens)
            if rules:
                request.constraint = self._starting_constraint(rules)
            self._requests[request_id] = request
            self.core.add_request(request)
        for request_id in self._requests.keys() & aborted_ids:
            self.core.abort(self._requests.pop(request_id))

        counts_before = {
            request_id: (request.num_new_tokens, len(request.passes))
            for request_id, request in self._requests.items()
        }
        try:
            self.core.step()
        except Exception as error:  # the other ranks must be told, or they would wait for ever
            return _StepReply(updates={}, error=first_line(error))
        updates = {}
        for request_id, (num_tokens, num_passes) in counts_before.items():
            request = self._requests[request_id]
            updates[request_id] = _update_since(request, num_tokens, num_passes)
            if request.finish_reason:
                del self._requests[request_id]
        return _StepReply(updates)


def _compiled(compiler: Callable[[], GrammarCompiler], rules: Rules) -> Constraint:
    return Constraint(rules, compiler().matcher(rules.grammar) if rules.grammar else None)


class _Assignment(NamedTuple):
    """Where a request runs, and its id there."""

    rank: int
    request_id: int


class DataParallelEngine:
    """Spreads requests over the replicas. It lives on rank 0, and has the calls of `EngineCore`."""

    def __init__(self, own_replica: Replica, group: Group, arguments: CoreArguments) -> None:
        """`group` has the first rank of each replica. The others must be in `follow`."""
        self._own_replica = own_replica
        self._group = group
        self._max_running = arguments.options.batch_size * group.size
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, _Assignment] = {}  # the oldest first
        self._request_ids = itertools.count()
        self._aborted_ids: list[int] = []  # sent with the next step
        group.broadcast(arguments)

    def add_request(self, request: Request) -> None:
        self._waiting.append(request)

    def abort(self, request: Request) -> None:
        if request in self._running:
            self._aborted_ids.append(self._running.pop(request).request_id)
        elif request in self._waiting:
            self._waiting.remove(request)

    def step(self) -> list[RequestOutput]:
        """Step every replica once."""
        order = _StepOrder(self._assign_waiting(), self._aborted_ids)
        self._aborted_ids = []
        self._group.broadcast(order)
        replies = _step_and_gather(self._own_replica, self._group, order)
        for rank, reply in enumerate(replies):
            if reply.error is not None:
                raise ForedraftError(f"replica {rank} failed ({reply.error:.200}); mend that")

        outputs = []
        for request, (rank, request_id) in list(self._running.items()):
            update = replies[rank].updates[request_id]
            _apply_update(update, request)
            if update.tokens:
                outputs.append(RequestOutput(request, update.tokens, request.finish_reason))
            if request.finish_reason:
                del self._running[request]
        return outputs

    @property
    def stats(self) -> SchedulerStats:
        """A request counts as running once it is on a replica. Preemptions are rank 0's alone."""
        num_preemptions = self._own_replica.core.stats.num_preemptions
        return SchedulerStats(len(self._running), len(self._waiting), num_preemptions)

    def close(self) -> None:
        self._group.broadcast(Signal.CLOSE)
        self._own_replica.core.close()
        self._waiting.clear()
        self._running.clear()

    def _assign_waiting(self) -> list[dict[int, _NewRequest]]:
        """While there is room, give the next waiting request to the replica that has fewest."""
        ranks = range(self._group.size)
        new_by_rank: list[dict[int, _NewRequest]] = [{} for _ in ranks]
        load = Counter(assignment.rank for assignment in self._running.values())
        while self._waiting and len(self._running) < self._max_running:
            request = self._waiting.popleft()
            rank = min(ranks, key=load.__getitem__)
            request_id = next(self._request_ids)
            self._running[request] = _Assignment(rank, request_id)
            new_by_rank[rank][request_id] = _picklable_copy(request)
            request.constraint = None  # its replica follows the grammar
            load[rank] += 1
        return new_by_rank


def follow(
    group: Group, open_replica: Callable[[CoreArguments], Replica], on_idle: Callable[[], None]
) -> None:
    """Carry out rank 0's orders until `Signal.LEAVE`. Each other replica's first rank calls it."""
    replica = None
    while True:
        order: _Order = group.broadcast(Signal.IDLE)  # only rank 0's argument counts
        if order is Signal.LEAVE:
            return
        if isinstance(order, CoreArguments):
            replica = open_replica(order)
        elif isinstance(order, _StepOrder) and replica:
            _step_and_gather(replica, group, order)
        elif order is Signal.CLOSE and replica:
            replica.core.close()
        else:
            on_idle()


def _step_and_gather(replica: Replica, group: Group, order: _StepOrder) -> list[_StepReply]:
    reply = replica.step(order.new_by_rank[group.rank], order.aborted_ids)
    return group.all_gather_object(reply)


def _picklable_copy(request: Request) -> _NewRequest:
    """It shares no mutable state with the request, since rank 0's replica gets this very copy."""
    assert request.text
    copy = replace(
        request, tokens=list(request.tokens), text=None, from_draft=[], logprobs=[], passes=[]
    )
    copy.constraint = None
    copy.reply = None
    if request.prompt_logprobs is not None:
        copy.prompt_logprobs = []
    if request.media:
        copy.media = partial(dict, request.media())  # the original may be a closure
    if request.relaxed:
        copy.relaxed = replace(request.relaxed)
    return _NewRequest(copy, tuple(request.text.stops), request.text.kept, request.rules)


def _update_since(request: Request, num_new_tokens: int, num_passes: int) -> _RequestUpdate:
    has_first_token = num_new_tokens == 0 < request.num_new_tokens
    return _RequestUpdate(
        tokens=request.tokens[request.prompt_length + num_new_tokens :],
        from_draft=request.from_draft[num_new_tokens:],
        logprobs=request.logprobs[num_new_tokens:],
        prompt_logprobs=request.prompt_logprobs if has_first_token else None,
        failure=request.failure,
        passes=request.passes[num_passes:],
        num_cached_tokens=request.num_cached_tokens,
        first_token_seconds=request.first_token_seconds,
        decode_seconds=request.decode_seconds,
    )


def _apply_update(update: _RequestUpdate, request: Request) -> None:
    for token, from_draft in zip(update.tokens, update.from_draft, strict=True):
        request.emit(token, from_draft)
    request.logprobs += update.logprobs
    if update.prompt_logprobs is not None:
        request.prompt_logprobs = update.prompt_logprobs
    if update.failure:
        request.fail(update.failure)
    request.passes += update.passes
    request.num_cached_tokens = update.num_cached_tokens
    request.first_token_seconds = update.first_token_seconds
    request.decode_seconds = update.decode_seconds
