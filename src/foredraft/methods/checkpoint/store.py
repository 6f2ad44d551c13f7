"""A drafter's folder, and the `foredraft` section of its config that every method shares."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic, is_leftover
from foredraft.methods.base import Method, SavedDrafter
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import CONFIG, DrafterFiles, Overrides
from foredraft.methods.checkpoint.ownership import (
    check_descriptions,
    has_our_config,
    holds_a_drafter,
    holds_something_else,
    remove_descriptions,
)
from foredraft.methods.checkpoint.provenance import Provenance, provenance_of
from foredraft.methods.registry import (
    LOOKUP_NAME,
    METHOD_CONFIGS,
    NATIVE_METHOD,
    NATIVE_NAME,
    method_of,
    open_native,
    options_for,
)
from foredraft.nn.weights import SINGLE
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)


def open_drafter(
    name: str | Path,
    source: TargetSource,
    allow_other_target: bool | None,
    options: Overrides | None = None,
    strict: bool = True,
) -> SavedDrafter:
    """Check a drafter against the target, without reading either's weights.

    With `allow_other_target` None, whose weights it was trained for is of no interest.
    """
    overrides = options.set if options else ()
    if name == NATIVE_NAME:
        return open_native(source, options_for(NATIVE_METHOD, options), overrides)
    files = DrafterFiles(name, overrides, strict)
    made, method = provenance_of(files), method_of(files)
    saved = method.open(files, source, options_for(method, options))
    for pair in overrides:
        _check_effect(pair, overrides, saved, method)
    if made and strict and not overrides and isinstance(saved, DrafterCheckpoint):
        _check_provenance(made, method, saved)
    known = allow_other_target is not None and made and made.target_fingerprint
    if made and known and known != source.fingerprint:
        cause = f"drafter {name} was trained for {made.target}, whose weights differ from these"
        if not allow_other_target:
            raise ForedraftError(
                f"{cause}; train one for {source.spec.name}, or pass --allow-other-target"
            )
        log.warning("The %s, so fewer guesses may be accepted.", cause)
    return saved


def open_checkpoint(
    name: str | Path, source: TargetSource, options: Overrides, strict: bool = True
) -> DrafterCheckpoint:
    """A drafter with weights of its own, for whichever target weights it was trained."""
    saved = None if name == LOOKUP_NAME else open_drafter(name, source, None, options, strict)
    if not isinstance(saved, DrafterCheckpoint):
        raise ForedraftError(
            f"{name} is not a trained drafter; give one of {', '.join(METHOD_CONFIGS)}"
        )
    return saved


def identify(name: str | Path, options: Overrides) -> tuple[str, bool]:
    """A drafter's method, and whether foredraft trained it."""
    if name == NATIVE_NAME:
        return NATIVE_METHOD.name, False
    files = DrafterFiles(name, options.set)
    made = provenance_of(files)
    return method_of(files).name, bool(made and made.max_trained_length is not None)


def _check_provenance(made: Provenance, method: Method, saved: DrafterCheckpoint) -> None:
    """The foredraft section says how it was trained, and the rest of the config how it runs."""
    if made.method != method.name:
        raise ForedraftError(
            f"drafter {saved.files.name} was trained as {made.method}, and its files are those of "
            f"{method.name}; restore {CONFIG}"
        )
    if made.taps != saved.aux_layers:
        cause = (
            f"was trained on the taps {list(made.taps)}, and its config gives {[*saved.aux_layers]}"
        )
        saved.files.complain("taps", cause, fatal=False)


def _check_effect(pair: str, overrides: tuple[str, ...], saved: Any, method: Method) -> None:
    """A misspelt key would otherwise pass for a change."""
    if not isinstance(saved, DrafterCheckpoint):
        raise ForedraftError(
            f"--set does not apply to a drafter of the type {method.name}; drop it"
        )
    others = DrafterFiles(saved.files.name, [each for each in overrides if each != pair], False)
    others.quiet = True
    with suppress(ForedraftError):
        without: Any = method.open(others, saved.source, method.options())
        if without.config == saved.config and others.complaints == saved.files.complaints:
            log.warning(
                "--set %s changes nothing: the drafter has that value already, or "
                "does not read that key.",
                pair,
            )


def check_output(folder: Path, overwrite: bool) -> None:
    """Allow a new or empty folder, or with `overwrite` one that holds a drafter of ours."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ForedraftError(f"--out {folder} is a file; give a new or empty folder")
    held = sorted(path for path in folder.iterdir() if not is_leftover(path, (CONFIG, SINGLE)))
    if not held:
        return
    if not has_our_config(folder):
        raise holds_something_else(folder, held[0])
    if not overwrite:
        raise holds_a_drafter(folder)
    check_descriptions(folder)


def save_drafter(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], provenance: Provenance
) -> None:
    """Both files are written in full before either replaces what the folder held.

    What we wrote about a drafter that is replaced, such as its model card, goes with it.
    """
    text = json.dumps(config | {"foredraft": provenance.model_dump()}, indent=2) + "\n"
    try:
        with atomic(folder / SINGLE) as weights_path, atomic(folder / CONFIG) as config_path:
            config_path.write_text(text, encoding="utf-8")
            save_file(tensors, weights_path, metadata={"format": "pt"})
            shutil.copymode(config_path, weights_path)  # safetensors ignores the umask
            if (folder / CONFIG).exists():
                remove_descriptions(folder)
    except (OSError, SafetensorError) as error:
        raise ForedraftError(
            f"cannot save the drafter in {folder} ({first_line(error)}); free some space there"
        ) from None
