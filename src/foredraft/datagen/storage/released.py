"""Matching what release 0.1.0 stored to today's inputs.

That release recorded paths where we record digests. What it stored still shows much of the
content: the fingerprint of the target's weights, each record's key and tokens, and their count.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.core.files import located, user_path
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.readers.examples import Example, read_examples
from foredraft.data.readers.records import data_files, read_records
from foredraft.data.schema import wanted_fields
from foredraft.datagen.options import DataConfig
from foredraft.datagen.storage.identity import SERVER
from foredraft.datagen.storage.released_keys import released_key
from foredraft.datagen.tasks import Tasks
from foredraft.targets.source import TargetSource

# Files that are copied together get times this close, in either order.
_COPY_SECONDS = 0.25


def released_origins(data: str, options: DataConfig, stored_data: str | None) -> Iterator[set[int]]:
    """For each record, the keys that the release may have given it, read from `stored_data`.

    There are several only for images, whose paths it hashed as the command line gave them.
    """
    now = user_path(data)
    then = Path(stored_data or data)
    if now.is_file():
        now = now.parent
        then = then.parent
    for record in read_records(data, wanted_fields(options.field)):
        folders = {record.folder}
        if record.folder.is_relative_to(now):
            folders.add(then / record.folder.relative_to(now))
        keys = (released_key(record.value, folder, options) for folder in folders)
        yield {key for key in keys if key is not None}


def encodes_otherwise(
    stored: FeatureSet, origin: int, record: Example, tasks: Tasks
) -> bool | None:
    """Whether the record's prompt now has other tokens than it was stored with.

    None if this record cannot tell: only a bare prompt that the target answered is sure to be
    rendered as it was.
    """
    is_bare = isinstance(record.prompt, str) and not record.verbatim and not record.tools
    if not is_bare or stored.manifest.settings.get("answers") == SERVER:
        return None
    # A given answer was rendered with its prompt, and a held-out one was written as in decoding.
    held_out_only = tasks.options.answers == "data"
    conversations = stored.conversations_of(origin, held_out_only)
    if not conversations or (held_out_only and not stored.manifest.own_held_out):
        return None
    chat = tasks.chat
    try:  # the release took a special token's spelling for that token, as `encode` does
        defaults = tasks.options.chat_template_kwargs
        options = chat.options_for_record(defaults, record.template_options, None)
        prompt = chat.encode(record.prompt, options)
    except ForedraftError:
        return True
    return all(each.tokens[: len(prompt.tokens)] != prompt.tokens for each in conversations)


def has_dated_template(source: TargetSource) -> bool:
    """Such a chat template, as Llama 3.2's, gives other tokens each day."""
    return "strftime_now" in str(source.tokenizer.chat_template)


def record_count_differs(tasks: Tasks, conversations: int, skipped: int, limit: int | None) -> bool:
    """Whether today's records are too few or too many to give a run's counts."""
    if not isinstance(tasks.data, str):
        return False
    read_all = limit is None or conversations + skipped < limit
    records = 0
    most_conversations = 0
    read = read_examples(tasks.data, tasks.options.columns, warn=False)
    for record in itertools.islice(read, conversations + skipped + 1):
        records += 1
        most_conversations += 1 + len(getattr(record, "followups", ()))
    return most_conversations < conversations or (read_all and records > conversations + skipped)


def untouched_since(file: Path, name: str, stored_name: str | None) -> bool:
    """Whether the data lies where it lay, and nothing has changed it since `file` was written."""
    if located(name) != stored_name or not user_path(name).exists():
        return False
    paths = [user_path(name), *data_files(user_path(name))]
    return max(path.stat().st_ctime for path in paths) < file.stat().st_mtime


def modified_since(file: Path, stored_name: str | None, name: str | None) -> bool:
    """Whether an input lies where it lay, and has anything in it that is newer than `file`."""
    if name is None or name != stored_name or not Path(name).exists():
        return False
    try:
        files = data_files(Path(name)) + sorted(Path(name).glob("*.safetensors"))
        files += Path(name).glob("*.jinja")
        own = file.parent.resolve()
        times = [path.stat().st_mtime for path in files if not path.is_relative_to(own)]
    except OSError as error:
        raise ForedraftError(f"cannot read {name} ({error.strerror}); check its files") from None
    return max(times, default=0) > file.stat().st_mtime + _COPY_SECONDS
