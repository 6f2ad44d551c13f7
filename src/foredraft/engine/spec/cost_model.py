"""Predicts how long a decoding step takes, from target passes timed on this machine.

`PassCosts` is the cost of a pass by its number of tokens, measured once with a short context.
`AttentionCosts` is what a long context adds. `StepCostModel` combines them for one step's batch.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.tree import Tree
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Target

# The numbers of tokens for which a pass is timed.
_TREE_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 18, 24, 36, 48, 64, 96, 128, 192, 256, 384, 512)
_CHAIN_SIZES = (1, 2, 3, 4, 6, 8, 12)  # for a target that verifies only chains
# A pass of this many tokens or more, and this many times as slow as the fastest, is taken to be
# compute-bound. Cost is proportional to size from there on, so nothing larger is timed.
_COMPUTE_BOUND_TOKENS = 12
_COMPUTE_BOUND_SLOWDOWN = 2.5
_MAX_REPEATS = 6
_TIMING_SECONDS = 1.0  # no repeat starts after this long

_LONG_CONTEXT = 768  # with fewer positions, attention's share of a pass is lost in the noise
_ATTENTION_PROBE_TOKENS = 5

# A pass's cost rises in steps, so the cheapest cost per token is sought over several counts.
_EXTRA_TOKEN_COUNTS = (1, 2, 3, 4, 5, 6, 12)
_MIN_PATH_PROB = 0.01  # bounds the search for nodes where extra tokens are free


class AttentionSeconds(NamedTuple):
    """What attending to one batch's contexts adds to a target pass."""

    plain_step: float  # for one token of every request
    per_draft_token: float


class StepCostModel:
    """Predicts a step's duration from its token count, and the throughput that drafts must beat.

    It holds for one step. `AdaptiveTreePolicy` uses it to compare trees by their net tokens:
    expected accepted tokens, less `throughput` times the seconds that verifying them takes.
    """

    def __init__(
        self,
        *,
        batch_size: int,
        num_prefill_tokens: int,
        pass_seconds: Callable[[int], float],
        attention: AttentionSeconds,
        tokens_per_request: float,
        relative_duration: float,
    ) -> None:
        """The last two describe recent steps: the tokens that each gave a request, and how many
        times as long as a plain step each took.
        """
        self._batch_size = batch_size
        self._num_prefill_tokens = num_prefill_tokens
        self._pass_seconds = pass_seconds
        self._attention_per_token = attention.per_draft_token
        # Prefill tokens in the same pass are not charged to decoding. They only move it along the
        # cost curve, so that a draft token costs what one more prefill token would.
        prefill_seconds = pass_seconds(batch_size + num_prefill_tokens) - pass_seconds(batch_size)
        self._fixed_seconds = (
            attention.plain_step - attention.per_draft_token * batch_size - prefill_seconds
        )
        plain_seconds = self.seconds(batch_size)
        # R: the tokens per second that this batch would get from steps like the recent ones.
        self.throughput = batch_size * tokens_per_request / (relative_duration * plain_seconds)

        cheapest_token_seconds = min(
            (self.seconds(batch_size + extra) - plain_seconds) / extra
            for extra in _EXTRA_TOKEN_COUNTS
        )
        # A node no likelier than this lowers the net tokens even where a token is cheapest.
        self.min_path_prob = max(_MIN_PATH_PROB, self.throughput * cheapest_token_seconds)

    def seconds(self, num_tokens: int) -> float:
        """Of the target pass, for trees of `num_tokens` nodes in all, their roots included."""
        pass_seconds = self._pass_seconds(num_tokens + self._num_prefill_tokens)
        return pass_seconds + self._fixed_seconds + self._attention_per_token * num_tokens

    def best_prefix(self, path_probs: Iterable[float]) -> tuple[int, float]:
        """How many of these nodes, likeliest first, to verify; and the net tokens of doing so.

        Every count is tried, since the cost curve has steps. The net tokens leave out the one token
        that each request gets anyway, so only differences between them mean anything.
        """
        batch_size = self._batch_size
        throughput = self.throughput
        best_count = 0
        best_net_tokens = -throughput * self.seconds(batch_size)
        expected_accepted = 0.0
        for count, path_prob in enumerate(path_probs, start=1):
            expected_accepted += path_prob
            net_tokens = expected_accepted - throughput * self.seconds(batch_size + count)
            if net_tokens >= best_net_tokens:
                best_count = count
                best_net_tokens = net_tokens
        return best_count, best_net_tokens


