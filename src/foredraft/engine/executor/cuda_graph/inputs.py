"""What the host tells a graph's step, and how it is gathered from the requests.

In the shapes here, B is the batch size with its padding, and D the tree's depth.
"""

from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft.core.draft_node import DraftNode
from foredraft.core.sampling import noise_keys
from foredraft.core.tree import Tree
from foredraft.engine.executor.cuda_graph.masks import tree_arrays
from foredraft.engine.executor.cuda_graph.penalties import penalty_arrays
from foredraft.engine.request import Request
from foredraft.engine.spec.calibration import DRAFTER_PROB_EDGES, AcceptanceCalibrator
from foredraft.kernels.operands import Pages
from foredraft.kernels.step_operands import BESIDE_CHAIN, OFF_CHAIN, ON_CHAIN

Array = NDArray[Any]
_A = TypeVar("_A")  # arrays on the host, or tensors on the device

# The most that any request of the batch needs. "filtered" is sampling with top-k or top-p.
SamplingMode = Literal["greedy", "sampled", "filtered"]


class StepInputs(NamedTuple, Generic[_A]):
    """All that a step is told, apart from the pending hidden states. Each is int64 or fp32."""

    lengths: _A  # [B]: committed positions
    max_depths: _A  # [B]: the deepest draft token that the request has room for

    num_pending: _A  # [B]: committed positions that the drafter has not observed
    next_tokens: _A  # [B, D + 1]: the token after each of those
    pending_rows: _A  # [B * (D + 1)]: their hidden states' rows. A request's last is repeated

    # The root, which is sampled but not yet run, and then the lookup's chain.
    chain_tokens: _A  # [B, D + 1]
    chain_path_probs: _A  # [B, D + 1]: that the chain is accepted this far; 0 past its end
    # The calibration, as `Level` describes it.
    repeat_probs: _A
    ratios: _A
    bin_edges: _A

    # As `BatchSampling` describes them.
    noise_keys: _A
    temperature: _A
    top_k: _A
    top_p: _A
    logit_gaps: _A  # [B, 1] for `within_gap`, or [B, 0] if no request has min-p

    # As `penalty_arrays` describes them.
    penalty_ids: _A
    penalty_terms: _A
    penalty_rates: _A

    # As `tree_arrays` describes them. N is 0 unless the host has built the trees.
    tree_tokens: _A
    tree_parents: _A
    masks: _A

    # [blocks, 2, B]: the target's and the drafter's block tables. They come last and block by
    # block, so that a short batch sends only the start of a wide table.
    tables: _A


class Draft(NamedTuple):
    """What the host has for one request's tree."""

    num_pending: int
    chain: Sequence[DraftNode]  # the lookup's
    calibrator: AcceptanceCalibrator | None  # None for plain decoding


