"""What a graph's step tells the host: one row of numbers for each request, in one transfer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.engine.request import Pass, Request
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.kernels.step_operands import NO_DRAFTER_PROB, Candidates

_NUM_COUNTS = 3


def pack_results(counts: Tensor, tokens: Tensor, candidates: Candidates | None) -> Tensor:
    """The rows that `StepResult` reads. With candidates they are fp32, which holds any token id.

    `counts` [B, 3] are the accepted draft tokens, the tree's depth and its number of draft tokens.
    `tokens` [B, D + 1] are the new tokens, padded.
    """
    integers = [counts, tokens]
    if candidates is None:
        return torch.cat(integers, dim=1)
    integers += [candidates.tokens, candidates.parents]
    floats = [torch.cat(integers, dim=1).float(), candidates.path_probs, candidates.drafter_probs]
    return torch.cat(floats, dim=1)


class StepResult:
    """One request's row of the results."""

    def __init__(self, row: NDArray[Any], depth: int) -> None:
        end = _NUM_COUNTS + depth + 1
        integers = row[:end].astype(int).tolist()
        self._num_accepted, self._tree_depth, self._num_draft_tokens = integers[:_NUM_COUNTS]
        # The last one is the bonus token.
        self.tokens: list[int] = integers[_NUM_COUNTS:][: self._num_accepted + 1]
        self._candidates = row[end:]

    def emit(self, request: Request) -> list[int]:
        """Emit the new tokens, up to one that ends the request, and return those."""
        emitted = []
        for index, token in enumerate(self.tokens):
            request.emit(token, from_draft=index < self._num_accepted)
            emitted.append(token)
            if request.finish_reason:
                break
        num_accepted = min(len(emitted), self._num_accepted)
        request.passes.append(Pass(self._tree_depth, num_accepted, self._num_draft_tokens))
        return emitted

    def calibrate(self, calibrator: AcceptanceCalibrator, chain: Sequence[DraftNode]) -> None:
        """Rebuild the candidates along the accepted path, for the calibrator to learn from."""
        tokens, parents, path_probs, drafter_probs = self._candidates.reshape(4, -1)
        is_used = path_probs > 0
        is_used[0] = False  # the root is its own parent
        root = parent = DraftNode(slot=0, token=0)
        parent_index = 0
        for depth, token in enumerate(self.tokens):
            has_match = parent_index == depth and depth < len(chain)
            match_length = chain[depth].match_length if has_match else 0
            indices = {}
            for index in np.flatnonzero(is_used & (parents == parent_index)).tolist():
                child = DraftNode(slot=0, token=int(tokens[index]), depth=depth + 1)
                prob = float(drafter_probs[index])
                drafter_prob = None if prob == NO_DRAFTER_PROB else prob
                calibrator.estimate(child, drafter_prob, match_length, index == depth + 1)
                parent.children[child.token] = child
                indices[child.token] = index
            if token not in indices:
                break
            parent = parent.children[token]
            parent_index = indices[token]
        calibrator.update(root, self.tokens)
