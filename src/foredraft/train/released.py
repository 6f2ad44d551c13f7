"""Matching what release 0.1.0 stored to today's inputs.

That release recorded paths where we record digests. What it stored still shows much of the
content: the fingerprint of the target's weights, each row's key and tokens, and the row count.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.core.files import located, user_path
from foredraft.data.features import FeatureSet
from foredraft.data.images import image_sources
from foredraft.data.records import data_files
from foredraft.data.rows import Example, read_examples
from foredraft.data.samples import key_of
from foredraft.targets.source import TargetSource
from foredraft.train.tasks import Task, Tasks, Unusable

_PARAGRAPH = "\n\n"
# Files that are copied together get times this close, in either order.
_COPY_SECONDS = 0.25


def released_origins(row: Example, tasks: Tasks, stored_data: str | None) -> Iterator[int]:
    """The keys that the release may have given this row, which it read from `stored_data`.

    It left a context, a history and some system turns out of the prompt, and keyed an image by
    its path.
    """
    answer = row.answer if tasks.options.answers == "data" else ()
    for prompt in _shorter_prompts(row):
        for spelling in _with_image_paths(prompt, str(tasks.rows), stored_data):
            yield key_of(spelling, row.followups, row.tools, row.mask, answer)


def _shorter_prompts(row: Example) -> Iterator[Any]:
    yield row.prompt
    if row.has_ids or row.verbatim:
        return
    *earlier, last = row.messages
    system = [message for message in earlier[:1] if message["role"] == "system"]
    for kept in (earlier, earlier[len(system) :], system, []):
        for content in _without_context(last["content"]):
            is_bare = not kept and isinstance(content, str)
            yield content if is_bare else [*kept, last | {"content": content}]


def _without_context(content: Any) -> Iterator[Any]:
    """A context now stands above a question, or below an instruction."""
    yield content
    paragraphs = content.split(_PARAGRAPH) if isinstance(content, str) else []
    for cut in range(1, len(paragraphs)):
        yield _PARAGRAPH.join(paragraphs[cut:])
        yield _PARAGRAPH.join(paragraphs[:cut])


def _with_image_paths(prompt: Any, data: str, stored_data: str | None) -> Iterator[Any]:
    """Each image by its path: as it is named now, and as it was beside the stored data."""
    yield prompt
    if not any(isinstance(source, Path) for source in image_sources(prompt)):
        return
    yield json.loads(json.dumps(prompt, default=str))
    now, then = user_path(data), Path(stored_data or data)
    if now.is_file():
        now, then = now.parent, then.parent

    def as_it_was(image: Any) -> str:
        is_beside = isinstance(image, Path) and image.is_relative_to(now)
        return str(then / image.relative_to(now) if is_beside else image)

    yield json.loads(json.dumps(prompt, default=as_it_was))


def encodes_otherwise(stored: FeatureSet, origin: int, row: Example, tasks: Tasks) -> bool | None:
    """Whether the row's prompt now has other tokens than it was stored with.

    None if this row cannot tell: only a bare prompt is sure to be rendered as it was.
    """
    if not isinstance(row.prompt, str) or row.verbatim:
        return None
    # A given answer was rendered with its prompt, and a held-out row was answered as in decoding.
    held_out_only = tasks.options.answers == "data"
    conversations = stored.conversations_of(origin, held_out_only)
    if not conversations or (held_out_only and not stored.manifest.own_held_out):
        return None
    try:
        prompt = tasks.to_answer(Task(origin, held_out=False), row).prompt
    except Unusable:
        return True
    assert prompt
    return all(each.tokens[: len(prompt.tokens)] != prompt.tokens for each in conversations)


def has_dated_template(source: TargetSource) -> bool:
    """Such a chat template, as Llama 3.2's, gives other tokens each day."""
    return "strftime_now" in str(source.tokenizer.chat_template)


def row_count_differs(tasks: Tasks, conversations: int, skipped: int, limit: int | None) -> bool:
    """Whether today's rows are too few or too many to give a run's counts."""
    if not isinstance(tasks.rows, str):
        return False
    read_all = limit is None or conversations + skipped < limit
    rows = most_conversations = 0
    read = read_examples(tasks.rows, tasks.options, warn=False)
    for row in itertools.islice(read, conversations + skipped + 1):
        rows += 1
        most_conversations += 1 + len(getattr(row, "followups", ()))
    return most_conversations < conversations or (read_all and rows > conversations + skipped)


def untouched_since(record: Path, name: str, stored_name: str | None) -> bool:
    """Whether the data lies where it lay, and nothing has changed it since `record` was written."""
    if located(name) != stored_name or not user_path(name).exists():
        return False
    paths = [user_path(name), *data_files(user_path(name))]
    return max(path.stat().st_ctime for path in paths) < record.stat().st_mtime


def modified_since(record: Path, stored_name: str | None, name: str | None) -> bool:
    """Whether an input lies where it lay, and has a file that is newer than `record`."""
    if name is None or name != stored_name or not Path(name).exists():
        return False
    try:
        files = data_files(Path(name)) + sorted(Path(name).glob("*.safetensors"))
        files += Path(name).glob("*.jinja")
        own = record.parent.resolve()
        times = [path.stat().st_mtime for path in files if not path.is_relative_to(own)]
    except OSError as error:
        raise ForedraftError(f"cannot read {name} ({error.strerror}); check its files") from None
    return max(times, default=0) > record.stat().st_mtime + _COPY_SECONDS