def gather_inputs(
    requests: Sequence[Request],
    drafts: Sequence[Draft],
    tables: Array,
    depth: int,
    vocabulary: int,
    trees: Sequence[Tree] = (),
    max_nodes: int = 0,
) -> StepInputs[Array]:
    """The rows past the requests' are padding: a text of one token, which has no room to draft.

    `trees` are the requests' if the host has built them, with `max_nodes` draft tokens at most.
    """
    batch_size = tables.shape[2]

    def filled(value: float, *shape: int) -> Array:
        dtype = np.float32 if isinstance(value, float) else np.int64
        return np.full((batch_size, *shape), value, dtype)

    penalty_ids, penalty_terms, penalty_rates = penalty_arrays(requests, batch_size, vocabulary)
    tree_shape = (batch_size, 1 + max_nodes if trees else 0)
    tree_tokens, tree_parents, masks = tree_arrays(requests, trees, tree_shape, vocabulary)
    has_min_p = any(request.sampler.logit_gap < np.inf for request in requests)
    inputs = StepInputs(
        lengths=filled(1),
        max_depths=filled(0),
        num_pending=filled(1),
        next_tokens=filled(0, depth + 1),
        pending_rows=_pending_rows([draft.num_pending for draft in drafts], batch_size, depth + 1),
        chain_tokens=filled(0, depth + 1),
        chain_path_probs=filled(0.0, depth + 1),
        repeat_probs=filled(0.0, depth),
        ratios=filled(1.0, depth, 3, len(DRAFTER_PROB_EDGES) + 1),
        bin_edges=np.array(DRAFTER_PROB_EDGES, np.float32),
        noise_keys=filled(0, depth + 1, 2),
        temperature=filled(0.0),
        top_k=filled(vocabulary),
        top_p=filled(1.0),
        logit_gaps=filled(np.inf, int(has_min_p)),
        penalty_ids=penalty_ids,
        penalty_terms=penalty_terms,
        penalty_rates=penalty_rates,
        tree_tokens=tree_tokens,
        tree_parents=tree_parents,
        masks=masks,
        tables=tables,
    )
    inputs.chain_path_probs[:, 0] = 1
    calibrators = {draft.calibrator for draft in drafts}
    ratio_tables = {each: each.ratios() for each in calibrators if each and depth}
    for row, (request, draft) in enumerate(zip(requests, drafts, strict=True)):
        inputs.lengths[row] = request.num_computed_tokens
        inputs.max_depths[row] = request.max_draft_depth
        inputs.num_pending[row] = draft.num_pending
        inputs.next_tokens[row, : draft.num_pending] = request.tokens[-draft.num_pending :]
        inputs.chain_tokens[row, 0] = request.tokens[-1]
        if draft.calibrator and depth:
            _fill_chain(inputs, row, draft.chain, ratio_tables[draft.calibrator])
        if not request.sampler.greedy:
            _fill_sampler(inputs, row, request, vocabulary)
    return inputs


def block_tables(
    pages: Sequence[Pages], slots: Sequence[int], padding_slot: int, batch_size: int, width: int
) -> Array:
    """`StepInputs.tables`, padded with the padding slot's block."""
    tables = np.empty((width, 2, batch_size), np.int64)
    # A drafter with no KV cache gets the target's tables, and ignores them.
    for index, cache in enumerate((pages[0], pages[-1])):
        own = cache.tables[list(slots), :width].T
        tables[:, index] = cache.tables[padding_slot, 0]
        tables[: len(own), index, : len(slots)] = own
    return tables


def sampling_mode(requests: Sequence[Request]) -> SamplingMode:
    """The cheapest mode that serves all the requests."""
    sampled = [request.sampler for request in requests if not request.sampler.greedy]
    if any(sampler.top_k or sampler.top_p < 1 for sampler in sampled):
        return "filtered"
    return "sampled" if sampled else "greedy"


def _pending_rows(counts: Sequence[int], batch_size: int, width: int) -> Array:
    sizes = np.array(counts, np.int64)[:, None]
    starts = sizes.cumsum(0) - sizes
    rows = np.zeros((batch_size, width), np.int64)
    rows[: len(counts)] = starts + np.minimum(np.arange(width), sizes - 1)
    return rows.ravel()


def _fill_chain(
    inputs: StepInputs[Array], row: int, chain: Sequence[DraftNode], ratios: Array
) -> None:
    """`ratios` are `AcceptanceCalibrator.ratios`."""
    inputs.ratios[row, :, OFF_CHAIN] = ratios[0]
    path_prob = 1.0
    for depth, node in enumerate(chain):
        path_prob *= node.prob
        _, match_bin = node.evidence
        inputs.chain_tokens[row, depth + 1] = node.token
        inputs.chain_path_probs[row, depth + 1] = path_prob
        inputs.repeat_probs[row, depth] = AcceptanceCalibrator.beside_drafter(node.prior)
        inputs.ratios[row, depth, BESIDE_CHAIN] = ratios[-match_bin]
        inputs.ratios[row, depth, ON_CHAIN] = ratios[match_bin]


def _fill_sampler(inputs: StepInputs[Array], row: int, request: Request, vocabulary: int) -> None:
    sampler = request.sampler
    first = len(request.tokens)
    positions = range(first, first + inputs.noise_keys.shape[1])
    inputs.noise_keys[row] = [noise_keys(sampler.seed, position) for position in positions]
    inputs.temperature[row] = sampler.temperature
    inputs.top_k[row] = min(sampler.top_k or vocabulary, vocabulary)
    inputs.top_p[row] = sampler.top_p
    inputs.logit_gaps[row] = sampler.logit_gap
