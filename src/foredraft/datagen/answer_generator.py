"""The target answers the prompts, and its hidden states are kept from those same passes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.core.span import HiddenStates
from foredraft.data.chat.images import image_sources
from foredraft.data.features.samples import Conversation, key_of
from foredraft.data.readers.examples import Example
from foredraft.datagen.storage.partial_answers import PartialAnswers
from foredraft.datagen.tasks import Task, Tasks, Unusable
from foredraft.datagen.write_batch import WriteBatch, in_whole_blocks
from foredraft.engine.core import EngineCore
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Media, Target

# The longest prompt that the target writes itself, with a chat template and without one.
_USER_TURN_TOKENS = 96
_OPENING_TOKENS = 24
_MIN_BATCH_SIZE = 6  # this many requests run however near the deadline is
_EXPECTED_LENGTH_SHARE = 0.8  # of the tokens that the requests may still take, as some end early


@dataclass
class RecordJob:
    """One record's task, and the conversations that it has given so far.

    They are stored together, so that a killed run has all of them or none.
    """

    task: Task
    results: list[tuple[Conversation, HiddenStates | None]] = field(default_factory=list)
    written: PartialAnswers = field(default_factory=dict)  # by its requests that have ended


def prompt_request(tasks: Tasks, seed: int) -> Request:
    """A request in which the target writes a prompt, by filling in its template's user turn."""
    opening, end_tokens = tasks.chat.user_turn(tasks.options.chat_template_kwargs)
    new_tokens = _USER_TURN_TOKENS if tasks.chat.has_template else _OPENING_TOKENS
    # It takes at most half of a prompt's room, since the template adds tokens after the turn.
    max_length = min(len(opening) + new_tokens, (len(opening) + tasks.longest_prompt) // 2)
    if max_length <= len(opening):
        raise ForedraftError(
            f"the chat template alone takes {len(opening)} tokens; raise --max-length"
        )
    sampler = Sampler(temperature=1.0, top_p=0.95, seed=seed)
    return Request(list(opening), max_length, sampler, end_tokens, hidden_states=[])


def reading_request(conversation: Conversation, media: Callable[[], Media] | None) -> Request:
    """A request that ends with its prefill, which gives the conversation's hidden states."""
    tokens = conversation.tokens
    return Request(tokens[:-1], len(tokens), Sampler(), frozenset(), hidden_states=[], media=media)


class AnswerGenerator:
    """Runs tasks on an engine core with no drafter, one step at a time.

    A record may take several requests in turn: one to write its prompt, and then one for each user
    turn to answer or each given conversation to read.
    """

    def __init__(
        self,
        target: Target | None,
        aux_layers: tuple[int, ...],
        keeps_states: bool,
        tasks: Tasks,
        batch: WriteBatch,
        resumable: PartialAnswers,
    ) -> None:
        """Without a target, it only passes on conversations that are given.

        A request that is among the `resumable` ones goes on from the tokens that it has there.
        """
        self._target = target
        longest = tasks.max_length + tasks.max_image_room
        self._core = _new_core(target, aux_layers, batch, longest) if target else None
        self._batch = batch
        self._resumable = dict(resumable)
        self._next_task: Task | None = None  # it waits for memory
        self._tasks = tasks
        self._keeps_states = keeps_states
        self._jobs: dict[Request, RecordJob] = {}
        self._finished_tokens = 0  # computed for requests that have ended

    def step(
        self, pending: Iterator[Task], elapsed: float, allowed: float
    ) -> list[RecordJob] | None:
        """Start the tasks that fit, and run one step. `elapsed` and `allowed` are in seconds.

        Returns the records that are now complete, or None once there is no more work.
        """
        while self._has_room(elapsed, allowed):
            task = self._next_task or next(pending, None)
            self._next_task = None
            if task is None:
                break
            if task.given and not self._keeps_states:  # the target has nothing to add
                self._check_media(task.media)
                return [RecordJob(task, [(conversation, None) for conversation in task.given])]
            if not self._fits_in_memory(task):
                self._next_task = task
                break
            self._start(RecordJob(task))
        if not self._jobs:
            return None
        assert self._core
        return self._finish(output.request for output in self._core.step() if output.finish_reason)

    def cut_short(self) -> list[RecordJob]:
        """At the deadline, end the answers under way. Their tokens so far are still of use."""
        running = [request for request in self._jobs if request.was_admitted]
        return self._finish([request for request in running if self._jobs[request].task.prompt])

    def partial_answers(self) -> PartialAnswers:
        """What has been written for the records that are not complete, here or before a stop."""
        answers = dict(self._resumable)
        for request, job in self._jobs.items():
            answers |= job.written
            if request.new_tokens:
                answers[_request_key(job.task, request)] = request.new_tokens
        return answers

    def close(self) -> None:
        """Give back the KV cache's memory, which training needs next."""
        if self._core and self._target:
            self._core.close()
            for cache in self._target.caches:
                cache.release()

    def _fits_in_memory(self, task: Task) -> bool:
        """Whether the task and those under way fit together, even if all reach their longest."""
        if not self._jobs or self._batch.max_tokens is None:
            return True
        tasks = [task, *(job.task for job in self._jobs.values())]
        return sum(in_whole_blocks(self._longest(each)) for each in tasks) <= self._batch.max_tokens

    def _longest(self, task: Task) -> int:
        """The most tokens that the task's request has in the end. Later turns are not known yet."""
        if task.given:
            return max(len(conversation.tokens) for conversation in task.given)
        prompt_length = len(task.prompt.tokens) if task.prompt else _USER_TURN_TOKENS
        return min(
            prompt_length + self._tasks.options.answer_tokens, self._tasks.max_length_of(task)
        )

    def _has_room(self, elapsed: float, allowed: float) -> bool:
        """Whether to start another record. None starts if the deadline would waste its prefill."""
        options = self._tasks.options
        if len(self._jobs) >= self._batch.size:
            return False
        if len(self._jobs) < _MIN_BATCH_SIZE or allowed == math.inf:
            return True
        computed_tokens = self._finished_tokens
        remaining_tokens = 0
        for request, job in self._jobs.items():
            computed_tokens += request.num_computed_tokens
            remaining_tokens += request.max_length - request.num_computed_tokens
            if not job.task.prompt and not job.task.given:  # its answer is yet to start
                remaining_tokens += options.answer_tokens
        tokens_per_second = computed_tokens / max(elapsed, 1e-9)
        return _EXPECTED_LENGTH_SHARE * remaining_tokens < tokens_per_second * (allowed - elapsed)

    def _start(self, job: RecordJob) -> None:
        """Add the record's next request."""
        task = job.task
        if task.given:
            request = reading_request(task.given[len(job.results)], task.media)
        elif task.prompt:
            request = self._answer_request(task)
        else:
            request = prompt_request(self._tasks, task.origin)
        self._check_media(request.media)
        if self._resumable:
            _restore(request, self._resumable.pop(_request_key(task, request), []))
        assert self._core
        self._jobs[request] = job
        self._core.add_request(request)

    def _answer_request(self, task: Task) -> Request:
        assert task.prompt
        options = self._tasks.options
        # Replaying a greedy chain matches decoding only on an answer that is greedy too.
        temperature = 0.0 if task.held_out else options.answer_temperature
        return Request(
            tokens=list(task.prompt.tokens),
            max_length=self._longest(task),
            sampler=Sampler(temperature, seed=derive_seed(options.seed, task.origin)),
            end_tokens=self._tasks.chat.end_tokens,
            hidden_states=[],
            media=task.prompt.media,
        )

    def _check_media(self, media: Callable[[], Media] | None) -> None:
        if media and not self._keeps_states:
            raise ForedraftError("rows with images need --features stored; pass that")

    def _finish(self, requests: Iterable[Request]) -> list[RecordJob]:
        """Take the requests' results. Records with more to do go on, and the rest are returned."""
        complete = []
        for request in requests:
            self._finished_tokens += request.num_computed_tokens
            job = self._jobs.pop(request)
            job.written[_request_key(job.task, request)] = request.new_tokens
            was_cut_short = not request.finish_reason
            try:
                has_more = self._take_result(job, request)
            except Unusable as unusable:
                has_more = False
                if not was_cut_short:
                    self._tasks.skip(unusable.reason)
            if has_more and not was_cut_short:
                self._start(job)
            elif job.results:
                complete.append(job)
        return complete

    def _take_result(self, job: RecordJob, request: Request) -> bool:
        """Update the job with what its request gave. Returns whether it needs another request."""
        task = job.task
        if not request.finish_reason and not request.is_decoding:  # it lacks some hidden states
            raise Unusable("cut short in prefill")
        states = None
        if self._keeps_states and request.hidden_states:
            states = HiddenStates.join(request.hidden_states)
        if task.given:
            job.results.append((task.given[len(job.results)], states))
            return len(job.results) < len(task.given)

        chat = self._tasks.chat
        text = chat.decode([each for each in request.new_tokens if each not in request.end_tokens])
        example = task.example
        if example is None:  # the request wrote the prompt
            if not text.strip():
                raise Unusable("empty")
            job.task = self._tasks.to_answer(task, Example(text.strip(), "a written prompt"))
            return True

        job.results.append((_answered_conversation(request, example), states))
        if not example.followups or not chat.has_template:
            return False
        job.task = self._tasks.to_answer(task, _with_next_turn(example, text))
        return True


def _new_core(
    target: Target, aux_layers: tuple[int, ...], batch: WriteBatch, max_length: int
) -> EngineCore:
    kv_manager = KVCacheManager(target)
    # A cache that grows holds two copies of itself meanwhile. On the C kernels a fixed one costs
    # only the blocks that are used.
    if batch.max_tokens is not None and target.caches and target.kernels.exact:
        kv_manager.reserve(in_whole_blocks(max(batch.max_tokens, max_length)) // BLOCK)
    batch_size = batch.size if target.branches else 1
    return EngineCore.without_drafter(
        target, batch_size, aux_layers=aux_layers, kv_manager=kv_manager, graphs=True
    )


def _request_key(task: Task, request: Request) -> int:
    """Tells a request from all others, in this start of the run and in the next."""
    return key_of(task.origin, request.tokens[: request.prompt_length])


def _restore(request: Request, new_tokens: list[int]) -> None:
    """Give a new request the tokens that it had, but for one that would end it."""
    for token in new_tokens:
        if token in request.end_tokens or len(request.tokens) + 1 == request.max_length:
            return
        request.emit(token, from_draft=False)


def _answered_conversation(request: Request, example: Example) -> Conversation:
    """The request's tokens, of which the answer's are scored. Its key is that of the prompt."""
    if len(request.new_tokens) < 2:  # the first token is never drafted
        raise Unusable("with an empty answer")
    key = key_of(request.tokens[: request.prompt_length], image_sources(example.prompt))
    mask = [False] * request.prompt_length + [True] * len(request.new_tokens)
    return Conversation(key, request.tokens, mask)


def _with_next_turn(example: Example, answer: str) -> Example:
    """The example with the answer and its next user turn added to the prompt."""
    messages = [
        *example.messages,
        {"role": "assistant", "content": answer},
        {"role": "user", "content": example.followups[0]},
    ]
    return replace(example, prompt=messages, followups=example.followups[1:])
