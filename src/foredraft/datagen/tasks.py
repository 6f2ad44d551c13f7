"""Turning records into this rank's work: prompts to answer, and conversations that have answers."""

import itertools
import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import derive_seed
from foredraft.data.chat.images import as_text, image_sources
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

# An origin is the key of a record: a hash of its content. These arrays of them are sorted.
Origins = NDArray[np.int64]

_HOLD_OUT_EVERY = 20  # one record in this many is held out,
_MAX_HELD_OUT = 128  # until this many are
_SHUFFLE_WINDOW = 1 << 23  # characters of records that are held for shuffling
_RECORD_OVERHEAD = 200  # characters that a record counts for in that window, beyond its repr
# Unless --max-length is given, a row's images may take this many tokens beyond it.
_MAX_IMAGE_TOKENS = 16_384
_TRUNCATED = "cut at --max-length, and kept"
_TOLERATED_BAD_RECORDS = 10  # this many are named in warnings, and pass whatever their share
_MIN_RECORDS_FOR_SHARE = 100  # with fewer, the share of bad ones is judged only at the end
_PLAIN_TEXT_PROMPT = 24  # tokens of a plain text that the target goes on from


@dataclass(frozen=True)
class Task:
    """What is to be done for one record.

    With a `prompt`, it is to be answered. With `given` conversations, only their hidden states are
    needed. With neither, the prompt is yet to be written too.
    """

    origin: int  # tells its record from all others, wherever it stands in the data
    held_out: bool
    example: Example | None = None
    prompt: Encoded | None = None
    given: tuple[Conversation, ...] = ()
    media: Callable[[], Media] | None = None  # the images of what is given
    image_room: int = 0  # the tokens that its images may take beyond --max-length


class Unusable(Exception):
    """A record cannot be used.

    `reason` completes "rows ..." in the count of skipped records. With a `message`, the record is
    also a bad one: the user is warned, and it counts toward --max-bad-share. Without `is_bad`,
    only the first such message is shown, and none counts.
    """

    def __init__(self, reason: str, message: str | None = None, is_bad: bool = True) -> None:
        super().__init__(reason, message, is_bad)
        self.reason = reason
        self.message = message
        self.is_bad = is_bad


