"""The `foredraft` section of a drafter's config."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from foredraft.core.errors import ForedraftError
from foredraft.core.options import describe
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import CONFIG, DrafterFiles
from foredraft.methods.registry import (
    NATIVE_METHOD,
    method_of,
)

FORMAT_VERSION = 1


class Provenance(BaseModel):
    format_version: int = FORMAT_VERSION
    method: str
    taps: tuple[int, ...]
    target: str
    target_fingerprint: str | None  # None if it was trained without the target's layers at hand
    max_trained_length: int | None  # None if another tool trained it
    chat_template_kwargs: dict[str, Any] = {}


def target_of(files: DrafterFiles, given: str | Path | None) -> str | Path:
    """The one given, or else the one that the files name."""
    made, raw = provenance_of(files), files.raw
    named = given or (made and made.target)
    with suppress(KeyError, TypeError):
        named = named or raw["speculators_config"]["verifier"]["name_or_path"]
    if not named:
        raise ForedraftError(f"drafter {files.name} does not name its target; pass --target")
    if not given and Path(named).is_absolute() and not Path(named).exists():
        raise ForedraftError(
            f"drafter {files.name} names the target {named}, which is not there; pass --target"
        )
    return named


def provenance_for(checkpoint: DrafterCheckpoint) -> Provenance:
    """For writing it again."""
    made = provenance_of(checkpoint.files)
    return Provenance(
        method=(method_of(checkpoint.files) if checkpoint.files.raw else NATIVE_METHOD).name,
        taps=checkpoint.aux_layers,
        target=made.target if made else checkpoint.source.spec.name,
        target_fingerprint=made.target_fingerprint if made else None,
        max_trained_length=made.max_trained_length if made else None,
        chat_template_kwargs=made.chat_template_kwargs if made else {},
    )


def provenance_of(files: DrafterFiles) -> Provenance | None:
    if "foredraft" not in files.raw:
        return None
    name, section = files.name, files.raw["foredraft"]
    version = section.get("format_version") if isinstance(section, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ForedraftError(
            f"drafter {name} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade foredraft"
        )
    try:
        return Provenance.model_validate(section)
    except ValidationError as error:
        raise ForedraftError(
            f"drafter {name} has a damaged foredraft section ({describe(error)}); restore {CONFIG}"
        ) from None
