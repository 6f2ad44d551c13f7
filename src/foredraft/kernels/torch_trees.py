"""Growing a batch of draft trees by one level in fixed shapes, in plain PyTorch."""

import torch
from torch import Tensor

from foredraft.kernels.step_operands import (
    BESIDE_CHAIN,
    MAX_PROB,
    OFF_CHAIN,
    ON_CHAIN,
    Candidates,
    Frontier,
    Level,
)


def grow(candidates: Candidates, frontier: Frontier, level: Level) -> Frontier:
    batch_size, num_parents, width = level.tokens.shape
    tokens = level.tokens.flatten(1)  # [B, F * W], as are the children's other fields
    drafter_probs = level.probs.flatten(1)
    parents = frontier.nodes.repeat_interleave(width, dim=1)
    parent_probs = candidates.path_probs.gather(1, parents)

    chain_node = level.depth + 1
    chain = slice(chain_node, chain_node + 1)
    beside_chain = (parents == level.depth) & (candidates.path_probs[:, chain] > 0)
    is_twin = beside_chain & (tokens == candidates.tokens[:, chain])
    repeat_prob = level.repeat_probs[:, level.depth, None]

    priors = (1 - repeat_prob * beside_chain) * drafter_probs
    kinds = torch.where(beside_chain, BESIDE_CHAIN, OFF_CHAIN)
    path_probs = parent_probs * _calibrate(priors, drafter_probs, kinds, level)
    has_room = level.depth < level.max_depths[:, None]
    path_probs = torch.where(has_room & ~is_twin, path_probs, 0)
    children = slice(level.first, level.first + tokens.shape[1])
    candidates.tokens[:, children] = tokens
    candidates.parents[:, children] = parents
    candidates.path_probs[:, children] = path_probs
    candidates.drafter_probs[:, children] = drafter_probs

    # Outside the drafter's best W, the chain's token counts as having a probability of 0.
    twin_prob = (drafter_probs * is_twin).sum(1, keepdim=True)
    is_merged = beside_chain.any(1, keepdim=True)
    _merge_chain(candidates, level, twin_prob, is_merged)

    # The chain's node competes for the next frontier if the drafter has its parent's state.
    chain_score = torch.where(is_merged, candidates.path_probs[:, chain], -1)
    best = torch.cat([path_probs, chain_score], dim=1).topk(width).indices
    is_chain = best == tokens.shape[1]
    nodes = torch.where(is_chain, chain_node, level.first + best)
    chain_parent = (frontier.nodes == level.depth).long().argmax(1, keepdim=True)
    best_parents = torch.where(is_chain, chain_parent, best // width)  # within the frontier
    ancestors = frontier.mask.gather(
        1, best_parents[:, :, None].expand(-1, -1, frontier.mask.shape[2])
    )
    itself = torch.eye(width, dtype=torch.bool, device=best.device).expand(batch_size, -1, -1)
    first_rows = num_parents * torch.arange(batch_size, device=best.device)
    return Frontier(
        nodes=nodes,
        tokens=candidates.tokens.gather(1, nodes),
        parent_rows=first_rows[:, None] + best_parents,
        mask=torch.cat([ancestors, itself], dim=2),
    )


def _merge_chain(
    candidates: Candidates, level: Level, twin_prob: Tensor, is_merged: Tensor
) -> None:
    """Give the chain's next node the drafter's opinion of it, `twin_prob` [B, 1]."""
    chain_node = level.depth + 1
    chain = slice(chain_node, chain_node + 1)
    repeat_prob = level.repeat_probs[:, level.depth, None]
    prior = (1 - repeat_prob) * twin_prob + repeat_prob
    kind = torch.full_like(twin_prob, ON_CHAIN, dtype=torch.long)
    parent_prob = candidates.path_probs[:, level.depth, None]
    path_prob = parent_prob * _calibrate(prior, twin_prob, kind, level)

    # The rest of the chain hangs from this node, so it changes by the same factor.
    factor = torch.where(is_merged, path_prob / candidates.path_probs[:, chain], 1)
    rest = slice(chain_node, level.repeat_probs.shape[1] + 1)
    candidates.path_probs[:, rest] = candidates.path_probs[:, rest] * factor
    unmerged = candidates.drafter_probs[:, chain]
    candidates.drafter_probs[:, chain] = torch.where(is_merged, twin_prob, unmerged)


def _calibrate(priors: Tensor, drafter_probs: Tensor, kinds: Tensor, level: Level) -> Tensor:
    bins = (drafter_probs[:, :, None] >= level.bin_edges).sum(2)
    num_bins = level.ratios.shape[3]
    ratios = level.ratios[:, level.depth].flatten(1).gather(1, kinds * num_bins + bins)
    return (priors * ratios).clamp(max=MAX_PROB)