class PassCosts:
    """The seconds of a target pass with a short context, as a function of its number of tokens.

    It is linear between the measured sizes, and proportional past the largest.
    """

    def __init__(self, seconds: Mapping[int, float]) -> None:
        self._sizes = sorted(seconds)
        # More tokens are never cheaper and noise only adds time, so a larger pass bounds a smaller.
        self._seconds = [
            min(seconds[larger] for larger in self._sizes if larger >= size) for size in self._sizes
        ]

    def __call__(self, num_tokens: int) -> float:
        above = max(1, bisect_left(self._sizes, num_tokens))
        if above == len(self._sizes):
            return self._seconds[-1] * num_tokens / self._sizes[-1]
        n0, n1 = self._sizes[above - 1 : above + 1]
        t0, t1 = self._seconds[above - 1 : above + 1]
        return t0 + (t1 - t0) * (num_tokens - n0) / (n1 - n0)


class AttentionCosts:
    """The seconds that attention adds to `PassCosts`, in proportion to the length of the context.

    They are zero until a request with a long context comes. They are timed on its KV cache, and
    again whenever a context is twice as long as the one last timed.
    """

    def __init__(self, target: Target, costs: PassCosts) -> None:
        self._target = target
        self._pass_seconds = costs
        self._timed_length = 0
        # Seconds for each position of context:
        self._first_token = 0.0  # for a request's first token in a pass
        self._further_token = 0.0  # for each of its draft tokens

    def of(self, requests: Collection[Request]) -> AttentionSeconds:
        longest = max(requests, key=lambda request: request.num_computed_tokens)
        # A target that verifies only chains would have to undo the timed pass.
        can_time = self._target.branches and longest.max_draft_depth >= _ATTENTION_PROBE_TOKENS
        if can_time and longest.num_computed_tokens > max(_LONG_CONTEXT, 2 * self._timed_length):
            self._time(longest.slot, longest.num_computed_tokens)
        positions = sum(request.num_computed_tokens for request in requests)
        return AttentionSeconds(
            plain_step=self._first_token * positions,
            per_draft_token=self._further_token * positions / len(requests),
        )

    def _time(self, slot: int, length: int) -> None:
        def seconds_per_position(num_tokens: int) -> float:
            layout = causal_layout(slot, length, num_tokens)  # entries past `length` are scratch
            seconds = min(_time_pass(self._target, layout) for _ in range(2))
            return max(0.0, seconds - self._pass_seconds(num_tokens)) / length

        self._first_token = seconds_per_position(1)
        further_tokens = max(0.0, seconds_per_position(_ATTENTION_PROBE_TOKENS) - self._first_token)
        self._further_token = further_tokens / (_ATTENTION_PROBE_TOKENS - 1)
        self._timed_length = length


@torch.inference_mode()
def measure_costs(target: Target, slots: KVCacheManager) -> PassCosts:
    """Time target passes of more and more tokens, in a slot that is borrowed for it."""
    max_tokens = target.spec.context
    if slots.num_blocks:
        max_tokens = min(max_tokens, BLOCK * slots.num_blocks)
    slot = slots.allocate_slot()
    try:
        return PassCosts(_time_sizes(target, slot, max_tokens))
    finally:
        slots.free_slot(slot)


def _time_sizes(target: Target, slot: int, max_tokens: int) -> dict[int, float]:
    """The least seconds seen for each size of pass, after a context of one token."""

    def time_size(num_tokens: int) -> float:
        if target.branches:
            layout = [TokenPosition(slot, 1, (1 + node,)) for node in range(num_tokens)]
        else:
            chain = Tree(tokens=[0] * num_tokens, parents=list(range(-1, num_tokens - 1)))
            layout = chain.layout(slot, 1)
        return _time_pass(target, layout)

    target.forward([0], causal_layout(slot, 0, 1), ())
    time_size(1)  # a warm-up
    deadline = time.perf_counter() + _TIMING_SECONDS
    seconds: dict[int, float] = {}
    for size in _TREE_SIZES if target.branches else _CHAIN_SIZES:
        if size >= max_tokens and len(seconds) > 1:  # interpolation needs two sizes
            break
        seconds[size] = time_size(size)
        is_slow = seconds[size] > _COMPUTE_BOUND_SLOWDOWN * min(seconds.values())
        if size >= _COMPUTE_BOUND_TOKENS and is_slow:
            break
    for _ in range(_MAX_REPEATS):
        if time.perf_counter() >= deadline:
            break
        seconds = {size: min(least, time_size(size)) for size, least in seconds.items()}
    return seconds


def _time_pass(target: Target, layout: Layout) -> float:
    """The seconds of one greedy target pass, with its head."""
    start = time.perf_counter()
    hidden_states = target.forward([0] * len(layout), layout, ())
    target.kernels.argmax(target.logits(hidden_states.final))
    return time.perf_counter() - start
