"""A training checkpoint: one safetensors file, which is replaced whole or not at all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import atomic
from foredraft.core.options import describe
from foredraft.core.versions import check_format_version
from foredraft.train.learner import Learner

FORMAT_VERSION = 1

# The kinds of tensor that a checkpoint may hold of one parameter.
_COMPLETE_STATES = (
    {"weight"},  # it has had no gradient yet
    {"weight", "step", "exp_avg", "exp_avg_sq"},  # AdamW
    {"weight", "momentum"},  # Muon
)


class _Versioned(BaseModel):
    """The one field that can be read from a checkpoint of any release."""

    format_version: int = FORMAT_VERSION


class Progress(_Versioned):
    """The trainer's state besides tensors. It is stored as JSON in the checkpoint's metadata.

    It has no generator state, since a run's randomness follows from the seed and the step.
    """

    settings: dict[str, Any]  # the options that decide the result
    inputs: dict[str, str] = {}  # digests of the target, the data and so on; none from 0.1.0
    batch_tokens: PositiveInt
    data: str = ""  # the conversations' digest
    # False in checkpoints from when a new drafter copied its target's head count and RoPE.
    fits_engines: bool = False
    slim: bool = False  # whether the drafter's default sizes are those of `Sizing.slim`
    tensors: int | None = None  # how many the file holds; not known from 0.1.0
    step: NonNegativeInt = 0
    epoch: NonNegativeInt = 0
    cursor: NonNegativeInt = 0  # conversations used in this epoch
    checked: float = -1.0  # the share of the run that was done at the last evaluation, if any
    best: float = 0.0  # the held-out acceptance length of the saved drafter
    # Each held-out conversation's tokens and passes: with the saved drafter, and before training.
    best_counts: list[tuple[int, int]] = []
    counts_before: list[tuple[int, int]] = []
    ended_at_its_best: bool = True  # whether the last evaluation was the best
    started: float = 0.0  # when training began, on the run's clock
    seconds: float = 0.0  # when this was saved, on the run's clock

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """The progress in the checkpoint at `path`, or None if there is no such file."""
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                text = file.metadata()["foredraft"]
            version = _Versioned.model_validate_json(text).format_version
            check_format_version(f"the checkpoint {path}", version, FORMAT_VERSION)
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
        keys = list(file.keys())
        if progress.tensors not in (None, len(keys)):
            raise _damaged(path, f"it has {len(keys)} of its {progress.tensors} tensors")
        shapes = {key: file.get_slice(key).get_shape() for key in keys}
        _check_shapes(path, shapes, learner.parameters)
        learner.load_state(keys, file.get_tensor)


def _check_shapes(
    path: Path, shapes: Mapping[str, list[int]], parameters: Mapping[str, Tensor]
) -> None:
    """Each stored tensor must fit a parameter, and each parameter must have its whole state."""
    stored_kinds: dict[str, set[str]] = {name: set() for name in parameters}
    for key, shape in shapes.items():
        name, _, kind = key.partition("/")
        fits = name in parameters and (kind == "step" or shape == list(parameters[name].shape))
        if not fits:
            raise ForedraftError(
                f"{path} is of another drafter (it has {key} of shape {shape}); "
                "delete it to start again"
            )
        stored_kinds[name].add(kind)
    for name, kinds in stored_kinds.items():
        if kinds not in _COMPLETE_STATES:
            raise _damaged(path, f"it lacks tensors of {name}")


def _damaged(path: Path, cause: str) -> ForedraftError:
    return ForedraftError(f"cannot read {path} ({cause:.100}); delete it to start again")
