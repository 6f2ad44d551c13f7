"""The default tree policy: at every step, size the draft trees for the most tokens per second.

This is the eager executor's. Under CUDA graphs, which need fixed shapes, `GraphSizePolicy` in
executor/cuda_graph/size_policy.py takes its place.

Objective. A larger tree has more accepted tokens, but takes longer to draft and to verify. Let R be
the recent decoding throughput, in tokens per second. Extra work raises the throughput exactly when
it yields more than R tokens for each second that it takes, so each step maximises

    net tokens = expected accepted tokens - R * step seconds

The expected accepted tokens of a tree are the sum of its nodes' `path_prob`: the probability that a
node and all its ancestors are accepted. This is EAGLE-2's "value" of a node, except that
`AcceptanceCalibrator` first corrects the drafter's probabilities from past verification results.
`StepCostModel` predicts the step's seconds from target passes timed on this machine: a few at
the start, and then every pass of decoding.

Algorithm. One step decides for the whole batch, so all requests' nodes compete with each other.

1. Rank the draft nodes in the pool by `path_prob`, and drop those too unlikely to be worth a token
   of the target pass. At first the pool has only nodes from the lookup, a suffix match in the
   text so far, which needs no drafter pass.
2. Take the frontier: the roots at first, and later the likeliest nodes that are not yet expanded.
   If the drafter can, it runs the lookup's likely chains below those in the same pass. Estimate
   the net tokens that expanding the frontier would add, supposing that each node gets children as
   likely as the drafter's have been on average.
3. If that covers R times the seconds of a drafter pass, run the pass and go back to 1.
4. Verify the best n ranked nodes, for the n with the most net tokens. It may be 0. They form trees,
   because no node is likelier than its parent.
5. Update R from the step's expected tokens and predicted seconds.

If verifying costs so much that only a near-certain node would add net tokens, as with a large
batch, `skips_drafting` skips all of this.

The averages in 2 change only when the drafter runs, so a drafter that stopped being worth its cost
would stay off for good. Likewise a size of pass that once looked slow would never be timed again.
So a `_RetryBudget` for each runs it now and then regardless: the drafter's first pass of a step,
its deeper passes, and the size of tree that has gone untimed for longest.

The trees depend on timings, and so vary from run to run. The generated tokens do not, except
where kernels whose rounding depends on the batch break a tie the other way.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from time import perf_counter
from typing import NamedTuple

from foredraft.core.draft_node import DraftNode
from foredraft.engine.request import Request
from foredraft.engine.spec.candidates import Candidate, CandidatePool, Frontier
from foredraft.engine.spec.cost_model import (
    AttentionCosts,
    AttentionSeconds,
    PassCosts,
    StepCostModel,
)
from foredraft.engine.spec.proposer import TreePolicy

_MAX_DEPTH = 16
_MAX_NODES_PER_REQUEST = 64
# So few nodes are likelier than this that searching for them costs more than they return.
_SKIP_DRAFTING_PROB = 0.9
# Up to this batch size, a wrong timing may be why drafting looks futile, so sizes are retried.
_MAX_DOUBTED_BATCH = 4
# The drafter counts as idle once it has not been worth a pass for more steps than this.
_IDLE_AFTER_STEPS = 2
_RETRY_AFTER_STEPS = 16
_ROOT_RETRY_TIME_SHARE = 0.015
_OTHER_RETRY_TIME_SHARE = 0.005  # for deeper passes, and again for other sizes of tree
_SMOOTHING = 0.03  # the weight of the newest value in a moving average
_RETRY_WEIGHT = 0.3  # that of a retry's timing, since the average is stale by then
# A timing counts as at most this many times the average, so that one stall, or one long sync of the
# drafter, cannot switch drafting off.
_MAX_TIMING_RATIO = 3
# A drafter pass also confirms or refutes the lookup's child, so only a near-certain one makes the
# pass needless. That child's probability counts raised to this power.
_LOOKUP_DOUBT = 4
_MAX_SIZE_RETRY_LOSS = 0.15  # the most that a retry of a size is charged, as a share of its step
_MAX_ATTENTION_SHARE = 0.9  # of a timed pass. If more is predicted, the prediction is wrong


class _TargetPass(NamedTuple):
    """A target pass that is under way, and whose duration the cost model is to learn from."""

    start: float
    num_tokens: int
    attention_seconds: float


class AdaptiveTreePolicy(TreePolicy):
    """Chooses the trees with the most net tokens, as the module's docstring describes."""

    def __init__(self, costs: PassCosts, attention: AttentionCosts, chains: bool) -> None:
        """`chains` says that the target cannot verify a tree that branches."""
        self._pass_seconds = costs
        self._attention = attention
        self._width = _tree_width(costs, chains)
        self._throughput = _Throughput()
        # The pass over the roots is timed apart, because it also syncs the drafter.
        self._root_pass = _DrafterPass(_RetryBudget(_ROOT_RETRY_TIME_SHARE))
        self._deeper_pass = _DrafterPass(_RetryBudget(_OTHER_RETRY_TIME_SHARE))
        self._size_retries = _RetryBudget(_OTHER_RETRY_TIME_SHARE)
        self._typical_children = _TypicalChildren(self._width)
        self._steps_since_worthwhile = 0  # since a drafter pass was expected to cover its cost
        self._target_pass: _TargetPass | None = None

    def skips_drafting(self, requests: Collection[Request], num_prefill_tokens: int) -> bool:
        """Whether drafting is futile for this batch. If so, the step is counted as a plain one."""
        if self._size_retries.is_due() and len(requests) <= _MAX_DOUBTED_BATCH:
            return False
        attention = self._attention.of(requests)
        cost_model = self._cost_model(len(requests), num_prefill_tokens, attention)
        if cost_model.min_path_prob() < _SKIP_DRAFTING_PROB:
            return False
        self.drafter_idle = True
        self._throughput.update(tokens_per_request=1, relative_duration=1)
        self._start_timing(len(requests), num_prefill_tokens, attention.plain_step)
        return True

    def choose(self, pool: CandidatePool) -> list[DraftNode]:
        batch_size = len(pool.roots)
        attention = self._attention.of(pool.requests.values())
        cost_model = self._cost_model(batch_size, pool.num_prefill_tokens, attention)
        plain_seconds = cost_model.seconds(batch_size)
        self._steps_since_worthwhile += 1
        self._root_pass.retries.begin_step(plain_seconds)
        self._deeper_pass.retries.begin_step(plain_seconds)

        ranked, draft_seconds = self._draft(pool, cost_model)
        self.drafter_idle = self._steps_since_worthwhile > _IDLE_AFTER_STEPS

        path_probs = [candidate.path_prob for candidate in ranked]
        num_nodes, _ = cost_model.best_prefix(path_probs)
        step_seconds = cost_model.seconds(batch_size + num_nodes) + draft_seconds
        self._throughput.update(
            # Besides its accepted tokens, each request gets one of the target's own.
            tokens_per_request=1 + sum(path_probs[:num_nodes]) / batch_size,
            relative_duration=step_seconds / plain_seconds,
        )
        chosen = ranked[:num_nodes]
        if self._size_retries.is_due() and not pool.num_prefill_tokens:
            chosen = self._retry_a_size(pool, chosen, cost_model)
        attention_seconds = attention.of_pass(len(chosen))
        self._start_timing(batch_size + len(chosen), pool.num_prefill_tokens, attention_seconds)
        return [candidate.node for candidate in chosen]

    def after_verification(self) -> None:
        if self._target_pass is None:
            return
        start, num_tokens, attention_seconds = self._target_pass
        self._target_pass = None
        seconds = perf_counter() - start
        if seconds > 0:
            rest_seconds = max(seconds - attention_seconds, (1 - _MAX_ATTENTION_SHARE) * seconds)
            self._pass_seconds.record(num_tokens, rest_seconds)
            self._size_retries.begin_step(seconds)

    def _start_timing(
        self, num_tokens: int, num_prefill_tokens: int, attention_seconds: float
    ) -> None:
        """A pass with a prefill chunk is not timed, as the chunk's attention is not modelled."""
        self._target_pass = None
        if not num_prefill_tokens:
            self._target_pass = _TargetPass(perf_counter(), num_tokens, attention_seconds)

    def _cost_model(
        self, batch_size: int, num_prefill_tokens: int, attention: AttentionSeconds
    ) -> StepCostModel:
        return StepCostModel(
            batch_size=batch_size,
            num_prefill_tokens=num_prefill_tokens,
            pass_seconds=self._pass_seconds,
            attention=attention,
            tokens_per_request=self._throughput.tokens_per_request,
            relative_duration=self._throughput.relative_duration,
        )

    def _retry_a_size(
        self, pool: CandidatePool, best: list[Candidate], cost_model: StepCostModel
    ) -> list[Candidate]:
        """The likeliest nodes for a pass of a size near the best one's, so that it gets timed."""
        batch_size = len(pool.roots)
        best_size = batch_size + len(best)
        max_nodes = min(2 * best_size - batch_size, _MAX_NODES_PER_REQUEST)
        candidates = list(islice(pool.best_first(pool.roots, _MAX_DEPTH), max_nodes))
        min_size = max(batch_size, best_size // 2)
        size = self._pass_seconds.stalest_size(min_size, batch_size + len(candidates))
        if size is None or not candidates:
            return best
        chosen = candidates[: size - batch_size]
        lost_tokens = sum(each.path_prob for each in best) - sum(each.path_prob for each in chosen)
        extra_seconds = cost_model.seconds(size) - cost_model.seconds(best_size)
        lost_seconds = lost_tokens / cost_model.throughput + extra_seconds
        # The predicted loss is what is in doubt, so a wild one must not put off the next retry.
        max_seconds = _MAX_SIZE_RETRY_LOSS * cost_model.seconds(best_size)
        self._size_retries.record_pass(min(lost_seconds, max_seconds), is_retry=True)
        return chosen

    def _draft(
        self, pool: CandidatePool, cost_model: StepCostModel
    ) -> tuple[list[Candidate], float]:
        """Run drafter passes while they are worth their cost: steps 1 to 3 of the algorithm.

        Returns the ranked candidates, and the predicted seconds of the passes that ran.
        """
        ranked = _rank(pool, cost_model)
        roots = [(1.0, root) for root in pool.roots if pool.can_expand(root)]
        if not roots:
            return ranked, 0.0
        frontier = self._frontier(pool, ranked, cost_model, roots)
        drafter_pass = self._root_pass
        # The first pass also has the tokens that the last step accepted. A longer backlog is left
        # out, or an idle drafter would look costlier with every step.
        num_synced_tokens = round((self._throughput.tokens_per_request - 1) * len(roots))
        draft_seconds = 0.0
        while frontier:
            num_tokens = len(frontier) + num_synced_tokens
            predicted_seconds = drafter_pass.ratio * self._pass_seconds(num_tokens)
            gain = self._expansion_gain(pool, ranked, frontier, cost_model)
            worthwhile = gain >= cost_model.throughput * predicted_seconds
            if worthwhile:
                self._steps_since_worthwhile = 0
            elif not drafter_pass.retries.is_due():
                break

            nodes = [node for _, node in frontier]
            start = perf_counter()
            num_tokens = pool.expand(nodes, self._width)
            measured_seconds = perf_counter() - start
            drafter_pass.update(measured_seconds / self._pass_seconds(num_tokens), not worthwhile)
            drafter_pass.retries.record_pass(measured_seconds, is_retry=not worthwhile)
            self._typical_children.update(nodes)
            draft_seconds += predicted_seconds

            ranked = _rank(pool, cost_model)
            frontier = self._frontier(pool, ranked, cost_model, roots=[])
            drafter_pass = self._deeper_pass
            num_synced_tokens = 0
        return ranked, draft_seconds

    def _expansion_gain(
        self,
        pool: CandidatePool,
        ranked: list[Candidate],
        frontier: Frontier,
        cost_model: StepCostModel,
    ) -> float:
        """Expected extra accepted tokens, net of verification cost, from one more drafter pass."""
        assert pool.drafter
        _, first_node = frontier[0]
        levels = 1
        if first_node.depth == 0 and pool.drafter.parallel:  # this pass does every depth's work
            levels = pool.drafter.max_depth or 1
        min_path_prob = cost_model.min_path_prob()
        predicted = self._typical_children.predict_path_probs(frontier, levels)
        before = [candidate.path_prob for candidate in ranked]
        after = before + [path_prob for path_prob in predicted if path_prob > min_path_prob]
        after.sort(reverse=True)
        _, net_tokens_after = cost_model.best_prefix(after)
        _, net_tokens_before = cost_model.best_prefix(before)
        return net_tokens_after - net_tokens_before

    def _frontier(
        self,
        pool: CandidatePool,
        ranked: list[Candidate],
        cost_model: StepCostModel,
        roots: Frontier,
    ) -> Frontier:
        """The nodes for the drafter's next pass, each after its parent.

        They are the `roots` if there are any, and otherwise the likeliest children of expanded
        nodes. Chains below those follow, if the drafter takes them. A node is left out if its
        typical best child would not be worth verifying.
        """
        assert pool.drafter
        # A new node gets into the tree by outranking its last node, or by being worth adding.
        min_child_prob = cost_model.min_path_prob(len(ranked))
        if ranked:
            min_child_prob = min(min_child_prob, ranked[-1].path_prob)
        min_path_prob = min_child_prob / self._typical_children.probs[0]

        frontier = {root: path_prob for path_prob, root in roots}
        branches_left = 0 if roots else self._width * len(pool.roots)
        scratch_left = dict(pool.scratch_left)
        for path_prob, node, parent in ranked:
            if path_prob <= min_path_prob:
                break
            if node.depth >= _MAX_DEPTH or not pool.can_expand(node) or not scratch_left[node.slot]:
                continue
            if parent.is_expanded and branches_left:
                branches_left -= 1
            elif not (parent in frontier and pool.drafter.expands_chains):
                continue
            frontier[node] = path_prob
            scratch_left[node.slot] -= 1
        return [(path_prob, node) for node, path_prob in frontier.items()]


def _tree_width(pass_seconds: Callable[[int], float], chains: bool) -> int:
    """The children that a node gets, and the nodes per request that one drafter pass expands."""
    if chains:
        return 1
    extra_tokens_are_cheap = pass_seconds(24) < 1.5 * pass_seconds(1)  # as on a GPU
    return 8 if extra_tokens_are_cheap else 3


def _rank(pool: CandidatePool, cost_model: StepCostModel) -> list[Candidate]:
    """The batch's draft nodes that may be worth verifying, likeliest first."""
    best_first = pool.best_first(pool.roots, _MAX_DEPTH)
    nodes_per_request = Counter[int]()
    ranked: list[Candidate] = []
    for candidate in islice(best_first, _MAX_NODES_PER_REQUEST * len(pool.roots)):
        if not cost_model.may_pay(candidate.path_prob, len(ranked)):
            break
        slot = candidate.node.slot
        nodes_per_request[slot] += 1
        if nodes_per_request[slot] <= _MAX_NODES_PER_REQUEST:
            ranked.append(candidate)
    return ranked


class _Throughput:
    """The moving averages behind R, in units that carry over to another batch size or context.

    They start at plain decoding's values.
    """

    def __init__(self) -> None:
        self.tokens_per_request = 1.0  # in one step
        self.relative_duration = 1.0  # of a step, over that of a plain step for the same batch

    def update(self, tokens_per_request: float, relative_duration: float) -> None:
        self.tokens_per_request += _SMOOTHING * (tokens_per_request - self.tokens_per_request)
        self.relative_duration += _SMOOTHING * (relative_duration - self.relative_duration)


class _DrafterPass:
    """One kind of drafter pass, with its cost and its retries.

    `ratio` is a moving average of its seconds, over those of a target pass of as many tokens.
    """

    def __init__(self, retries: "_RetryBudget") -> None:
        self.retries = retries
        self.ratio = 0.1
        self._num_passes = 0

    def update(self, ratio: float, is_retry: bool) -> None:
        self._num_passes += 1
        # The first passes weigh more, since the starting value is only an assumption.
        weight = max(_SMOOTHING, 1 / (2 + self._num_passes / 2))
        if is_retry:
            weight = max(weight, _RETRY_WEIGHT)
        capped = min(ratio, _MAX_TIMING_RATIO * self.ratio)
        self.ratio += weight * (capped - self.ratio)


class _TypicalChildren:
    """Moving averages of `prob` for the drafter's best child of a node, its second best, and so on.

    They stand in for the children of a node that has not been expanded.
    """

    def __init__(self, width: int) -> None:
        self.probs = [0.6 * 0.3**rank for rank in range(width)]
        self._num_passes = 0

    def update(self, expanded: Sequence[DraftNode]) -> None:
        self._num_passes += 1
        # The first passes weigh more, since the starting values are only assumptions.
        weight = max(_SMOOTHING, 1 / (8 + self._num_passes))
        probs = self.probs
        for node in expanded:
            for rank, token in enumerate(node.ranked or ()):
                probs[rank] += weight * (node.children[token].prob - probs[rank])

    def predict_path_probs(self, frontier: Frontier, levels: int) -> list[float]:
        """The `path_prob` of each node that expanding the frontier would typically add.

        Those are each node's children, and under the best child a chain that ends `levels` down.
        """
        path_probs = []
        for path_prob, node in frontier:
            # At most one child is accepted, so the lookup's child leaves less for the new ones.
            lookup_prob = min(1.0, sum(child.prob for child in node.children.values()))
            remaining = path_prob * (1 - lookup_prob**_LOOKUP_DOUBT)
            path_probs += [remaining * prob for prob in self.probs]
            path_probs += [remaining * self.probs[0] ** level for level in range(2, levels + 1)]
        return path_probs


class _RetryBudget:
    """Says when to run a pass that is not expected to be worth its cost.

    A retry of an idle drafter must first sync it with all that it missed, which may take as long
    as many steps. So besides being spaced out, retries get at most `time_share` of the time.
    """

    def __init__(self, time_share: float) -> None:
        self._time_share = time_share
        self._steps_since_pass = 0
        self._seconds_left = 0.0  # negative after a retry that took longer than was saved up

    def begin_step(self, plain_seconds: float) -> None:
        self._steps_since_pass += 1
        earned = self._time_share * plain_seconds
        self._seconds_left = min(self._seconds_left + earned, plain_seconds)

    def is_due(self) -> bool:
        return self._steps_since_pass >= _RETRY_AFTER_STEPS and self._seconds_left >= 0

    def record_pass(self, seconds: float, is_retry: bool) -> None:
        self._steps_since_pass = 0
        if is_retry:
            self._seconds_left -= seconds
