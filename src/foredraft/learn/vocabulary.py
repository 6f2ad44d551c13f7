"""Moving a trained drafter's vocabulary toward the traffic, a few rows of its head at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead

_MIN_ANSWERS = 2  # a token that only one answer has says nothing of the next
_MIN_ADVANTAGE = 2  # a token takes the row of one that is in under half as many answers
_MAX_CHANGED_SHARE = 1 / 8  # of the rows, in one round
_RIDGE = 1e-4  # relative to the mean eigenvalue
_BFLOAT16_RTOL = 2**-7


def follow_traffic(
    checkpoint: DrafterCheckpoint, target: EmbeddingAndHead, answer_counts: Tensor
) -> DrafterCheckpoint:
    """The drafter with rows for common tokens that it lacks, in place of its least used ones.

    `answer_counts` [V] is the number of answers that have each token. The size stays the same, and
    so does the row of each token that stays. A method that lists no `head_tensors` is left alone.
    """
    ids = checkpoint.vocabulary
    rows, newcomers = _exchanges(ids, answer_counts)
    if not checkpoint.head_tensors or not len(rows):
        return checkpoint
    known = target.head(ids.to(target.kernels.device)).weight.cpu()
    wanted = target.head(newcomers.to(target.kernels.device)).weight.cpu()
    new_ids, order = ids.index_put((rows,), newcomers).sort()
    stored = dict(checkpoint.stored)
    for name in stored.keys() & checkpoint.head_tensors:
        head = stored[name].read().clone()
        head[rows] = _predict_rows(head.float(), known, wanted).to(head.dtype)
        stored[name] = Stored.of(stored[name].file, name, head[order])
    return replace(checkpoint, stored=stored, vocabulary=new_ids)


def _exchanges(ids: Tensor, answer_counts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to give up, and the token that gets each."""
    outside = answer_counts.index_fill(0, ids, 0)
    newcomers = outside.argsort(descending=True, stable=True)[: int(_MAX_CHANGED_SHARE * len(ids))]
    # Among equally unused tokens the highest ids go, which tokenizers give to the rarest.
    by_id = ids.argsort(descending=True)
    rows = by_id[answer_counts[ids[by_id]].argsort(stable=True)][: len(newcomers)]
    counts = outside[newcomers]
    gains = (counts >= _MIN_ANSWERS) & (counts > _MIN_ADVANTAGE * answer_counts[ids[rows]])
    return rows[gains], newcomers[gains]


def _predict_rows(head: Tensor, known: Tensor, wanted: Tensor) -> Tensor:
    """Rows for new tokens, on the scale of a drafter's `head` [Vd, any].

    `known` [Vd, H] and `wanted` [N, H] are the target's rows for the old tokens and the new ones.
    A head that was trained has drifted from the target's, so those would not fit it as they are.
    They go through the affine map that best turns `known` into `head`.
    """
    if head.shape == known.shape and head.allclose(known, rtol=_BFLOAT16_RTOL):
        return wanted  # exactly, so that the head is still known as the target's and stays frozen
    centre = known.mean(0)
    known = known - centre
    gram = known.T @ known
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    mapping = torch.linalg.solve(gram, known.T @ (head - head.mean(0)))
    return (wanted - centre) @ mapping + head.mean(0)
