"""The target answers the prompts, and the features are kept from those same passes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.core.span import HiddenStates
from foredraft.data.chat.images import image_sources
from foredraft.data.features.samples import Conversation, key_of
from foredraft.data.readers.examples import Example
from foredraft.datagen.tasks import Task, Tasks, Unusable
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Request
from foredraft.targets.interface import Media, Target

_USER_TURN_TOKENS, _OPENING_TOKENS = 96, 24  # written with a chat template, and without one
_SMALLEST_BATCH = 6


@dataclass
class Written:
    """All of a row's conversations are stored together, so that a killed run has all or none."""

    task: Task
    results: list[tuple[Conversation, HiddenStates | None]] = field(default_factory=list)


def prompt_request(tasks: Tasks, seed: int) -> Request:
    """The target fills in a user's turn of its own template."""
    opening, ends = tasks.chat.user_turn(tasks.options.chat_template_kwargs)
    size = _USER_TURN_TOKENS if tasks.chat.has_template else _OPENING_TOKENS
    # The template adds a few tokens after the turn.
    limit = min(len(opening) + size, (len(opening) + tasks.longest_prompt) // 2)
    if limit <= len(opening):
        raise ForedraftError(
            f"the chat template alone takes {len(opening)} tokens; raise --max-length"
        )
    return Request(
        list(opening), limit, Sampler(1.0, top_p=0.95, seed=seed), ends, hidden_states=[]
    )


def reading_request(conversation: Conversation, media: Callable[[], Media] | None) -> Request:
    """It ends with its prefill, which gives the features."""
    tokens = conversation.tokens
    return Request(tokens[:-1], len(tokens), Sampler(), frozenset(), hidden_states=[], media=media)


class AnswerGenerator:
    def __init__(
        self, target: Target | None, aux_layers: tuple[int, ...], keeps_features: bool, tasks: Tasks
    ) -> None:
        """Without a target, it only passes on conversations that are given."""
        batch = tasks.options.write_batch_size
        self._core = target and EngineCore.without_drafter(
            target, batch if target.branches else 1, aux_layers=aux_layers
        )
        self._tasks, self._keeps = tasks, keeps_features
        self._jobs: dict[Request, Written] = {}
        self._finished_rows = 0

    def step(self, pending: Iterator[Task], elapsed: float, allowed: float) -> list[Written] | None:
        """The rows that one pass finished, or None once there is no more work."""
        while self._has_room(elapsed, allowed) and (task := next(pending, None)):
            if task.media and not self._keeps:
                raise ForedraftError("rows with images need --features stored; pass that")
            if task.given and not self._keeps:
                return [Written(task, [(each, None) for each in task.given])]
            self._start(Written(task))
        if not self._jobs:
            return None
        assert self._core
        finished = [output.request for output in self._core.step() if output.finish_reason]
        return [job for request in finished if (job := self._finish(request))]

    def cut_short(self) -> list[Written]:
        """An answer that the deadline ends still teaches."""
        running = [request for request in self._jobs if request.was_admitted]
        answering = [r for r in running if self._jobs[r].task.prompt]
        return [job for request in answering if (job := self._finish(request))]

    def _has_room(self, elapsed: float, allowed: float) -> bool:
        """Start no prompt whose prefill the deadline would waste."""
        options, jobs = self._tasks.options, self._jobs
        if len(jobs) >= options.write_batch_size:
            return False
        if len(jobs) < _SMALLEST_BATCH or allowed == float("inf"):
            return True
        rate = (self._finished_rows + sum(r.num_computed_tokens for r in jobs)) / max(elapsed, 1e-9)
        unanswered = sum(not (job.task.prompt or job.task.given) for job in jobs.values())
        owed = (
            sum(r.max_length - r.num_computed_tokens for r in jobs)
            + options.answer_tokens * unanswered
        )
        return 0.8 * owed < rate * (allowed - elapsed)  # some end early

    def _start(self, job: Written) -> None:
        task, tasks, options = job.task, self._tasks, self._tasks.options
        if task.given:
            request = reading_request(task.given[len(job.results)], task.media)
        elif task.prompt:
            # Replaying a greedy chain matches decoding only on an answer that is greedy too.
            temperature = 0.0 if task.held_out else options.answer_temperature
            sampler = Sampler(temperature, seed=derive_seed(options.seed, task.origin))
            tokens, media = task.prompt
            limit = min(len(tokens) + options.answer_tokens, tasks.max_length)
            request = Request(list(tokens), limit, sampler, tasks.chat.end_tokens, None, [], media)
        else:
            request = prompt_request(tasks, task.origin)
        if request.media and not self._keeps:
            raise ForedraftError("rows with images need --features stored; pass that")
        assert self._core
        self._jobs[request] = job
        self._core.add_request(request)

    def _finish(self, request: Request) -> Written | None:
        """The row, if it is done. Otherwise its next request has started."""
        self._finished_rows += request.num_computed_tokens
        job = self._jobs.pop(request)
        try:
            if self._record(job, request) and request.finish_reason:
                self._start(job)
                return None
        except Unusable as reason:
            if request.finish_reason:
                self._tasks.skip(Unusable(reason.args[0]))
        return job if job.results else None

    def _record(self, job: Written, request: Request) -> bool:
        """Whether the row has more to do."""
        task, row, tasks = job.task, job.task.row, self._tasks
        features = (
            HiddenStates.join(request.hidden_states)
            if self._keeps and request.hidden_states
            else None
        )
        if task.given:
            job.results.append((task.given[len(job.results)], features))
            return len(job.results) < len(task.given)
        text = tasks.chat.decode([t for t in request.new_tokens if t not in request.end_tokens])
        if row is None:
            if not text.strip():
                raise Unusable("empty")
            job.task = tasks.to_answer(task, Example(text.strip(), "a written prompt"))
            return True
        if len(request.new_tokens) < 2:  # the first token is never drafted
            raise Unusable("with an empty answer")
        size, tokens = request.prompt_length, request.tokens
        key = key_of(tokens[:size], image_sources(row.prompt))
        mask = [at >= size for at in range(len(tokens))]
        job.results.append((Conversation(key, tokens, mask), features))
        if not row.followups or not tasks.chat.has_template:
            return False
        turns = [{"role": "assistant", "content": text}]
        turns += [{"role": "user", "content": row.followups[0]}]
        later = replace(row, prompt=row.messages + turns, followups=row.followups[1:])
        job.task = tasks.to_answer(task, later)
        return True
