"""The `foredraft` section of a drafter's config.json, which says how the drafter was trained."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, user_path
from foredraft.core.hub import HubName, cached_files
from foredraft.core.options import describe
from foredraft.core.versions import check_format_version
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import CONFIG, DrafterFiles
from foredraft.methods.checkpoint.local_targets import recall_target
from foredraft.methods.registry import (
    NATIVE_METHOD,
    method_of,
)
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.targets.weight_sample import WeightSample

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Provenance(BaseModel):
    """The section's schema. Each field is a stored key."""

    format_version: int = FORMAT_VERSION
    method: str
    taps: tuple[int, ...]  # the aux layers
    target: str
    target_commit: str | None = None  # if the target came from the hub
    target_key: str | None = Field(None, pattern="^[0-9a-f]+$")  # see `local_targets`
    target_fingerprint: str | None  # None if it was trained without the target's layers at hand
    target_sample: WeightSample | None = None  # recognises the target in another quantisation
    max_trained_length: int | None  # in tokens. None if another tool trained it
    chat_template_kwargs: dict[str, Any] = {}

    def as_section(self) -> dict[str, Any]:
        """What is stored. The keys that only some targets have are left out for the others."""
        absent = {key for key in ("target_commit", "target_key") if getattr(self, key) is None}
        return self.model_dump(exclude=absent)

    @property
    def local_target(self) -> str | None:
        """Where an export's target lies, if it was a local one of this machine and still is."""
        path = recall_target(self.target_key) if self.target_key else None
        return path if path and Path(path).exists() else None

    def has_other_target(self, source: TargetSource) -> bool:
        """Whether it is known to be for other weights. Another quantisation is not such."""
        if self.target_fingerprint in (None, "", source.fingerprint):
            return False
        sample = self.target_sample
        if sample is None and source.is_gguf:
            sample = self._sample_from_disk()
        return sample is None or not source.is_requantised(sample)

    def _sample_from_disk(self) -> WeightSample | None:
        """For a drafter from before samples were stored, if its target is still on this machine."""
        with suppress(ForedraftError):
            name = self.local_target or self.target
            if user_path(name).is_dir() or CONFIG in cached_files(HubName.parse(name)):
                original = TargetSource(name, DeviceConfig(device="cpu"))
                if original.has_weights and original.fingerprint == self.target_fingerprint:
                    return original.weight_sample
        return None


def provenance_of(files: DrafterFiles) -> Provenance | None:
    """Read the section. None if there is none, as in another tool's drafter."""
    if "foredraft" not in files.raw:
        return None
    section = files.raw["foredraft"]
    version = section.get("format_version") if isinstance(section, dict) else None
    check_format_version(f"drafter {files.name}", version, FORMAT_VERSION)
    try:
        return Provenance.model_validate(section)
    except ValidationError as error:
        raise ForedraftError(
            f"drafter {files.name} has a damaged foredraft section ({describe(error)}); "
            f"restore {CONFIG}"
        ) from None


def provenance_for(checkpoint: DrafterCheckpoint) -> Provenance:
    """The section to write when a checkpoint is saved again, as export and doctor do."""
    saved = provenance_of(checkpoint.files)
    # MTP modules that come from the target's own checkpoint have no config.
    method = method_of(checkpoint.files) if checkpoint.files.raw else NATIVE_METHOD
    return Provenance(
        method=method.name,
        taps=checkpoint.aux_layers,
        target=saved.target if saved else checkpoint.source.spec.name,
        target_commit=saved.target_commit if saved else None,
        target_key=saved.target_key if saved else None,
        target_fingerprint=saved.target_fingerprint if saved else None,
        target_sample=saved.target_sample if saved else None,
        max_trained_length=saved.max_trained_length if saved else None,
        chat_template_kwargs=saved.chat_template_kwargs if saved else {},
    )


def target_of(files: DrafterFiles, given: str | Path | None) -> str | Path:
    """The target that the user gave, or else the one that the drafter's config names."""
    provenance = provenance_of(files)  # a damaged section is an error even if a target is given
    if given:
        return given
    if provenance and provenance.local_target:
        return provenance.local_target
    named = provenance.target if provenance else None
    if not named:
        with suppress(KeyError, TypeError):
            named = files.raw["speculators_config"]["verifier"]["name_or_path"]
    if not named:
        raise ForedraftError(f"drafter {files.name} does not name its target; pass --target")
    # An export names a local target by its path's last part, which must not be taken for a hub id.
    was_local = provenance is not None and provenance.target_key is not None and "/" not in named
    if (was_local or Path(named).is_absolute()) and not Path(named).exists():
        raise ForedraftError(
            f"drafter {files.name} names the target {named}, which is not there; pass --target"
        )
    return _as_trained(named, provenance.target_commit if provenance else None)


def _as_trained(target: str, commit: str | None) -> str:
    """A target on the hub at the commit that training used, if its branch has moved on since."""
    on_hub = HubName.parse(target)
    if commit is None or on_hub is None or user_path(target).exists():
        return target
    current = HubName.of_snapshot(locate(target, [CONFIG], "target"))
    if current is None or current.revision == commit:
        return target
    log.info("%s has changed since training, so its commit %s is used.", target, commit)
    return str(on_hub.at(commit))
