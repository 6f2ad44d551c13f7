"""A training checkpoint: one safetensors file, which is replaced whole or not at all."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic
from foredraft.core.options import describe
from foredraft.train.learner import Learner

FORMAT_VERSION = 1

# What a checkpoint holds of a parameter: one that has had no gradient, AdamW's and Muon's.
_STATES = ({"weight"}, {"weight", "step", "exp_avg", "exp_avg_sq"}, {"weight", "momentum"})


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Progress(_Versioned):
    """All that a run needs besides tensors. Its randomness follows from the seed and the step."""

    settings: dict[str, Any]
    inputs: dict[str, str] = {}  # digests of the target, the data and so on; none from 0.1.0
    batch_tokens: PositiveInt
    data: str = ""  # the conversations' digest
    # False in checkpoints from when a new drafter copied its target's head count and RoPE.
    fits_engines: bool = False
    tensors: int | None = None  # how many the file holds; not known from 0.1.0
    step: NonNegativeInt = 0
    epoch: NonNegativeInt = 0
    cursor: NonNegativeInt = 0  # conversations used in this epoch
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
        except ValidationError as error:
            raise _damaged(path, describe(error)) from None
        except (KeyError, TypeError):
            raise _damaged(path, "it has no record of a run") from None
        except (OSError, SafetensorError) as error:
            raise _damaged(path, first_line(error)) from None


def is_checkpoint(path: Path) -> bool:
    try:
        return Progress.read(path) is not None
    except ForedraftError:
        return False


def save_checkpoint(path: Path, progress: Progress, tensors: dict[str, Tensor]) -> None:
    progress.tensors = len(tensors)
    try:
        with atomic(path) as partial:
            save_file(tensors, partial, metadata={"foredraft": progress.model_dump_json()})
    except (OSError, SafetensorError) as error:
        raise ForedraftError(
            f"cannot save a checkpoint in {path.parent} ({first_line(error):.100}); free some "
            "space there, and run the same command to go on from the last one"
        ) from None


def load_checkpoint(path: Path, progress: Progress, learner: Learner) -> None:
    """Restore the weights and the optimiser, once every tensor is known to fit."""
    with safe_open(path, "pt") as file:
        names = list(file.keys())
        if progress.tensors not in (None, len(names)):
            raise _damaged(path, f"it has {len(names)} of its {progress.tensors} tensors")
        kinds: dict[str, set[str]] = {name: set() for name in learner.parameters}
        for key in names:
            name, _, kind = key.partition("/")
            shape = file.get_slice(key).get_shape()
            if name not in kinds or (kind != "step" and shape != [*learner.parameters[name].shape]):
                raise ForedraftError(
                    f"{path} is of another drafter (it has {key} of shape {shape}); "
                    "delete it to start again"
                )
            kinds[name].add(kind)
        for name, held in kinds.items():
            if held not in _STATES:
                raise _damaged(path, f"it lacks tensors of {name}")
        learner.restore(names, file.get_tensor)


def _damaged(path: Path, cause: str) -> ForedraftError:
    return ForedraftError(f"cannot read {path} ({cause:.100}); delete it to start again")
