"""The draft vocabulary: the tokens that a drafter can guess, and files that list them."""

import json
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import user_path
from foredraft.core.options import Options
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.nn.weights import open_file
from foredraft.targets.interface import TargetSpec

VOCABULARY_MAPS = ("d2t", "t2d")  # t2d says nothing that d2t does not
_ENOUGH = 4  # occurrences of a token


class Vocabulary(Options):
    draft_vocab_size: int | None = Field(None, ge=1)
    """How many of the answers' commonest tokens it can guess. Default: by target and data."""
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
        most = 8192 if spec.shape.width < 2048 else 32000
        # A token that the answers barely have is not learnt, and its row only slows each step.
        learnt = int((token_counts >= _ENOUGH).sum())
        usual = min(most, max(4096, learnt + -learnt % 1024))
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


def read_vocabulary(files: DrafterFiles, size: int, spec: TargetSpec) -> Tensor:
    """The target's id for each of the head's `size` rows."""
    stored, ids = files.stored, torch.arange(size)
    if "d2t" not in stored:
        if size != spec.vocabulary and not files.config_only:
            files.complain("d2t", "lacks the tensor d2t, which maps its vocabulary")
        return ids
    if stored["d2t"].shape != (size,) or stored["d2t"].dtype:
        files.complain("d2t", f"has a d2t that is not {size} integers")
        return ids
    ids = ids + stored["d2t"].read()
    if not ids_fit(ids, spec):
        cause = "has a d2t that repeats a token or leaves the vocabulary (it must hold offsets)"
        files.complain("d2t", cause)
    elif "t2d" in stored and not stored["t2d"].read().nonzero()[:, 0].equal(ids.sort().values):
        files.complain("d2t", "has a d2t (which is used) that disagrees with its t2d", fatal=False)
    return ids.clamp(0, spec.vocabulary - 1)


def write_vocabulary(ids: Tensor, spec: TargetSpec) -> dict[str, Tensor]:
    ids = ids.cpu()
    if torch.equal(ids, torch.arange(spec.vocabulary)):
        return {}
    return {
        "d2t": ids - torch.arange(len(ids)),
        "t2d": torch.isin(torch.arange(spec.vocabulary), ids),
    }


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
