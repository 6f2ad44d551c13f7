"""Turning rows into this rank's work: prompts to answer, and conversations that have answers."""

import itertools
import logging
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import derive_seed
from foredraft.data.chat.images import image_sources
from foredraft.data.chat.masks import BrokenCall, Masked, Masker
from foredraft.data.chat.template import Chat, Encoded
from foredraft.data.features.dumps import Dumps
from foredraft.data.features.samples import Conversation, key_of
from foredraft.data.readers.examples import BadRecord, Example, read_examples
from foredraft.data.readers.prompts import encode_prompt
from foredraft.datagen.options import DataConfig
from foredraft.distributed.group import Group
from foredraft.targets.interface import Media, TargetSpec

log = logging.getLogger(__name__)

_HOLD_OUT_EVERY, _HOLD_OUT_MOST = 20, 128
_SHUFFLED = 1 << 23  # characters of rows that are held for shuffling
_CUT = "cut at --max-length, and kept"
_NAMED = 10  # bad rows that are named, and that are borne whatever their share
_OPENING = 24  # tokens of a plain text that the target goes on from


@dataclass(frozen=True)
class Task:
    """With neither a prompt nor conversations, the prompt is yet to be written too."""

    origin: int  # tells its row from all others, wherever it stands in the data
    held_out: bool
    row: Example | None = None
    prompt: Encoded | None = None
    given: tuple[Conversation, ...] = ()
    media: Callable[[], Media] | None = None  # for what is given


class Unusable(Exception):
    """The reason, which completes "rows ..."; and for a bad row, the message."""


