"""Where the local targets of exports lie.

An export holds no path, since it may be published. It holds a key instead, under which the user's
cache has the path, so that it still opens with no `--target` on the machine that wrote it.
"""

import logging

from foredraft.core.digest import digest_value
from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json, write_json
from foredraft.methods.checkpoint.cache import cache_folder

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_FOLDER = "targets"


def remember_target(path: str) -> str:
    """Note an absolute path, and return its key."""
    key = digest_value(path)
    note = cache_folder().with_name(_FOLDER) / f"{key}.json"
    try:
        write_json(note, {"format_version": _FORMAT_VERSION, "path": path})
    except ForedraftError:
        log.warning("%s cannot be written, so opening the export will take --target.", note)
    return key


def recall_target(key: str) -> str | None:
    try:
        path = read_json(cache_folder().with_name(_FOLDER) / f"{key}.json").get("path")
    except ForedraftError:
        return None
    return path if digest_value(path) == key else None
