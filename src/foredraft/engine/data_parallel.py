"""Data parallelism: one queue, and a loop on each replica's first rank, all stepping together.

Every replica joins the same two collectives at each step, whether it is idle and however deep it
drafts. Rank 0 keeps a shadow of each request, to which it repeats what the replica did.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError, first_line
from foredraft.data.chat.template import Chat
from foredraft.distributed.group import Group
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Logprobs, Pass, Request, RequestOutput
from foredraft.engine.scheduler import SchedulerStats


class _Update(NamedTuple):
    tokens: list[int]
    from_draft: list[bool]
    logprobs: list[Logprobs]
    passes: list[Pass]
    figures: tuple[int, float, float]  # cached positions, and its two times


class Replica:
    def __init__(self, loop: EngineCore, chat: Chat) -> None:
        self.loop, self._chat = loop, chat
        self._requests: dict[int, Request] = {}

    def step(self, new: dict[int, Any], cancelled: list[int]) -> dict[int, _Update] | str:
        """What happened to each request, or why the step failed."""
        for key, (request, text) in new.items():
            request.text = self._chat.stream(*text)
            self._requests[key] = request
            self.loop.add_request(request)
        for key in self._requests.keys() & cancelled:
            self.loop.abort(self._requests.pop(key))
        before = {key: (len(r.from_draft), len(r.passes)) for key, r in self._requests.items()}
        try:
            self.loop.step()
        except Exception as error:  # the others must hear of it, or they would wait for ever
            return first_line(error)
        updates = {}
        for key, (tokens, passes) in before.items():
            r = (
                self._requests.pop(key)
                if self._requests[key].finish_reason
                else self._requests[key]
            )
            lists = (
                r.new_tokens[tokens:],
                r.from_draft[tokens:],
                r.logprobs[tokens:],
                r.passes[passes:],
            )
            updates[key] = _Update(
                *lists, (r.num_cached_tokens, r.first_token_seconds, r.decode_seconds)
            )
        return updates


class DataParallelEngine:
    """A `EngineCore` to its user, on rank 0."""

    def __init__(self, own: Replica, group: Group, options: DecodingConfig, *how: Any) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._own, self._group, self._size = own, group, options.batch_size
        self._places: dict[Request, tuple[int, int]] = {}  # its rank and its key
        self._keys, self._cancelled = itertools.count(), list[int]()
        group.broadcast(("open", options, *how))

    def add_request(self, request: Request) -> None:
        self.waiting.append(request)

    @property
    def stats(self) -> SchedulerStats:
        preemptions = self._own.loop.stats.num_preemptions
        return SchedulerStats(len(self.running), len(self.waiting), preemptions)

    def step(self) -> list[RequestOutput]:
        new: list[dict[int, Any]] = [{} for _ in range(self._group.size)]
        load = Counter(rank for rank, _ in self._places.values())
        while self.waiting and len(self.running) < self._size * self._group.size:
            rank, key = min(range(self._group.size), key=load.__getitem__), next(self._keys)
            self.running.append(request := self.waiting.popleft())
            self._places[request], new[rank][key] = (rank, key), _sendable(request)
            load[rank] += 1
        cancelled, self._cancelled = self._cancelled, []
        self._group.broadcast(("step", new, cancelled))
        replies = self._group.all_gather_object(self._own.step(new[0], cancelled))
        for rank, reply in enumerate(replies):
            if isinstance(reply, str):
                raise ForedraftError(f"replica {rank} failed ({reply:.200}); mend that")
        outputs = []
        for request in self.running:
            rank, key = self._places[request]
            known = len(request.tokens)
            _repeat(replies[rank][key], request)  # type: ignore[arg-type]
            if len(request.tokens) > known:
                outputs.append(
                    RequestOutput(request, request.tokens[known:], request.finish_reason)
                )
        finished = [request for request in self.running if request.finish_reason]
        for request in finished:
            self.running.remove(request)
            del self._places[request]
        return outputs

    def abort(self, request: Request) -> None:
        if request in self._places:
            self.running.remove(request)
            self._cancelled.append(self._places.pop(request)[1])
        elif request in self.waiting:
            self.waiting.remove(request)

    def close(self) -> None:
        self._group.broadcast(("close",))
        self._own.loop.close()


def follow(group: Group, open_replica: Callable[..., Replica], idle: Callable[[], None]) -> None:
    """Do as rank 0 says, until it says "leave"."""
    replica = None
    while (order := group.broadcast(tuple[Any, ...]()))[0] != "leave":
        if order[0] == "open":
            replica = open_replica(*order[1:])
        elif order[0] == "step" and replica:
            group.all_gather_object(replica.step(order[1][group.rank], order[2]))
        elif order[0] == "close" and replica:
            replica.loop.close()
        else:
            idle()


def _sendable(request: Request) -> tuple[Request, Any]:
    media: Any = request.media and partial(dict, request.media())
    relaxed = request.relaxed and replace(request.relaxed)
    fresh: dict[str, Any] = {"from_draft": [], "logprobs": [], "passes": [], "text": None}
    copy = replace(request, tokens=list(request.tokens), media=media, relaxed=relaxed, **fresh)
    assert request.text
    return copy, (request.text.stops, request.text.special)


def _repeat(update: _Update, request: Request) -> None:
    for token, guessed in zip(update.tokens, update.from_draft, strict=True):
        request.emit(token, guessed)
    request.logprobs += update.logprobs
    request.passes += update.passes
    request.num_cached_tokens, request.first_token_seconds, request.decode_seconds = update.figures
