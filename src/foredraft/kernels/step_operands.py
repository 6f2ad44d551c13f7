"""The types of what the ops of a CUDA graph's step take. All their tensors are on the device.

Shapes: B requests, and trees of depth D whose nodes have W children each.
"""

from typing import NamedTuple

from torch import Tensor

MAX_PROB = 0.99  # below 1, so that a node is always less likely than its parent
NO_DRAFTER_PROB = -1.0  # of a node from the lookup whose parent the drafter has not expanded

# How a node stands to the lookup's chain: under another parent, beside its node, or on it.
OFF_CHAIN, BESIDE_CHAIN, ON_CHAIN = range(3)


class FixedLayout(NamedTuple):
    """A pass of R tokens from each request.

    A request has committed KV cache entries, and then S scratch entries. This pass writes the last
    R of those, and earlier passes wrote the others. Each token attends to all committed entries,
    and to the scratch entries that the mask allows.
    """

    tables: Tensor  # [B, blocks]: the block tables
    lengths: Tensor  # [B]: the committed entries
    depths: Tensor  # [B, S]: each scratch entry's position, less the length
    mask: Tensor  # [B, R, S] bool


class BatchSampling(NamedTuple):
    """Each request's `Sampler`."""

    keys: Tensor  # [B, D + 1, 2]: the noise keys of the sample after a node of each depth
    temperature: Tensor  # [B] fp32; 0 is greedy
    top_k: Tensor  # [B]; the vocabulary's size keeps every token
    top_p: Tensor  # [B] fp32
    filters: bool  # whether any request has a top-k or a top-p


class Candidates(NamedTuple):
    """The C nodes that each request's tree is chosen from. Every field is [B, C].

    Node d, up to D, is the lookup's chain at depth d, so node 0 is the root. The drafter's children
    follow, level by level. A token that both propose is the chain's node, and its twin is unused.
    """

    tokens: Tensor
    parents: Tensor
    path_probs: Tensor  # fp32: that the node and its ancestors are accepted; 0 if it is unused
    drafter_probs: Tensor  # fp32: the drafter's own probability, or `NO_DRAFTER_PROB`


class Frontier(NamedTuple):
    """The F nodes of one depth that the drafter expands: the root at first, and then W."""

    nodes: Tensor  # [B, F]: indices into the candidates
    tokens: Tensor  # [B, F]
    parent_rows: Tensor  # [B, F]: each one's parent, among the B * F nodes of the frontier before
    mask: Tensor  # [B, F, S] bool: its ancestors and itself, among the S frontier nodes past roots


class Level(NamedTuple):
    """The drafter's children for a frontier, and all that turns them into candidates.

    A child's probability of acceptance is `AcceptanceCalibrator`'s. With the drafter's probability
    p and the repeat probability r, its prior is (1 - r) * p, plus r if it is on the lookup's chain.
    That is multiplied by a ratio, which depends on p's bin. Off the chain's parent, r is 0.
    """

    depth: int  # of the frontier
    first: int  # the index among the candidates of the first of the F * W children
    tokens: Tensor  # [B, F, W]
    probs: Tensor  # [B, F, W] fp32
    max_depths: Tensor  # [B]: the deepest draft token that the request has room for
    repeat_probs: Tensor  # [B, D] fp32: r, for the children of the chain's node of each depth
    ratios: Tensor  # [B, D, 3, bins] fp32: by OFF_CHAIN, BESIDE_CHAIN or ON_CHAIN
    bin_edges: Tensor  # [bins - 1] fp32, ascending
