"""The tokens of the answers that were under way when a run was stopped, one file for each rank.

The next start reads them in by prefill, and goes on from there. So it stores what a run that was
left alone would have, and no answer is cut short.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from foredraft.core.digest import digest_value
from foredraft.core.errors import ForedraftError
from foredraft.core.files import write_json
from foredraft.data.features.feature_set import Manifest
from foredraft.methods.checkpoint.ownership import json_in

FORMAT_VERSION = 1
FILE_NAME = re.compile(r"partial-answers-\d+\.json")

_FIX = "delete it, and its answers are written again"

# The new tokens of each request so far, by a key of its record and its prompt.
PartialAnswers = dict[int, list[int]]


class _File(BaseModel):
    format: Literal["foredraft-partial-answers"] = "foredraft-partial-answers"
    format_version: PositiveInt = FORMAT_VERSION
    made_with: str  # see `_made_with`
    answers: dict[int, list[NonNegativeInt]]


def save_partial_answers(
    folder: Path, rank: int, manifest: Manifest, answers: Mapping[int, list[int]]
) -> None:
    content = _File(made_with=_made_with(manifest), answers=dict(answers))
    write_json(folder / f"partial-answers-{rank}.json", content.model_dump(mode="json"))


def read_partial_answers(folder: Path, manifest: Manifest, vocabulary: int) -> PartialAnswers:
    """Those of all ranks, whose number may have changed, if this target and settings wrote them."""
    answers: PartialAnswers = {}
    for path in partial_answer_files(folder):
        content = _read(path)
        if content.made_with != _made_with(manifest):
            continue
        for key, tokens in content.answers.items():
            if max(tokens, default=0) >= vocabulary:
                raise ForedraftError(f"{path} has tokens that the target lacks; {_FIX}")
            answers[key] = max(tokens, answers.get(key, []), key=len)
    return answers


def partial_answer_files(folder: Path) -> list[Path]:
    """Each is known by its name beside a manifest, as a shard is."""
    return sorted(path for path in folder.glob("*.json") if FILE_NAME.fullmatch(path.name))


def remove_partial_answers(folder: Path) -> None:
    for path in partial_answer_files(folder):
        path.unlink()


def _read(path: Path) -> _File:
    raw = json_in(path)
    version = raw.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ForedraftError(f"{path} has format version {version}; upgrade foredraft, or {_FIX}")
    try:
        return _File.model_validate(raw)
    except ValidationError:
        raise ForedraftError(f"{path} is damaged; {_FIX}") from None


def _made_with(manifest: Manifest) -> str:
    """A digest of the target and the settings. The data is left out: each key covers its prompt."""
    settings = {name: value for name, value in manifest.settings.items() if name != "data"}
    inputs = {name: digest for name, digest in manifest.inputs.items() if name != "data"}
    return digest_value([manifest.target_fingerprint, settings, inputs])
