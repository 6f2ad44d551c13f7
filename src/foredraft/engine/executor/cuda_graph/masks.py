"""Barring tokens at every node of a batch of trees at once, in fixed shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.core.tree import Tree
from foredraft.data.grammar.constraint import Constraint, mask_bytes
from foredraft.engine.request import Request

_Array = NDArray[Any]

PADDING = -1  # the parent of a node that only fills a tree's place


def tree_arrays(
    requests: Sequence[Request], trees: Sequence[Tree], shape: tuple[int, int], vocabulary: int
) -> tuple[_Array, _Array, _Array]:
    """Trees that the host has built: tokens and parents [B, N], and masks [B, N, V / 64].

    A node's mask has a bit for each token that may follow it. The root is its own parent.
    """
    tokens = np.zeros(shape, np.int64)
    parents = np.full(shape, PADDING, np.int64)
    parents[:, :1] = 0
    masks = np.full((*shape, mask_bytes(vocabulary)), 0xFF, np.uint8)
    for row, tree in enumerate(trees):
        tokens[row, : len(tree.tokens)] = tree.tokens
        parents[row, 1 : len(tree.tokens)] = tree.parents[1:]
        for node, constraint in enumerate(_constraints(requests[row], tree)):
            # A request whose grammar fails at a node ends there, so that node's sample is unused.
            if constraint and not constraint.error:
                masks[row, node] = constraint.mask
    return tokens, parents, masks.view(np.int64)


def _constraints(request: Request, tree: Tree) -> list[Constraint | None]:
    constraints = [request.constraint]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        before = constraints[parent]
        constraints.append(before.after(token) if before else None)
    return constraints


def apply_masks(logits: Tensor, masks: Tensor) -> Tensor:
    """`Constraint.apply` for logits [B, N, V], with the masks of `tree_arrays`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (masks.view(torch.uint8)[..., None] >> shifts) & 1
    return logits.masked_fill(bits.flatten(2)[..., : logits.shape[2]] == 0, -torch.inf)
