"""Digests that identify files and values by their content, wherever they are stored."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foredraft.core.errors import ForedraftError

_HEX_DIGITS = 32
_BLOCK_BYTES = 1 << 16
# Weights and dumps can take terabytes. Reading this much of them takes about a second.
_SAMPLED_BYTES = 1 << 28


def digest_value(value: Any) -> str:
    """The digest of a value that JSON can hold. The order of its keys does not matter."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_HEX_DIGITS]


def digest_file(path: Path) -> str:
    """The digest of all of a file's bytes."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_HEX_DIGITS]
    except OSError as error:
        raise _unreadable(error, path) from None


def digest_large_files(paths: Sequence[Path]) -> str:
    """The digest of the files' sizes and of evenly spaced blocks, which cover small files whole."""
    try:
        sizes = [path.stat().st_size for path in paths]
        digest = hashlib.sha256(json.dumps(sizes).encode())
        stride = max(_BLOCK_BYTES, sum(sizes) * _BLOCK_BYTES // _SAMPLED_BYTES)
        sampled = stride > _BLOCK_BYTES
        bytes_before = 0
        for path, size in zip(paths, sizes, strict=True):
            # The blocks are spaced over all the files laid end to end.
            first = -bytes_before % stride if sampled else 0
            bytes_before += size
            if first >= size:
                continue
            with path.open("rb") as file:
                for offset in range(first, size, stride):
                    file.seek(offset)
                    digest.update(file.read(_BLOCK_BYTES))
    except OSError as error:
        raise _unreadable(error, paths[0].parent) from None
    return digest.hexdigest()[:_HEX_DIGITS]


def _unreadable(error: OSError, path: Path) -> ForedraftError:
    name = error.filename or path
    return ForedraftError(f"cannot read {name} ({error.strerror}); check the path and the file")
