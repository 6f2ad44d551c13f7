"""Answers from an OpenAI-compatible server that runs the target."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.data.chat.images import image_sources
from foredraft.data.chat.masks import BrokenCall, Masked
from foredraft.data.chat.messages import read_messages
from foredraft.data.chat.tool_calls import with_arguments
from foredraft.data.features.samples import Conversation, key_of
from foredraft.data.features.stream import take_states
from foredraft.data.readers.examples import Example
from foredraft.data.remote import Failure, Server
from foredraft.data.schema import REASONING, is_list_of
from foredraft.datagen.answer_generator import prompt_request
from foredraft.datagen.options import DEFAULT_WRITE_BATCH_SIZE
from foredraft.datagen.tasks import Task, Tasks, Unusable

log = logging.getLogger(__name__)

# vLLM and SGLang fill what a request leaves out from the model's generation_config.json, and
# llama.cpp has defaults of its own. We decode with none of these, so each is turned off by name.
_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_EXTENSIONS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "return_token_ids": True}

# Marks where an answer was cut off, so that the place can be found in the template's rendering.
_CUT_MARK = "FOREDRAFTCUT"


class _Job(NamedTuple):
    """A task, with what a worker thread would need the tokenizer to find out."""

    task: Task
    as_text: bool  # whether it goes to the completions route, and not to the chat route


class _Reply(NamedTuple):
    """One answer, as the server gave it."""

    message: dict[str, Any]
    is_chat: bool  # rather than the continuation of a text
    ended: bool  # rather than cut off at the length limit
    tokens: list[int] | None  # the answer's, if the server offers them
    prompt_tokens: list[int] | None


class ServerAnswers:
    """Turns tasks with prompts into tasks with given conversations, by asking a server.

    The worker threads only talk to the server. The tokenizer is used in the caller's thread alone.
    """

    def __init__(self, server: Server, tasks: Tasks) -> None:
        self._server = server
        self._tasks = tasks
        self._options = tasks.options
        self._opening = prompt_request(tasks, 0) if tasks.data is None else None
        self._warned_of_prompts = False

    def answered(self, pending: Iterable[Task]) -> Generator[Task, None, None]:
        """The tasks in order, less those that fail, which are counted as skipped."""
        jobs = (_Job(task, self._is_text(task)) for task in pending)
        ahead = self._options.write_batch_size or DEFAULT_WRITE_BATCH_SIZE
        with closing(self._server.each(self._ask, jobs, ahead)) as results:
            for (task, _), replies in results:
                if replies is None:
                    self._tasks.skip("that the server failed on")
                    continue
                try:
                    given = tuple(self._conversation(task, *reply) for reply in replies)
                except Unusable as unusable:
                    self._tasks.skip(unusable.reason)
                    continue
                yield replace(task, prompt=None, given=given)

    def _is_text(self, task: Task) -> bool:
        """Whether the server is to continue the prompt's tokens, and not to answer messages."""
        example = task.example
        if not self._tasks.chat.has_template:
            return True
        if example is None:
            return False
        if example.has_ids:
            return True
        return example.verbatim and bool(self._tasks.masker.opening(str(example.prompt)))

    def _ask(self, job: _Job) -> list[tuple[Example, _Reply]]:
        """Each of a record's prompts, with its answer."""
        task = job.task
        options = self._options
        temperature = 0.0 if task.held_out else options.answer_temperature
        seed = derive_seed(options.seed, task.origin) >> 33  # servers take 31 bits
        sampler = Sampler(temperature, seed=seed)
        example = task.example or self._written_prompt(seed)
        if image_sources(example.prompt):
            raise Failure("cannot be sent a row's images", transient=False)
        if job.as_text:
            prompt = task.prompt.tokens if task.prompt else example.prompt
            return [(example, self._complete({"prompt": prompt}, sampler, options.answer_tokens))]

        template_options = {**options.chat_template_kwargs, **example.template_options}
        extras = {"tools": example.tools, "chat_template_kwargs": template_options}
        extras = {name: value for name, value in extras.items() if value}
        messages = [with_arguments(message, as_object=False) for message in example.messages]
        replies = []
        for followup in (*example.followups, None):
            reply = self._complete({"messages": messages, **extras}, sampler, options.answer_tokens)
            replies.append((replace(example, prompt=messages, verbatim=False), reply))
            messages = [*messages, reply.message, {"role": "user", "content": followup}]
        return replies

    def _written_prompt(self, seed: int) -> Example:
        """Have the server write a prompt, by continuing the opening of a user's turn."""
        assert self._opening
        sampler = replace(self._opening.sampler, seed=seed)
        room = self._opening.max_length - len(self._opening.tokens)
        reply = self._complete({"prompt": self._opening.tokens}, sampler, room)
        return Example(str(reply.message["content"]).strip() or " ", "a written prompt")

    def _complete(self, asked: dict[str, Any], sampler: Sampler, max_tokens: int) -> _Reply:
        """One request. `asked` has its messages or its prompt."""
        is_chat = "messages" in asked
        sampling = {
            "temperature": sampler.temperature,
            "top_p": sampler.top_p,
            "seed": sampler.seed,
        }
        body = {**asked, **sampling, **_NO_PENALTIES, "max_tokens": max_tokens}
        route = "chat/completions" if is_chat else "completions"
        reply = self._server.post(route, body, _EXTENSIONS)
        take_states(reply, self._server.timeout)  # an extracting server leaves a file for each
        try:
            choice = reply["choices"][0]
            said = choice["message"] if is_chat else {"content": choice["text"]}
            kept = {name: said.get(name) for name in ("tool_calls", "function_call", *REASONING)}
            (message,) = read_messages([{"role": "assistant", "content": said["content"], **kept}])
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise Failure("gave a reply with no answer in it") from None
        if choice.get("finish_reason") in ("abort", "error"):
            raise Failure("broke off an answer")
        tokens = choice.get("token_ids")
        prompt_tokens = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        return _Reply(
            message,
            is_chat=is_chat,
            ended=choice.get("finish_reason") != "length",
            tokens=tokens if is_list_of(tokens, int) else None,
            prompt_tokens=prompt_tokens if is_list_of(prompt_tokens, int) else None,
        )

    def _conversation(self, task: Task, example: Example, reply: _Reply) -> Conversation:
        """Decoding's prompt and the new answer, which alone is scored."""
        encoded = self._tasks.to_answer(task, example).prompt
        assert encoded
        prompt = encoded.tokens
        if reply.prompt_tokens not in (None, prompt) and not self._warned_of_prompts:
            self._warned_of_prompts = True
            log.warning(
                "The server at %s makes other tokens of a prompt than the target's own files do "
                "(first for %s). Check its model, its chat template and --chat-template-kwargs.",
                self._server.url,
                example.where,
            )
        answer = (
            self._from_text(example, reply) if reply.tokens is None else self._from_tokens(reply)
        )
        mask = [False] * len(prompt) + [True] * len(answer)
        return self._tasks.conversation(
            key_of(prompt, []), Masked(prompt + answer, mask), example.where
        )

    def _from_tokens(self, reply: _Reply) -> list[int]:
        """The server's own tokens, up to where our decoding would stop."""
        assert reply.tokens
        chat = self._tasks.chat
        if not chat.knows(reply.tokens):
            raise ForedraftError(
                f"the server at {self._server.url} wrote tokens that the target does not have; "
                "it runs another model, so give the URL of one that runs the target"
            )
        for index, token in enumerate(reply.tokens):
            if token in chat.end_tokens:
                return reply.tokens[: index + 1]
        return reply.tokens + self._tasks.masker.closing() if reply.ended else reply.tokens

    def _from_text(self, example: Example, reply: _Reply) -> list[int]:
        """The tokens of an answer that came as text. One that was cut off gets no closing."""
        chat = self._tasks.chat
        masker = self._tasks.masker
        message = reply.message
        if message.keys() == {"role", "content"}:
            text = message["content"]
            if reply.is_chat:
                text = masker.raw_completion(
                    example.messages, text, example.tools, example.template_options
                )
            return chat.continuation(text) + (masker.closing() if reply.ended else [])
        message = {**message, "content": message["content"].lstrip()}  # the template has that space
        if not reply.ended and message["content"]:
            message["content"] += _CUT_MARK
        elif not reply.ended and "reasoning" in message:
            message |= dict.fromkeys(REASONING, message["reasoning"] + _CUT_MARK)
        try:  # the server took a thought or a call out of the text, and the template spells them
            exchange = masker.exchange(
                [*example.messages, message], example.tools, example.template_options
            )
        except BrokenCall:
            raise Unusable("with an unusable tool call") from None
        except ForedraftError:
            raise Unusable("rejected by the chat template") from None
        text = exchange.completion[: max((end for _, end in exchange.last), default=0)]
        if reply.ended or _CUT_MARK in text:
            return chat.continuation(text.partition(_CUT_MARK)[0])
        return chat.continuation(text)[:-1][: self._options.answer_tokens]