class Tasks:
    def __init__(
        self,
        rows: str | Dumps | None,
        chat: Chat,
        spec: TargetSpec,
        options: DataConfig,
        group: Group,
        can_answer: bool,
    ) -> None:
        """With `can_answer`, held-out rows get new answers whoever gives the others'."""
        self.chat, self.options, self.rows = chat, options, rows
        self.masker = Masker(chat, options.chat_template_kwargs)
        self.max_length = min(options.max_length, spec.context)
        self.longest_prompt = self.max_length - max(
            2, min(options.answer_tokens, self.max_length // 4)
        )
        self.skipped: Counter[str] = Counter()  # of this rank's rows
        self.first_problem = ""
        self._spec, self._group, self._can_answer = spec, group, can_answer
        self.read = self._bad = self._tried = 0

    def pending(self, limit: int | None, done: Any = ()) -> Iterator[Task]:
        """`done` has the sorted origins that are stored already.

        A row's owner follows from its content, so ranks need not talk and repeats meet.
        """
        seen: set[int] = set()
        used = added = 0
        for index, (origin, make) in enumerate(self._candidates()):
            self.read = index + 1
            own = origin % self._group.size == self._group.rank
            if limit and used >= limit:
                return
            if not own and not limit:  # with a limit, each rank must count all usable rows
                continue
            if origin in seen:
                self.skipped["repeated"] += own
                continue
            seen.add(origin)
            self._tried += own
            if (at := np.searchsorted(done, origin)) < len(done) and done[at] == origin:
                used += 1
                continue
            turn, place = divmod(index, _HOLD_OUT_EVERY)
            cut_before = self.skipped[_CUT]
            try:
                task = make(Task(origin, held_out=place == 0 and turn < _HOLD_OUT_MOST))
            except Unusable as reason:
                if own:
                    self.skip(reason)
                continue
            finally:
                if not own:  # its owner counts it
                    self.skipped[_CUT] = cut_before
            used += 1
            added += 1
            # Stored rows count toward the limit even if reordered data now has them later.
            if own and not (limit and len(done) + added > limit):
                yield task
        self._check_share(0)

    def count(self, most: int | None) -> int:
        """Rows, usable or not."""
        rows = self.rows
        assert rows is not None
        if isinstance(rows, Dumps):
            return sum(1 for _ in itertools.islice(rows.names, most))
        listed = read_examples(rows, self.options.columns, warn=False)
        return sum(1 for _ in itertools.islice(listed, most))

    def skip(self, reason: Unusable) -> None:
        self.skipped[reason.args[0]] += 1
        for message in reason.args[1:]:
            self._bad, self.first_problem = self._bad + 1, self.first_problem or message
            if self._bad <= _NAMED:
                log.warning("Skipped: %s", message)
            self._check_share(100)

    def to_answer(self, task: Task, row: Example) -> Task:
        try:
            prompt = self._prompt(row)
        except ForedraftError as error:
            raise self._rejection(row, str(error)) from None
        if len(prompt.tokens) > self.longest_prompt:
            raise Unusable("too long")
        return replace(task, row=row, prompt=prompt)

    def conversation(self, key: int, text: Masked, where: str) -> Conversation:
        whole = Conversation(key, *text)
        cut = Conversation(key, text.tokens[: self.max_length], text.mask[: self.max_length])
        if not cut.teaches:
            fix = "within --max-length; raise that" if whole.teaches else "in it; give it an answer"
            raise Unusable("with no scored token", f"{where} has no token to score {fix}")
        self.skipped[_CUT] += len(text.tokens) > self.max_length
        return cut

    def with_answer(self, row: Example) -> tuple[Masked, Callable[[], Media] | None]:
        try:
            if row.has_ids:
                ids = self.chat.encode(row.prompt, {}).tokens
                return Masked(ids, row.mask) if row.mask else self.masker.ids(ids), None
            if row.verbatim:
                return self.masker.text(str(row.prompt)), None
            messages = [*row.messages, *row.answer]
            if not image_sources(messages):
                return self.masker.conversation(messages, row.tools, row.template_options), None
            text, media = self.masker.with_images(messages, row.tools, row.template_options)
        except BrokenCall as error:
            raise Unusable("with an unusable tool call", f"{row.where}: {error}") from None
        except ForedraftError as error:
            raise self._rejection(row, f"{row.where}: {error}") from None
        if len(text.tokens) > self.max_length:  # a cut could fall inside an image
            raise Unusable("too long")
        return text, media

    def _candidates(self) -> Iterator[tuple[int, Callable[[Task], Task]]]:
        if self.rows is None:
            for index in itertools.count():
                yield derive_seed(self.options.seed, -1 - index) >> 1, lambda task: task
        elif isinstance(dumps := self.rows, Dumps):
            for key in dumps.names:
                yield key, lambda task: self._from_dump(task, dumps)
        else:
            for row in _shuffled(read_examples(dumps, self.options.columns), self.options.seed):
                yield self.origin(row), lambda task, row=row: self._from_row(task, row)  # type: ignore[misc]

    def origin(self, row: Example | BadRecord) -> int:
        """The key under which a feature set stores the row. It follows from the row's content."""
        if isinstance(row, BadRecord):
            return key_of(str(row))
        answer = row.answer if self.options.answers == "data" else ()
        content: list[Any] = [row.prompt, row.followups, row.tools, row.mask, answer]
        if row.template_options:  # other rows keep the key that version 1 stored for them
            content.append(row.template_options)
        return key_of(*content)

    def _from_row(self, task: Task, row: Example | BadRecord) -> Task:
        if isinstance(row, BadRecord):
            raise Unusable("unreadable", str(row))
        if self.options.answers != "data":
            return self.to_answer(task, row)
        text, media = self.with_answer(row)
        given = self.conversation(key_of(text.tokens, image_sources(row.prompt)), text, row.where)
        if task.held_out and self._can_answer:  # only the target's own show what decoding accepts
            try:
                return self.to_answer(task, replace(row, followups=()))
            except Unusable:
                task = replace(task, held_out=False)
        return replace(task, given=(given,), media=media)

    def _from_dump(self, task: Task, dumps: Dumps) -> Task:
        try:
            text = dumps.text(task.origin, self.masker, self._spec.vocabulary)
        except ForedraftError as error:
            raise Unusable("unreadable", str(error)) from None
        return replace(
            task, given=(self.conversation(task.origin, text, dumps.where(task.origin)),)
        )

    def _prompt(self, row: Example) -> Encoded:
        if not row.has_ids:
            return encode_prompt(row, self.chat, self.options.chat_template_kwargs)
        text = self.with_answer(row)[0]
        return Encoded(text.tokens[: max(text.starts, default=_OPENING if row.mask else None)])

    def _rejection(self, row: Example, message: str) -> Unusable:
        seeing = image_sources(row.prompt)
        return Unusable(
            "with an unusable image" if seeing else "rejected by the chat template", message
        )

    def _check_share(self, least: int) -> None:
        share = self.options.max_bad_share
        if self._tried >= least and self._bad > max(_NAMED, share * self._tried):
            raise ForedraftError(
                f"{self._bad} of {self._tried} rows are bad, which is over --max-bad-share "
                f"{share:g}. The first: {self.first_problem}"
            )


def held_out_of(rows: int) -> int:
    return min(_HOLD_OUT_MOST, -(-rows // _HOLD_OUT_EVERY))


def _shuffled(rows: Iterable[Example | BadRecord], seed: int) -> Iterator[Example | BadRecord]:
    """Within a window, so that a run that reads only some of a sorted file still gets a mix."""
    generator, window, size = random.Random(seed), list[tuple[int, Example | BadRecord]](), 0
    for row in rows:
        # The order must not depend on the length of the file's path.
        weight = 200 if isinstance(row, BadRecord) else 200 + len(repr(replace(row, where="")))
        window.append((weight, row))
        size += weight
        while size > _SHUFFLED:
            at = generator.randrange(len(window))
            window[at], window[-1] = window[-1], window[at]
            size -= window[-1][0]
            yield window.pop()[1]
    generator.shuffle(window)
    yield from (row for _, row in window)
