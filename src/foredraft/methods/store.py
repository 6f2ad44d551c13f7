"""A drafter's folder, and the `foredraft` section of its config that every method shares."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic, locate, read_json
from foredraft.core.options import describe
from foredraft.methods.interface import SavedDrafter
from foredraft.methods.registry import NATIVE_NAME, MethodOptions, method_of, options_for
from foredraft.nn.weights import SINGLE
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CONFIG = "config.json"


class Provenance(BaseModel):
    format_version: int = FORMAT_VERSION
    method: str
    taps: tuple[int, ...]
    target: str
    target_fingerprint: str | None  # None if it was trained without the target's layers at hand
    max_trained_length: int


def open_drafter(
    name: str | Path,
    source: TargetSource,
    allow_other_target: bool | None,
    options: MethodOptions | None = None,
) -> SavedDrafter:
    """Check a drafter against the target, without reading either's weights.

    With `allow_other_target` None, whose weights it was trained for is of no interest.
    """
    config = _read_config(name)
    made = _read_provenance(name, config["foredraft"]) if "foredraft" in config else None
    method = method_of(str(name), config)
    saved = method.open(str(name), config, source, options_for(method, options))
    known = allow_other_target is not None and made and made.target_fingerprint
    if made and known and known != source.fingerprint:
        cause = f"drafter {name} was trained for {made.target}, whose weights differ from these"
        if not allow_other_target:
            raise ForedraftError(
                f"{cause}; train one for {source.spec.name}, or pass --allow-other-target"
            )
        log.warning("The %s, so fewer guesses may be accepted.", cause)
    return saved


def identify(name: str | Path) -> tuple[str, bool]:
    """A drafter's method, and whether foredraft trained it."""
    config = _read_config(name)
    return method_of(str(name), config).name, "foredraft" in config


def _read_config(name: str | Path) -> dict[str, Any]:
    return {} if name == NATIVE_NAME else read_json(locate(name, [_CONFIG], "drafter") / _CONFIG)


def _read_provenance(name: str | Path, section: Any) -> Provenance:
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
            f"drafter {name} has a damaged foredraft section ({describe(error)}); restore {_CONFIG}"
        ) from None


def check_output(folder: Path, overwrite: bool) -> None:
    """Allow a new or empty folder, or with `overwrite` one that holds a drafter of ours."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ForedraftError(f"--out {folder} is a file; give a new or empty folder")
    held = sorted(path.name for path in folder.iterdir() if path.suffix != ".partial")
    if not held:
        return
    try:
        ours = "foredraft" in read_json(folder / _CONFIG)
    except ForedraftError:
        ours = False
    if not ours:
        raise ForedraftError(
            f"--out {folder} holds something else ({held[0]}); give a new or empty folder"
        )
    if not overwrite:
        raise ForedraftError(
            f"--out {folder} already holds a drafter; give another folder, or pass --overwrite"
        )


def save_drafter(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], provenance: Provenance
) -> None:
    """Both files are written in full before either replaces what the folder held."""
    text = json.dumps(config | {"foredraft": provenance.model_dump()}, indent=2) + "\n"
    try:
        with atomic(folder / SINGLE) as weights_path, atomic(folder / _CONFIG) as config_path:
            config_path.write_text(text, encoding="utf-8")
            save_file(tensors, weights_path, metadata={"format": "pt"})
            shutil.copymode(config_path, weights_path)  # safetensors ignores the umask
    except (OSError, SafetensorError) as error:
        raise ForedraftError(
            f"cannot save the drafter in {folder} ({first_line(error)}); free some space there"
        ) from None
