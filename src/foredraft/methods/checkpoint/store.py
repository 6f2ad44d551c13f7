"""Opening and saving a drafter's folder, for any method."""

import json
import logging
import shutil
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
    """Open a drafter and check it against the target, without loading the weights of either.

    A drafter that was trained for other weights of the same shape is refused. If
    `allow_other_target` is true it gets a warning, and if that is None it is not checked.
    """
    overrides = options.set if options else ()
    if name == NATIVE_NAME:
        return open_native(source, options_for(NATIVE_METHOD, options), overrides)
    files = DrafterFiles(name, overrides, strict)
    provenance = provenance_of(files)
    method = method_of(files)
    saved = method.open(files, source, options_for(method, options))
    for pair in overrides:
        _warn_if_no_effect(pair, overrides, saved, method)
    if provenance is None:
        return saved
    if strict and not overrides and isinstance(saved, DrafterCheckpoint):
        _check_provenance(provenance, method, saved)
    if allow_other_target is not None:
        _check_target_weights(name, provenance, source, allow_other_target)
    return saved


def open_checkpoint(
    name: str | Path, source: TargetSource, options: Overrides, strict: bool = True
) -> DrafterCheckpoint:
    """Open a drafter that must be a trained one, whichever target weights it was trained for."""
    if name != LOOKUP_NAME:
        saved = open_drafter(name, source, allow_other_target=None, options=options, strict=strict)
        if isinstance(saved, DrafterCheckpoint):
            return saved
    raise ForedraftError(
        f"{name} is not a trained drafter; give one of {', '.join(METHOD_CONFIGS)}"
    )


def identify(name: str | Path, options: Overrides) -> tuple[str, bool]:
    """The name of a drafter's method, and whether foredraft trained it."""
    if name == NATIVE_NAME:
        return NATIVE_METHOD.name, False
    files = DrafterFiles(name, options.set)
    provenance = provenance_of(files)
    trained_here = provenance is not None and provenance.max_trained_length is not None
    return method_of(files).name, trained_here


def _check_provenance(provenance: Provenance, method: Method, saved: DrafterCheckpoint) -> None:
    """Check that how it was trained agrees with the rest of the config, which says how it runs."""
    if provenance.method != method.name:
        raise ForedraftError(
            f"drafter {saved.files.name} was trained as {provenance.method}, and its files are "
            f"those of {method.name}; restore {CONFIG}"
        )
    if provenance.taps != saved.aux_layers:
        cause = (
            f"was trained on the taps {list(provenance.taps)}, "
            f"and its config gives {list(saved.aux_layers)}"
        )
        saved.files.complain("taps", cause, fatal=False)


def _check_target_weights(
    name: str | Path, provenance: Provenance, source: TargetSource, allow_other_target: bool
) -> None:
    """Refuse, or warn of, a target whose weights are not those that the drafter was trained for."""
    if not provenance.target_fingerprint or provenance.target_fingerprint == source.fingerprint:
        return
    if not provenance.has_other_target(source):
        log.info("Drafter %s is for this model in another precision, %s.", name, provenance.target)
        return
    if source.is_gguf and provenance.target_sample is None and not allow_other_target:
        raise ForedraftError(
            f"drafter {name} was trained for {provenance.target}, and does not hold enough of it "
            f"to recognise it in a GGUF file; if {source.spec.name} is that model, pass "
            "--allow-other-target"
        )
    cause = f"drafter {name} was trained for {provenance.target}, whose weights differ from these"
    if not allow_other_target:
        raise ForedraftError(
            f"{cause}; train one for {source.spec.name}, or pass --allow-other-target"
        )
    log.warning("The %s, so fewer draft tokens may be accepted.", cause)


def _warn_if_no_effect(
    pair: str, overrides: tuple[str, ...], saved: SavedDrafter, method: Method
) -> None:
    """Warn if the drafter opens the same without this `--set` pair, as with a misspelt key."""
    if not isinstance(saved, DrafterCheckpoint):
        raise ForedraftError(
            f"--set does not apply to a drafter of the type {method.name}; drop it"
        )
    other_pairs = [other for other in overrides if other != pair]
    files = DrafterFiles(saved.files.name, other_pairs, strict=False)
    files.quiet = True
    try:
        without_pair: Any = method.open(files, saved.source, method.options())
    except ForedraftError:  # it does not open without the pair
        return
    if without_pair.config == saved.config and files.complaints == saved.files.complaints:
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
    contents = sorted(path for path in folder.iterdir() if not is_leftover(path, (CONFIG, SINGLE)))
    if not contents:
        return
    if not has_our_config(folder):
        raise holds_something_else(folder, contents[0])
    if not overwrite:
        raise holds_a_drafter(folder)
    check_descriptions(folder)


def save_drafter(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], provenance: Provenance
) -> None:
    """Write config.json and model.safetensors, both in full before either replaces an old file.

    What we wrote about a drafter that is replaced, such as its model card, is deleted with it.
    """
    text = json.dumps(config | {"foredraft": provenance.as_section()}, indent=2) + "\n"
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