class Tasks:
    """Reads the data in a seeded order, and makes a `Task` of each record that this rank owns.

    It also counts the records that are skipped, and stops the run if too many are bad.
    """

    def __init__(
        self,
        data: str | Dumps | None,
        chat: Chat,
        spec: TargetSpec,
        options: DataConfig,
        group: Group,
        can_answer: bool,
    ) -> None:
        """Without `data`, the target writes the prompts. The ranks of `group` divide the records.

        With `can_answer`, held-out records get new answers even if the others keep their own.
        """
        self.data = data
        self.chat = chat
        self.options = options
        self.masker = Masker(chat, options.chat_template_kwargs)
        self.max_length = min(options.max_length, spec.context)
        # An answer needs two tokens to have one that is scored.
        answer_room = max(2, min(options.answer_tokens, self.max_length // 4))
        self.longest_prompt = self.max_length - answer_room
        self.max_image_room = 0
        if spec.sees_images and "max_length" not in options.model_fields_set:
            self.max_image_room = min(_MAX_IMAGE_TOKENS, spec.context - self.max_length)
        self.skipped: Counter[str] = Counter()  # this rank's records, by reason
        self.first_problem = ""
        self.num_read = 0  # of all ranks' records
        self._spec = spec
        self._group = group
        self._can_answer = can_answer
        self._num_tried = 0  # of this rank's distinct records
        self._num_bad = 0

    def pending(self, limit: int | None, done: Origins | Sequence[int] = ()) -> Iterator[Task]:
        """This rank's tasks, until all ranks together have `limit` usable records.

        `done` has the sorted origins that are stored already. A record's owner follows from its
        content, so ranks need not communicate, and a repeated record goes to the same rank.
        """
        seen: set[int] = set()
        num_usable = 0
        num_new = 0
        for index, (origin, record) in enumerate(self._records()):
            self.num_read = index + 1
            if limit and num_usable >= limit:
                return
            is_own = origin % self._group.size == self._group.rank
            if not is_own and not limit:  # with a limit, each rank must count all usable records
                continue
            if origin in seen:
                if is_own:
                    self.skipped["repeated"] += 1
                continue
            seen.add(origin)
            if is_own:
                self._num_tried += 1
            if _contains(done, origin):
                num_usable += 1
                continue
            task = self._try_to_prepare(Task(origin, _is_held_out(index)), record, is_own)
            if task is None:
                continue
            num_usable += 1
            num_new += 1
            # Stored records count toward the limit even if reordered data now has them later.
            within_limit = not limit or len(done) + num_new <= limit
            if is_own and within_limit:
                yield task
        self._check_bad_share()

    def max_length_of(self, task: Task) -> int:
        """The most tokens that its conversation may have, with the answer."""
        return self.max_length + task.image_room

    def count(self, at_most: int | None) -> int:
        """The number of records, usable or not."""
        assert self.data is not None
        records: Iterable[object]
        if isinstance(self.data, Dumps):
            records = self.data.names
        else:
            records = read_examples(self.data, self.options.columns, warn=False)
        return sum(1 for _ in itertools.islice(records, at_most))

    def skip(self, reason: str, message: str | None = None, is_bad: bool = True) -> None:
        """Count a skipped record. The arguments are those of `Unusable`."""
        self.skipped[reason] += 1
        if message is None:
            return
        if not self.first_problem:
            self.first_problem = message
        if not is_bad:
            if self.skipped[reason] == 1:
                log.warning("Skipped, as others like it will be: %s", message)
            return
        self._num_bad += 1
        if self._num_bad <= _TOLERATED_BAD_RECORDS:
            log.warning("Skipped: %s", message)
        if self._num_tried >= _MIN_RECORDS_FOR_SHARE:
            self._check_bad_share()

    def origin(self, record: Example | BadRecord) -> int:
        """The key under which a feature set stores the record. It follows from the content."""
        if isinstance(record, BadRecord):
            return key_of(str(record))
        answer = record.answer if self.options.answers == "data" else ()
        content: list[Any] = [record.prompt, record.followups, record.tools, record.mask, answer]
        if record.template_options:  # other records keep the key that version 1 stored for them
            content.append(record.template_options)
        return key_of(*content)

    def to_answer(self, task: Task, example: Example) -> Task:
        """The task of answering the example's prompt. Raises `Unusable`."""
        try:
            prompt = self._encode_prompt(example)
        except ForedraftError as error:
            raise _rejection(example, str(error)) from None
        image_room = 0
        if prompt.media:
            text_length = len(self._encode_prompt(_without_images(example)).tokens)
            image_room = self._image_room(
                example, len(prompt.tokens), text_length, self.longest_prompt
            )
        if len(prompt.tokens) > self.longest_prompt + image_room:
            raise Unusable("too long")
        return replace(task, example=example, prompt=prompt, image_room=image_room)

    def conversation(
        self, key: int, text: Masked, where: str, has_images: bool = False
    ) -> Conversation:
        """The text, cut at --max-length. Raises `Unusable` if no token of it is scored.

        One with images is not cut, since that could fall inside an image.
        """
        length = len(text.tokens) if has_images else self.max_length
        cut = Conversation(key, text.tokens[:length], text.mask[:length])
        if not cut.teaches:
            whole = Conversation(key, text.tokens, text.mask)
            fix = "within --max-length; raise that" if whole.teaches else "in it; give it an answer"
            raise Unusable("with no scored token", f"{where} has no token to score {fix}")
        if len(text.tokens) > length:
            self.skipped[_TRUNCATED] += 1
        return cut

    def _records(self) -> Iterator[tuple[int, Example | BadRecord | None]]:
        """Each origin with its record. A dump or an unwritten prompt has only an origin."""
        if self.data is None:
            for index in itertools.count():
                yield derive_seed(self.options.seed, -1 - index) >> 1, None  # a key has 63 bits
        elif isinstance(self.data, Dumps):
            for key in self.data.names:
                yield key, None
        else:
            records = read_examples(self.data, self.options.columns)
            for record in _shuffled(records, self.options.seed):
                yield self.origin(record), record

    def _try_to_prepare(
        self, task: Task, record: Example | BadRecord | None, is_own: bool
    ) -> Task | None:
        """The filled-in task, or None. Only a record's owner counts it as skipped or truncated."""
        num_truncated = self.skipped[_TRUNCATED]
        try:
            if isinstance(self.data, Dumps):
                return self._from_dump(task, self.data)
            return task if record is None else self._from_record(task, record)
        except Unusable as unusable:
            if is_own:
                self.skip(unusable.reason, unusable.message, unusable.is_bad)
            return None
        finally:
            if not is_own:
                self.skipped[_TRUNCATED] = num_truncated

    def _from_record(self, task: Task, record: Example | BadRecord) -> Task:
        if isinstance(record, BadRecord):
            raise Unusable("unreadable", str(record))
        if self.options.answers != "data":
            return self.to_answer(task, record)
        text, media = self._encode_with_answer(record)
        key = key_of(text.tokens, image_sources(record.prompt))
        given = self.conversation(key, text, record.where, has_images=media is not None)
        # Only the target's own answers show what decoding would accept.
        if task.held_out and self._can_answer:
            try:
                return self.to_answer(task, replace(record, followups=()))
            except Unusable:
                task = replace(task, held_out=False)
        return replace(task, given=(given,), media=media)

    def _from_dump(self, task: Task, dumps: Dumps) -> Task:
        try:
            text = dumps.text(task.origin, self.masker, self._spec.vocabulary)
        except ForedraftError as error:
            raise Unusable("unreadable", str(error)) from None
        given = self.conversation(task.origin, text, dumps.where(task.origin))
        return replace(task, given=(given,))

    def _encode_prompt(self, example: Example) -> Encoded:
        """Token ids may hold answers, and then their prompt is what precedes the last one."""
        if not example.has_ids:
            options = self.options.chat_template_kwargs
            return encode_prompt(example, self.chat, options, self.masker.own_tags)
        text, _ = self._encode_with_answer(example)
        if text.starts:
            return Encoded(text.tokens[: max(text.starts)])
        if example.mask:
            return Encoded(text.tokens[:_PLAIN_TEXT_PROMPT])
        return Encoded(list(text.tokens))

    def _encode_with_answer(self, example: Example) -> tuple[Masked, Callable[[], Media] | None]:
        """The tokens and loss mask of the prompt and its own answer, and their images."""
        tools = example.tools
        try:
            if example.has_ids:
                ids = self.chat.encode(example.prompt, {}).tokens
                text = Masked(ids, example.mask) if example.mask else self.masker.ids(ids)
                return text, None
            if example.verbatim:
                return self.masker.text(str(example.prompt)), None
            messages = [*example.messages, *example.answer]
            if not image_sources(messages):
                return self.masker.conversation(messages, tools, example.template_options), None
            text, media = self.masker.with_images(messages, tools, example.template_options)
            alone = self.masker.conversation(as_text(messages), tools, example.template_options)
        except BrokenCall as error:
            raise Unusable("with an unusable tool call", f"{example.where}: {error}") from None
        except ForedraftError as error:
            raise _rejection(example, f"{example.where}: {error}") from None
        image_room = self._image_room(example, len(text.tokens), len(alone.tokens), self.max_length)
        if len(text.tokens) > self.max_length + image_room:
            raise Unusable("too long")
        return text, media

    def _image_room(self, example: Example, length: int, text_length: int, limit: int) -> int:
        """How far a row's images raise `limit`. Raises `Unusable` if only they make it too long."""
        image_tokens = max(0, length - text_length)
        room = min(image_tokens, self.max_image_room)
        if text_length <= limit < length - room:
            fix = "shrink them, or set their size with --processor-kwargs"
            if self.max_length + room < self._spec.context:
                fix = f"raise --max-length, {fix}"
            raise Unusable(
                "too long with their images",
                f"{example.where}: its images take {image_tokens:,} tokens, and leave no room in "
                f"{self.max_length + room:,}; {fix}",
                is_bad=False,
            )
        return room

    def _check_bad_share(self) -> None:
        share = self.options.max_bad_share
        if self._num_bad > max(_TOLERATED_BAD_RECORDS, share * self._num_tried):
            raise ForedraftError(
                f"{self._num_bad} of {self._num_tried} rows are bad, which is over "
                f"--max-bad-share {share:g}. The first: {self.first_problem}"
            )


def num_held_out(num_records: int) -> int:
    """How many of so many records are held out."""
    return min(_MAX_HELD_OUT, math.ceil(num_records / _HOLD_OUT_EVERY))


def _is_held_out(index: int) -> bool:
    return index % _HOLD_OUT_EVERY == 0 and index // _HOLD_OUT_EVERY < _MAX_HELD_OUT


def _contains(sorted_origins: Origins | Sequence[int], origin: int) -> bool:
    index = int(np.searchsorted(sorted_origins, origin))
    return index < len(sorted_origins) and sorted_origins[index] == origin


def _without_images(example: Example) -> Example:
    return replace(example, prompt=as_text(example.messages))


def _rejection(example: Example, message: str) -> Unusable:
    """For an example that could not be encoded."""
    if image_sources(example.prompt):
        return Unusable("with an unusable image", message)
    return Unusable("rejected by the chat template", message)


def _shuffled(records: Iterable[Example | BadRecord], seed: int) -> Iterator[Example | BadRecord]:
    """Shuffle within a window, so that a run that reads part of a sorted file still gets a mix.

    Stored runs depend on this order, and so on the length of an `Example`'s repr.
    """
    generator = random.Random(seed)
    window: list[tuple[int, Example | BadRecord]] = []
    window_size = 0
    for record in records:
        size = _RECORD_OVERHEAD
        if isinstance(record, Example):
            size += len(repr(replace(record, where="")))  # the file's path must not matter
        window.append((size, record))
        window_size += size
        while window_size > _SHUFFLE_WINDOW:
            index = generator.randrange(len(window))
            window[index], window[-1] = window[-1], window[index]
            drawn_size, drawn = window.pop()
            window_size -= drawn_size
            yield drawn
    generator.shuffle(window)
    for _, record in window:
        yield record
