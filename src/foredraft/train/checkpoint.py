"""A training checkpoint: one safetensors file, which is replaced whole or not at all."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic
from foredraft.train.learner import Learner

FORMAT_VERSION = 1


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Progress(_Versioned):
    """All that a run needs besides tensors. Its randomness follows from the seed and the step."""

    settings: dict[str, Any]
    batch_tokens: int
    data: str = ""  # the conversations' digest
    # False in checkpoints from when a new drafter copied its target's head count and RoPE.
    fits_engines: bool = False
    step: int = 0
    epoch: int = 0
    cursor: int = 0  # conversations used in this epoch
    checked: float = -1.0  # how far the run had come at the last held-out check
    best: float = 0.0
    started: float = 0.0  # on the run's clock, as is the next
    seconds: float = 0.0

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                text = file.metadata()["foredraft"]
            if (version := _Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise ForedraftError(
                    f"the checkpoint {path} has format version {version}, and this release reads "
                    f"up to {FORMAT_VERSION}; upgrade foredraft"
                )
            return cls.model_validate_json(text)
        except (OSError, SafetensorError, ValidationError, KeyError, TypeError) as error:
            raise ForedraftError(
                f"cannot read {path} ({first_line(error):.100}); delete it to start again"
            ) from None


def save_checkpoint(path: Path, progress: Progress, tensors: dict[str, Tensor]) -> None:
    try:
        with atomic(path) as partial:
            save_file(tensors, partial, metadata={"foredraft": progress.model_dump_json()})
    except (OSError, SafetensorError) as error:
        raise ForedraftError(
            f"cannot save a checkpoint in {path.parent} ({first_line(error):.100}); free some "
            "space there, and run the same command to go on from the last one"
        ) from None


def load_checkpoint(path: Path, learner: Learner) -> None:
    with safe_open(path, "pt") as file:
        names = list(file.keys())
        if {name.split("/")[0] for name in names} != learner.parameters.keys():
            raise ForedraftError(f"{path} is of another drafter; delete it to start again")
        learner.restore(names, file.get_tensor)
