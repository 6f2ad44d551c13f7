"""Growing a batch of draft trees by one level, in one launch. `torch_trees` takes about sixty."""

import torch
import triton
import triton.language as tl

from foredraft.kernels import step_operands
from foredraft.kernels.gpu import launcher
from foredraft.kernels.step_operands import Candidates, Frontier, Level

_MAX_PROB = tl.constexpr(step_operands.MAX_PROB)
_OFF_CHAIN = tl.constexpr(step_operands.OFF_CHAIN)
_BESIDE_CHAIN = tl.constexpr(step_operands.BESIDE_CHAIN)
_ON_CHAIN = tl.constexpr(step_operands.ON_CHAIN)
_CHILDREN_PER_WARP = 256


def grow(candidates: Candidates, frontier: Frontier, level: Level) -> Frontier:
    batch_size, num_parents, width = level.tokens.shape
    _, max_depth, num_kinds, num_bins = level.ratios.shape
    num_scratch = frontier.mask.shape[2]
    grown = Frontier(
        nodes=frontier.nodes.new_empty(batch_size, width),
        tokens=frontier.nodes.new_empty(batch_size, width),
        parent_rows=frontier.nodes.new_empty(batch_size, width),
        mask=frontier.nodes.new_empty((batch_size, width, num_scratch + width), dtype=torch.bool),
    )
    # Sized for the widest level, so that one compilation serves the whole tree.
    children = launcher.padded(max(num_parents, width) * width)
    launcher.launch(
        grow_kernel,
        (batch_size,),
        tokens=candidates.tokens,
        parents=candidates.parents,
        path_probs=candidates.path_probs,
        drafter_probs=candidates.drafter_probs,
        frontier=frontier.nodes.contiguous(),
        # The root's mask is empty, and so has no address.
        mask=frontier.mask.contiguous() if num_scratch else grown.mask,
        child_tokens=level.tokens.contiguous(),
        child_probs=level.probs.contiguous(),
        max_depths=level.max_depths,
        repeat_probs=level.repeat_probs,
        ratios=level.ratios,
        bin_edges=level.bin_edges,
        new_frontier=grown.nodes,
        new_tokens=grown.tokens,
        new_parent_rows=grown.parent_rows,
        new_mask=grown.mask,
        depth=level.depth,
        first=level.first,
        num_parents=num_parents,
        num_scratch=num_scratch,
        NUM_CANDIDATES=candidates.tokens.shape[1],
        MAX_DEPTH=max_depth,
        WIDTH=width,
        NUM_KINDS=num_kinds,
        NUM_BINS=num_bins,
        CHILDREN=children,
        CHAIN=launcher.padded(max_depth + 1),
        SCRATCH=launcher.padded(max_depth * width),
        num_warps=min(16, max(1, children // _CHILDREN_PER_WARP)),
    )
    return grown


@triton.jit
def _calibrate(
    priors: tl.tensor,
    drafter_probs: tl.tensor,
    kinds: tl.tensor,
    ratios: tl.tensor,
    bin_edges: tl.tensor,
    NUM_BINS: tl.constexpr,
) -> tl.tensor:
    bins = tl.zeros(drafter_probs.shape, tl.int32)
    for edge in tl.static_range(NUM_BINS - 1):
        bins += (drafter_probs >= tl.load(bin_edges + edge)).to(tl.int32)
    return tl.minimum(priors * tl.load(ratios + kinds * NUM_BINS + bins), _MAX_PROB)


@triton.jit(do_not_specialize=["depth", "first", "num_parents", "num_scratch"])
def grow_kernel(
    tokens: tl.tensor,
    parents: tl.tensor,
    path_probs: tl.tensor,
    drafter_probs: tl.tensor,
    frontier: tl.tensor,
    mask: tl.tensor,
    child_tokens: tl.tensor,
    child_probs: tl.tensor,
    max_depths: tl.tensor,
    repeat_probs: tl.tensor,
    ratios: tl.tensor,
    bin_edges: tl.tensor,
    new_frontier: tl.tensor,
    new_tokens: tl.tensor,
    new_parent_rows: tl.tensor,
    new_mask: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    num_parents: tl.tensor,
    num_scratch: tl.tensor,
    NUM_CANDIDATES: tl.constexpr,
    MAX_DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_KINDS: tl.constexpr,
    NUM_BINS: tl.constexpr,
    CHILDREN: tl.constexpr,
    CHAIN: tl.constexpr,
    SCRATCH: tl.constexpr,
) -> None:
    """One program for each request."""
    request = tl.program_id(0)
    root = request * NUM_CANDIDATES
    chain_node = depth + 1
    ratios += (request * MAX_DEPTH + depth) * NUM_KINDS * NUM_BINS
    repeat_prob = tl.load(repeat_probs + request * MAX_DEPTH + depth)
    chain_token = tl.load(tokens + root + chain_node)
    unmerged_prob = tl.load(path_probs + root + chain_node)
    chain_parent_prob = tl.load(path_probs + root + depth)
    chain = tl.arange(0, CHAIN)
    in_rest = (chain >= chain_node) & (chain <= MAX_DEPTH)
    rest_probs = tl.load(path_probs + root + chain, mask=in_rest, other=0.0)

    children = tl.arange(0, CHILDREN)
    is_child = children < num_parents * WIDTH
    inputs = request * num_parents * WIDTH + children
    token = tl.load(child_tokens + inputs, mask=is_child, other=0)
    drafter_prob = tl.load(child_probs + inputs, mask=is_child, other=0.0)
    parent_row = request * num_parents + children // WIDTH
    parent = tl.load(frontier + parent_row, mask=is_child, other=0)
    parent_prob = tl.load(path_probs + root + parent)
    tl.debug_barrier()  # the chain's probabilities were read above, and are written below

    chain_parent = tl.where(unmerged_prob > 0, depth, -1)  # none, if the chain ends here
    beside_chain = is_child & (parent == chain_parent)
    is_twin = beside_chain & (token == chain_token)
    prior = tl.where(beside_chain, 1 - repeat_prob, 1.0) * drafter_prob
    kind = tl.where(beside_chain, _BESIDE_CHAIN, _OFF_CHAIN)
    path_prob = parent_prob * _calibrate(prior, drafter_prob, kind, ratios, bin_edges, NUM_BINS)
    has_room = depth < tl.load(max_depths + request)
    # The last test also drops a NaN, which no comparison below could rank.
    path_prob = tl.where(has_room & (is_twin == 0) & (drafter_prob >= 0), path_prob, 0.0)
    outputs = root + first + children
    tl.store(tokens + outputs, token, mask=is_child)
    tl.store(parents + outputs, parent, mask=is_child)
    tl.store(path_probs + outputs, path_prob, mask=is_child)
    tl.store(drafter_probs + outputs, drafter_prob, mask=is_child)

    chain_parent_row = tl.max(tl.where(beside_chain, parent_row, -1), 0)
    chain_score = tl.full([], -1.0, tl.float32)
    if chain_parent_row >= 0:
        twin_prob = tl.sum(tl.where(is_twin, drafter_prob, 0.0), 0)
        chain_prior = (1 - repeat_prob) * twin_prob + repeat_prob
        chain_prob = _calibrate(chain_prior, twin_prob, _ON_CHAIN, ratios, bin_edges, NUM_BINS)
        chain_score = chain_parent_prob * chain_prob
        factor = chain_score / unmerged_prob
        tl.store(path_probs + root + chain, rest_probs * factor, mask=in_rest)
        tl.store(drafter_probs + root + chain_node, twin_prob)

    scores = tl.where(is_child, path_prob, -1.0)
    scratch = tl.arange(0, SCRATCH)
    for rank in range(WIDTH):
        best = tl.argmax(scores, 0)
        takes_chain = chain_score > tl.max(scores, 0)
        best_token = tl.sum(tl.where(children == best, token, 0), 0)
        best_row = tl.where(takes_chain, chain_parent_row, request * num_parents + best // WIDTH)
        row = request * WIDTH + rank
        tl.store(new_frontier + row, tl.where(takes_chain, chain_node, first + best))
        tl.store(new_tokens + row, tl.where(takes_chain, chain_token, best_token))
        tl.store(new_parent_rows + row, best_row)

        ancestors = tl.load(
            mask + best_row * num_scratch + scratch, mask=scratch < num_scratch, other=0
        )
        is_seen = (ancestors != 0) | (scratch == num_scratch + rank)
        own_mask = new_mask + row * (num_scratch + WIDTH)
        tl.store(own_mask + scratch, is_seen, mask=scratch < num_scratch + WIDTH)

        scores = tl.where(children == tl.where(takes_chain, -1, best), -1.0, scores)
        chain_score = tl.where(takes_chain, -1.0, chain_score)
