"""The training options that the methods share."""

import json
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path
from foredraft.core.options import Options
from foredraft.nn.losses import Loss
from foredraft.nn.weights import open_file
from foredraft.targets.interface import TargetSpec


class Objective(Options):
    """What applies to any drafter of a method, be it new or a warm start."""

    loss: Loss = "kl"
    """Forward KL; cross-entropy on the target's best token, or on the stored one; an LK loss."""
    loss_decay: float = Field(0.8, gt=0, le=1)
    """The loss of a guess at depth k + 1 is weighted by this to the power k."""
    feature_loss: float = Field(4.0, ge=0)
    """Weight of a smooth-L1 term toward the target's final state. It helps most on little data."""
    teacher_sharpness: float = Field(1.5, gt=0, le=100)
    """The target's logits are multiplied by this to make the soft labels."""

    @property
    def reads_final_state(self) -> bool:
        return self.loss != "hard" or self.feature_loss > 0


class Unrolling(Objective):
    """For drafters that read their own states."""

    ttt_steps: int = Field(3, ge=1, le=16)
    """Training-time-test steps: how deep the drafter is unrolled."""
    ttt_start: float = Field(0.6, ge=0, lt=1)
    """Share of the run that trains only the first step, which is several times cheaper."""

    def steps(self, progress: float) -> int:
        return self.ttt_steps if progress >= self.ttt_start else 1


class Vocabulary(Options):
    draft_vocab_size: int | None = Field(None, ge=1)
    """How many of the answers' commonest tokens it can guess. Default: by the target's size."""
    draft_vocab: Path | None = None
    """A d2t file (.pt, .npy, .json or .safetensors) that gives those tokens instead."""

    def check_vocabulary(self, spec: TargetSpec) -> None:
        if (self.draft_vocab_size or 0) > spec.vocabulary:
            raise ForedraftError(
                f"--draft-vocab-size {self.draft_vocab_size} exceeds the target's vocabulary; "
                f"give at most {spec.vocabulary}"
            )
        if self.draft_vocab:
            size = len(self.vocabulary(spec, torch.empty(0)))
            if self.draft_vocab_size not in (None, size):
                raise ForedraftError(f"--draft-vocab has {size} tokens; drop --draft-vocab-size")

    def vocabulary(self, spec: TargetSpec, token_counts: Tensor) -> Tensor:
        """Ascending token ids."""
        if self.draft_vocab:
            ids = ids_of(f"--draft-vocab {self.draft_vocab}", _read_d2t(self.draft_vocab), spec)
            return ids.sort().values
        # The head should cost about as much as a layer, so narrow drafters get a short one.
        usual = 8192 if spec.shape.width < 2048 else 32000
        # Ties, as among unseen tokens, go to low ids, which tokenizers give to common tokens.
        commonest = token_counts.sort(descending=True, stable=True).indices
        return commonest[: self.draft_vocab_size or usual].sort().values


def ids_fit(ids: Tensor, spec: TargetSpec) -> bool:
    return bool(ids.min() >= 0 and ids.max() < spec.vocabulary) and len(ids.unique()) == len(ids)


def ids_of(owner: str, d2t: Tensor, spec: TargetSpec) -> Tensor:
    """The target's id for each row of a head."""
    if d2t.ndim != 1 or not len(d2t) or d2t.is_floating_point() or d2t.dtype == torch.bool:
        raise ForedraftError(f"{owner} has a d2t that is not a list of integers; restore it")
    ids = torch.arange(len(d2t)) + d2t
    if not ids_fit(ids, spec):
        raise ForedraftError(
            f"{owner} has a d2t that repeats a token or leaves the vocabulary; "
            "it must hold offsets, so that row i is token i + d2t[i]"
        )
    return ids


def _read_d2t(name: Path) -> Tensor:
    path = user_path(name)
    try:
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path, allow_pickle=False))
        if path.suffix == ".json":
            listed = json.loads(path.read_bytes())
            return torch.tensor(listed["d2t"] if isinstance(listed, dict) else listed)
        return next(tensor for tensor in open_file(path) if tensor.name in ("d2t", "")).read()
    except (OSError, ValueError, TypeError, KeyError, EOFError, StopIteration) as error:
        raise ForedraftError(
            f"--draft-vocab {name} holds no d2t ({first_line(error):.80}); give a file that does"
        ) from None
