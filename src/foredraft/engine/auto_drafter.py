"""`--drafter auto`: choosing the best drafter that needs no training and no download."""

import logging
import shlex
from pathlib import Path
from typing import NamedTuple

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.methods.checkpoint.cache import cached_drafters
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.ownership import RUN_RECORD, json_in
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.mtp.native import find_native
from foredraft.methods.registry import LOOKUP_NAME, NATIVE_NAME
from foredraft.nn.weights import SINGLE
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

AUTO = "auto"
NONE = "none"


class DrafterChoice(NamedTuple):
    """What a value of `--drafter` stands for."""

    name: str | Path | None
    announcement: str | None = None  # the line that tells the user, if auto chose it


def choose_drafter(
    name: str | Path | None, source: TargetSource, adapter: str | Path | None
) -> DrafterChoice:
    """Resolve auto and none. Any other name stands for itself, as does a drafter's folder."""
    if name not in (AUTO, NONE) or (user_path(name) / CONFIG).exists():
        return DrafterChoice(name)
    if name == NONE:
        return DrafterChoice(None)
    if folder := _best_cached(source):
        return DrafterChoice(folder, f"Drafter: the one trained here for this model, in {folder}")
    if _has_usable_mtp(source):
        return DrafterChoice(NATIVE_NAME, "Drafter: the model's own MTP modules.")
    command = ["foredraft", "train", source.spec.name]
    if adapter is not None:
        command += ["--adapter", str(adapter)]
    advice = f"For a better one, run `{shlex.join(command)}`."
    return DrafterChoice(LOOKUP_NAME, f"Drafter: the suffix automaton. {advice}")


def _best_cached(source: TargetSource) -> Path | None:
    """Of the target's sound drafters in the cache, that with the best held-out acceptance."""
    acceptance_lengths = {}
    for folder in cached_drafters(source):
        try:
            acceptance_length = _recorded_acceptance_length(folder)
            open_drafter(folder, source, allow_other_target=False)
        except ForedraftError as error:
            log.warning("Passing over the drafter in %s: %s.", folder, error)
        else:
            acceptance_lengths[folder] = acceptance_length
    return max(acceptance_lengths, key=acceptance_lengths.__getitem__, default=None)


def _recorded_acceptance_length(folder: Path) -> float:
    """The result of the folder's run, which must have finished and left these very files."""
    if not (folder / RUN_RECORD).exists():
        raise ForedraftError("its training has not finished; run the same `foredraft train` again")
    fix = "delete the folder, or run `foredraft train --overwrite`"
    record = json_in(folder / RUN_RECORD)
    try:
        digests = {name: record["files"][name] for name in (CONFIG, SINGLE)}
        acceptance_length = float(record["result"]["acceptance_length"])
    except (KeyError, TypeError, ValueError):
        raise ForedraftError(f"its {RUN_RECORD} is damaged; {fix}") from None
    for name, digest in digests.items():
        if not (folder / name).is_file() or digest_file(folder / name) != digest:
            raise ForedraftError(f"its {name} is not as training left it; {fix}")
    return acceptance_length


def _has_usable_mtp(source: TargetSource) -> bool:
    _ = source.checkpoint  # a fault in the target's own files is an error, not the modules' fault
    try:
        if find_native(source) is None:
            return False
        open_drafter(NATIVE_NAME, source, allow_other_target=False)
    except ForedraftError as error:
        log.warning("Passing over the model's own MTP modules: %s.", error)
        return False
    return True
