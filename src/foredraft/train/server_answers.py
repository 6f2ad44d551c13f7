"""Answers from an OpenAI-compatible server that runs the target."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from foredraft.core.sampling import derive_seed
from foredraft.data.images import image_sources
from foredraft.data.masks import Masked
from foredraft.data.remote import Failure, Server
from foredraft.data.rows import REASONING, Example
from foredraft.data.samples import Conversation, key_of
from foredraft.data.stream import take_states
from foredraft.train.tasks import Task, Tasks, Unusable
from foredraft.train.writer import prompt_request


class _Reply(NamedTuple):
    row: Example  # with the answer
    ended: bool  # rather than cut off at the length limit


class ServerAnswers:
    """Its threads only talk to the server. The tokenizer stays with the caller's."""

    def __init__(self, server: Server, tasks: Tasks) -> None:
        self._server, self._tasks, self._options = server, tasks, tasks.options
        self._opening = prompt_request(tasks, 0) if tasks.rows is None else None

    def answered(self, pending: Iterable[Task]) -> Generator[Task, None, None]:
        prepared = ((task, task.prompt and self._is_text(task.row)) for task in pending)
        width = self._options.write_batch_size
        with closing(self._server.each(self._ask, prepared, width)) as results:
            for (task, _), replies in results:
                try:
                    if replies is None:
                        raise Unusable("that the server failed on")
                    given = tuple(self._conversation(task, reply) for reply in replies)
                    yield replace(task, prompt=None, given=given)
                except Unusable as reason:
                    self._tasks.skip(Unusable(reason.args[0]))

    def _is_text(self, row: Example | None) -> bool:
        """Whether the server is to continue its tokens, rather than answer its messages."""
        assert row
        rendered = row.verbatim and self._tasks.masker.opening(str(row.prompt))
        return bool(row.has_ids or rendered or not self._tasks.chat.has_template)

    def _ask(self, job: tuple[Task, bool | None]) -> list[_Reply]:
        (task, as_text), options = job, self._options
        settings: dict[str, Any] = {
            "max_tokens": options.answer_tokens,
            "temperature": 0.0 if task.held_out else options.answer_temperature,
            "seed": derive_seed(options.seed, task.origin) >> 33,
        }
        row, tokens = task.row, task.prompt and task.prompt.tokens
        if row is None:
            assert self._opening
            room = self._opening.limit - len(self._opening.tokens)
            like = self._opening.sampler
            sampling = {"temperature": like.temperature, "top_p": like.top_p, "max_tokens": room}
            text, _ = self._complete(settings | sampling | {"prompt": self._opening.tokens})
            row = Example(str(text["content"]).strip() or " ", "a written prompt")
            as_text = not self._tasks.chat.has_template
        if image_sources(row.prompt):
            raise Failure("cannot be sent a row's images", passing=False)
        if as_text:
            answer, ended = self._complete(settings | {"prompt": tokens or row.prompt})
            return [_Reply(replace(row, answer=(answer,), verbatim=True), ended)]

        extras = {"tools": row.tools, "chat_template_kwargs": options.chat_template_kwargs}
        settings |= {name: value for name, value in extras.items() if value}
        messages, replies = row.messages, []
        for followup in (*row.followups, None):
            answer, ended = self._complete(settings | {"messages": messages})
            replies.append(
                _Reply(Example(messages, row.where, "", (answer,), (), row.tools), ended)
            )
            messages = [*messages, answer, {"role": "user", "content": followup}]
        return replies

    def _complete(self, body: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        reply = self._server.post("chat/completions" if "messages" in body else "completions", body)
        take_states(reply, self._server.timeout)  # an extracting server leaves a file for each
        try:
            choice = reply["choices"][0]
            said = choice["message"] if "messages" in body else {"content": choice["text"]}
            answer: dict[str, Any] = {"role": "assistant", "content": str(said["content"] or "")}
        except (KeyError, IndexError, TypeError):
            raise Failure("gave a reply with no answer in it") from None
        if thought := next(filter(None, map(said.get, REASONING)), None):
            answer |= dict.fromkeys(REASONING, thought)
        if said.get("tool_calls"):
            answer["tool_calls"] = said["tool_calls"]
        return answer, choice.get("finish_reason") != "length"

    def _conversation(self, task: Task, reply: _Reply) -> Conversation:
        """Only the new answer is scored, and one that was cut off gets no closing."""
        tasks, chat, row = self._tasks, self._tasks.chat, reply.row
        prompt = tasks.to_answer(
            task, replace(row, verbatim=row.verbatim and bool(task.row))
        ).prompt
        assert prompt
        content = row.answer[0]["content"]
        if row.verbatim or row.answer[0].keys() == {"role", "content"}:
            closing = tasks.masker.closing() if reply.ended else []
            tokens, start = prompt.tokens + chat.continuation(content) + closing, len(prompt.tokens)
        else:  # only the template knows how to spell a thought or a call
            text = tasks.with_answer(row)[0]
            (tokens, mask), starts = text, text.starts
            start, end = max(starts, default=0), len(mask) - [*reversed(mask), True].index(True)
            tokens = tokens[
                : end if reply.ended else min(end - 1, start + self._options.answer_tokens)
            ]
        mask = [at >= start for at in range(len(tokens))]
        return tasks.conversation(key_of(prompt.tokens, []), Masked(tokens, mask), row.where)
