"""The draft vocabulary: the subset of the target's tokens that a drafter's head has rows for.

Files store it as EAGLE-3 does. `d2t` [Vd] holds offsets: row i of the head is the target's token
i + d2t[i]. `t2d` [V] is a mask that says which of the target's tokens have a row.
"""

import json
import math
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

VOCABULARY_MAPS = ("d2t", "t2d")  # t2d follows from d2t

# A token that occurs fewer times in the answers is not learnt, and its row only slows each step.
_MIN_OCCURRENCES = 4
# The default size is the number of tokens that are learnt, rounded up and then bounded.
_SIZE_MULTIPLE = 1024
_MIN_SIZE = 4096
# The head should cost about as much as a layer, so a narrow drafter gets a smaller one.
_NARROW_BELOW_WIDTH = 2048
_MAX_SIZE_IF_NARROW = 8192
_MAX_SIZE = 32000


class Vocabulary(Options):
    """The options that choose a new drafter's vocabulary."""

    draft_vocab_size: int | None = Field(None, ge=1)
    """How many of the answers' commonest tokens it can draft. Default: by target and data."""
    draft_vocab: Path | None = None
    """A d2t file (.pt, .npy, .json or .safetensors) that gives those tokens instead."""

    def check_vocabulary(self, spec: TargetSpec) -> None:
        """Refuse options that do not fit the target, or each other."""
        if self.draft_vocab_size and self.draft_vocab_size > spec.vocabulary:
            raise ForedraftError(
                f"--draft-vocab-size {self.draft_vocab_size} exceeds the target's vocabulary; "
                f"give at most {spec.vocabulary}"
            )
        if self.draft_vocab:
            size = len(self.vocabulary(spec, token_counts=torch.empty(0)))
            if self.draft_vocab_size not in (None, size):
                raise ForedraftError(f"--draft-vocab has {size} tokens; drop --draft-vocab-size")

    def vocabulary(self, spec: TargetSpec, token_counts: Tensor) -> Tensor:
        """The chosen token ids [Vd], ascending. `token_counts` [V] counts the answers' tokens."""
        if self.draft_vocab:
            ids = ids_of(f"--draft-vocab {self.draft_vocab}", _read_d2t(self.draft_vocab), spec)
            return ids.sort().values
        size = self.draft_vocab_size or _default_size(spec.shape.width, token_counts)
        # Ties, as among unseen tokens, go to low ids, which tokenizers give to common tokens.
        commonest = token_counts.sort(descending=True, stable=True).indices
        return commonest[:size].sort().values


def ids_fit(ids: Tensor, spec: TargetSpec) -> bool:
    """Whether the ids are distinct tokens of the target."""
    if ids.min() < 0 or ids.max() >= spec.vocabulary:
        return False
    return len(ids.unique()) == len(ids)


def ids_of(owner: str, d2t: Tensor, spec: TargetSpec) -> Tensor:
    """Check a d2t, and turn it into token ids [Vd]. `owner` names its source in errors."""
    holds_integers = not d2t.is_floating_point() and d2t.dtype != torch.bool
    if d2t.ndim != 1 or len(d2t) == 0 or not holds_integers:
        raise ForedraftError(f"{owner} has a d2t that is not a list of integers; restore it")
    ids = torch.arange(len(d2t)) + d2t
    if not ids_fit(ids, spec):
        raise ForedraftError(
            f"{owner} has a d2t that repeats a token or leaves the vocabulary; "
            "it must hold offsets, so that row i is token i + d2t[i]"
        )
    return ids


def read_vocabulary(files: DrafterFiles, size: int, spec: TargetSpec) -> Tensor:
    """The target's token id for each of the `size` rows of a saved drafter's head.

    If the map is faulty and the files are not strict, the result still holds valid ids, so that
    `doctor` can run the drafter.
    """
    stored = files.stored
    rows = torch.arange(size)
    if "d2t" not in stored:
        if size != spec.vocabulary and not files.config_only:
            files.complain("d2t", "lacks the tensor d2t, which maps its vocabulary")
        return rows
    holds_floats = stored["d2t"].dtype is not None
    if stored["d2t"].shape != (size,) or holds_floats:
        files.complain("d2t", f"has a d2t that is not {size} integers")
        return rows

    ids = rows + stored["d2t"].read()
    if not ids_fit(ids, spec):
        cause = "has a d2t that repeats a token or leaves the vocabulary (it must hold offsets)"
        files.complain("d2t", cause)
    elif "t2d" in stored:
        ids_in_t2d = stored["t2d"].read().nonzero()[:, 0]
        if not ids_in_t2d.equal(ids.sort().values):
            cause = "has a d2t (which is used) that disagrees with its t2d"
            files.complain("d2t", cause, fatal=False)
    return ids.clamp(0, spec.vocabulary - 1)


def write_vocabulary(ids: Tensor, spec: TargetSpec) -> dict[str, Tensor]:
    """The tensors d2t and t2d, or none if `ids` is the target's whole vocabulary in order."""
    ids = ids.cpu()
    all_ids = torch.arange(spec.vocabulary)
    if torch.equal(ids, all_ids):
        return {}
    return {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(all_ids, ids)}


def _default_size(width: int, token_counts: Tensor) -> int:
    num_learnt = int((token_counts >= _MIN_OCCURRENCES).sum())
    rounded_up = math.ceil(num_learnt / _SIZE_MULTIPLE) * _SIZE_MULTIPLE
    max_size = _MAX_SIZE_IF_NARROW if width < _NARROW_BELOW_WIDTH else _MAX_SIZE
    return min(max_size, max(_MIN_SIZE, rounded_up))


def _read_d2t(name: Path) -> Tensor:
    """The d2t in a file that the user names, which holds it either alone or under that key."""
    path = user_path(name)
    try:
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path, allow_pickle=False))
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            return torch.tensor(content["d2t"] if isinstance(content, dict) else content)
        return next(tensor for tensor in open_file(path) if tensor.name in ("d2t", "")).read()
    except (OSError, ValueError, TypeError, KeyError, EOFError, StopIteration) as error:
        raise ForedraftError(
            f"--draft-vocab {name} holds no d2t ({first_line(error):.80}); give a file that does"
        ) from None
