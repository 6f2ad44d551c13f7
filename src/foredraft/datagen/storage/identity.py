"""Comparing stored work with the work that a command asks for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from foredraft.core.options import flag

SERVER = "a server"  # stands for any URL, since a server may move

# Each input's stored key, and how a message says that it differs.
_INPUTS = {
    "adapter": "another adapter",
    "weights": "other target weights",
    "embedding": "other target weights",
    "config": "another target config",
    "tokenizer": "another tokenizer or chat template",
    "warm_start": "another --warm-start",
    "draft_vocab": "another --draft-vocab",
    "data": "other data",
}
# The settings that say where an input lay, each with that input's key.
_LOCATIONS = {
    "the target": "config",
    "adapter": "adapter",
    "data": "data",
    "prompts": "data",
    "warm_start": "warm_start",
    "draft_vocab": "draft_vocab",
}


@dataclass(frozen=True)
class Identity:
    """All that decides the content of a run or a feature set."""

    settings: Mapping[str, Any]  # the options, by field name
    inputs: Mapping[str, str]  # digests. Release 0.1.0 stored none: see `released.py`

    def difference(self, asked: "Identity", ignored: Collection[str] = ()) -> str | None:
        """The first way in which this stored work differs, in words that follow "made with".

        What only one side records is not compared. `ignored` names settings and inputs.
        """
        for name, value in asked.settings.items():
            if name in ignored or name not in self.settings:
                continue
            stored = _meant(name, self.settings[name])
            if stored != value and not self._has_moved(name, asked):
                return _as_typed(name, stored)
        for name, words in _INPUTS.items():
            both_have_it = name in self.inputs and name in asked.inputs
            if both_have_it and name not in ignored and self.inputs[name] != asked.inputs[name]:
                return words
        return None

    def _has_moved(self, name: str, asked: "Identity") -> bool:
        """Whether the setting is a location, of an input that is compared by its content."""
        if name not in _LOCATIONS or _LOCATIONS[name] not in asked.inputs:
            return False
        if name in ("the target", "adapter"):
            return True
        stored = self.settings[name]
        if {stored, asked.settings[name]} & {None, SERVER}:
            return False
        # Without a digest, a hub id is the best sign of content, and a path is none.
        return _LOCATIONS[name] in self.inputs or name == "draft_vocab" or _is_absolute(stored)


def _as_typed(name: str, value: Any) -> str:
    if value is None or value == []:
        return f"no {flag(name)}"
    if isinstance(value, list):
        return " ".join([flag(name), *map(str, value)])
    return f"{flag(name)} {value}"


def _meant(name: str, stored: Any) -> Any:
    """Release 0.1.0 stored `--answers data` as a path if the working folder had a `data`."""
    if name == "answers" and isinstance(stored, str) and _is_absolute(stored):
        return "target" if PureWindowsPath(stored).name == "target" else "data"
    return stored


def _is_absolute(path: str) -> bool:
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()
