"""What an export calls its target: by a name that holds no path of the user's machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from foredraft.core.errors import ForedraftError
from foredraft.core.files import located, user_path
from foredraft.core.hub import HubName, hub_files
from foredraft.methods.checkpoint.local_targets import remember_target
from foredraft.methods.checkpoint.provenance import Provenance
from foredraft.targets.source import TargetSource


@dataclass(frozen=True)
class Place:
    """Where a command finds a model: on the hub, or else at a path."""

    hub: HubName | None
    path: str = ""
    gguf_file: str | None = None  # its name in the hub's folder, if the model is a GGUF file
    is_local_gguf: bool = False

    @classmethod
    def local(cls, source: TargetSource) -> Self:
        """Where this machine has the target."""
        if source.config.gguf:
            return cls(None, str(located(str(source.config.gguf.path))), is_local_gguf=True)
        if user_path(source.spec.name).exists():
            return cls(None, str(located(source.spec.name)))
        return cls(HubName.parse(source.spec.name))

    @classmethod
    def public(cls, source: TargetSource, base_model: HubName | None) -> Self:
        """Where anyone has it. A local one keeps only the last part of its path."""
        file = source.config.gguf
        hub = base_model or public_hub_name(source)
        if base_model and file and file.path.name not in hub_files(base_model, "--base-model"):
            hub = None  # it is what the file was made from
        if hub is None:
            return cls(None, Path(cls.local(source).path).name, is_local_gguf=file is not None)
        return cls(hub, gguf_file=file.path.name if file else None)

    @property
    def is_plain_hub_id(self) -> bool:
        """Whether OWNER/REPO says it all."""
        return self.hub is not None and self.hub == HubName(self.hub.repo)

    @property
    def name(self) -> str:
        """As foredraft takes it."""
        if self.hub is None:
            return self.path
        if self.gguf_file is None:
            return str(self.hub)
        revision = f"@{self.hub.revision}" if self.hub.revision else ""
        return f"{self.hub.at(None)}:{self.gguf_file}{revision}"


def public_hub_name(source: TargetSource) -> HubName | None:
    """The target's hub id, with a revision only if the user chose one."""
    snapshot = source.snapshot
    if snapshot is None or user_path(source.spec.name).exists():  # a path names its commit
        return snapshot
    _, _, revision = source.spec.name.partition("@")
    return snapshot.at(revision.partition(":")[0] or None)  # a GGUF file's type may follow


def parse_base_model(name: str | None) -> HubName | None:
    if name is None:
        return None
    parsed = HubName.parse(name)
    if parsed is None:
        raise ForedraftError(f"--base-model {name} is no hub id; write it as OWNER/REPO")
    return parsed


def public_provenance(provenance: Provenance, source: TargetSource, public: Place) -> Provenance:
    """The section for an export. If its target is a local one, this machine notes where."""
    path = Place.local(source).path
    key = remember_target(path) if path else None
    return provenance.model_copy(update={"target": public.name, "target_key": key})
