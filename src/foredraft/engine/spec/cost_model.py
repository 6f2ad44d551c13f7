"""Predicts how long a decoding step takes, from target passes timed on this machine.

`PassCosts` is the cost of a pass by its number of tokens, with a short context. It starts from a
few timed passes, and then follows those of decoding itself.
`AttentionCosts` is what a long context adds. `StepCostModel` combines them for one step's batch.
"""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

import torch

from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.tree import Tree
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.request import Request
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Target

# The numbers of tokens for which a pass's cost is kept. A pass counts for the nearest.
_SIZES = (*range(1, 11), 12, 15, 18, 24, 36, 48, 64, 96, 128, 192, 256, 384, 512)

# The first timing delays the first token. It always has the coarse sizes that it needs, and other
# sizes and repeats only while there is time.
_COARSE_SIZES = (1, 4, 8, 24, 64, 192, 512)
_TIMING_SECONDS = 0.4
_MAX_REPEATS = 6
_MAX_CHAIN_TOKENS = 12  # timed on a target that verifies only chains
# A pass of this many tokens or more, and this many times as slow as the fastest, is taken to be
# compute-bound. Cost is proportional to size from there on, so nothing larger is timed.
_COMPUTE_BOUND_TOKENS = 8
_COMPUTE_BOUND_SLOWDOWN = 2.5
_HURRIED_SLOWDOWN = 1.3  # takes its place once the time is up

_SPEED_PASSES = 7  # whose median gives the machine's speed, so three stalls among them do nothing
_SAMPLES_PER_SIZE = 9
_SAMPLE_LIFETIME = 64  # passes. Of a size's older samples, only the last is kept

_LONG_CONTEXT = 768  # with fewer positions, attention's share of a pass is lost in the noise
_ATTENTION_PROBE_TOKENS = 5

# A pass's cost rises in steps, so the cheapest cost per token is sought over several counts.
_EXTRA_TOKEN_COUNTS = (1, 2, 3, 4, 5, 6, 12)
_MIN_PATH_PROB = 0.01  # bounds the search for nodes where extra tokens are free


class AttentionSeconds(NamedTuple):
    """What attending to one batch's contexts adds to a target pass."""

    plain_step: float  # for one token of every request
    per_draft_token: float

    def of_pass(self, num_draft_tokens: int) -> float:
        return self.plain_step + self.per_draft_token * num_draft_tokens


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

        self._min_path_probs: dict[int, float] = {}

    def min_path_prob(self, num_nodes: int = 0) -> float:
        """Added to `num_nodes` others, nodes no likelier than this can only lower net tokens."""
        if num_nodes not in self._min_path_probs:
            num_tokens = self._batch_size + num_nodes
            seconds = self.seconds(num_tokens)
            cheapest_token_seconds = min(
                (self.seconds(num_tokens + extra) - seconds) / extra
                for extra in _EXTRA_TOKEN_COUNTS
            )
            min_path_prob = max(_MIN_PATH_PROB, self.throughput * cheapest_token_seconds)
            self._min_path_probs[num_nodes] = min_path_prob
        return self._min_path_probs[num_nodes]

    def may_pay(self, path_prob: float, num_nodes: int) -> bool:
        """Whether `path_prob` is above `min_path_prob(num_nodes)`. For most nodes it is quicker."""
        num_tokens = self._batch_size + num_nodes
        next_token_seconds = self.seconds(num_tokens + 1) - self.seconds(num_tokens)
        if path_prob > max(_MIN_PATH_PROB, self.throughput * next_token_seconds):
            return True
        return path_prob > self.min_path_prob(num_nodes)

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


class _Sample(NamedTuple):
    """One estimate of a size's seconds, at the machine's speed of the first timing."""

    seconds: float
    pass_index: int


class PassCosts:
    """The seconds of a target pass with a short context, as a function of its number of tokens.

    It is a curve times the machine's slowdown. The curve is linear between the measured sizes, and
    proportional past the largest. `record` keeps both up to date. They are apart so that a machine
    that gets busier does not make the sizes in use look worse than those that were timed before.
    """

    def __init__(self, seconds: Mapping[int, float]) -> None:
        self._num_passes = 0
        self._slowdown = 1.0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_SPEED_PASSES)  # (tokens, seconds)
        self._samples = {size: [_Sample(value, 0)] for size, value in seconds.items()}
        self._medians = dict(seconds)
        self._last_run: dict[int, int] = {}  # by size: the index of its latest pass
        self._rebuild_curve()

    def __call__(self, num_tokens: int) -> float:
        return self._slowdown * self._curve(num_tokens)

    def record(self, num_tokens: int, seconds: float) -> None:
        """Learn from a pass that decoding ran."""
        self._num_passes += 1
        self._last_run[_nearest_size(num_tokens)] = self._num_passes
        self._recent.append((num_tokens, seconds))
        if len(self._recent) < _SPEED_PASSES:
            return
        self._slowdown = median_low(taken / self._curve(tokens) for tokens, taken in self._recent)
        # The pass in the middle is judged, by the speed on both sides of it. So a sudden change
        # of speed is not blamed on the sizes that happened to run then.
        num_tokens, seconds = self._recent[_SPEED_PASSES // 2]
        size = _nearest_size(num_tokens)
        self._add_sample(size, self._curve(size) * seconds / self(num_tokens))

    def stalest_size(self, min_tokens: int, max_tokens: int) -> int | None:
        """Of the sizes in this range, the one that has not run for longest; in a tie, the least."""
        sizes = [size for size in _SIZES if min_tokens <= size <= max_tokens]
        return min(sizes, key=lambda size: self._last_run.get(size, 0), default=None)

    def _add_sample(self, size: int, seconds: float) -> None:
        earlier = self._samples.get(size) or [_Sample(self._curve(size), 0)]
        oldest_index = self._num_passes - _SAMPLE_LIFETIME
        kept = [sample for sample in earlier if sample.pass_index > oldest_index] or earlier[-1:]
        samples = [*kept, _Sample(seconds, self._num_passes)][-_SAMPLES_PER_SIZE:]
        self._samples[size] = samples
        # Of two samples the lower counts: one fast pass is proof, and one slow pass may be a stall.
        self._medians[size] = median_low(sample.seconds for sample in samples)
        self._rebuild_curve()

    def _rebuild_curve(self) -> None:
        self._sizes = sorted(self._medians)
        # More tokens are never cheaper and noise only adds time, so a larger pass bounds a smaller.
        largest_first = (self._medians[size] for size in reversed(self._sizes))
        self._seconds = list(accumulate(largest_first, min))[::-1]
        self._interpolated: dict[int, float] = {}

    def _curve(self, num_tokens: int) -> float:
        if num_tokens not in self._interpolated:
            self._interpolated[num_tokens] = self._interpolate(num_tokens)
        return self._interpolated[num_tokens]

    def _interpolate(self, num_tokens: int) -> float:
        above = max(1, bisect_left(self._sizes, num_tokens))
        if above == len(self._sizes):
            return self._seconds[-1] * num_tokens / self._sizes[-1]
        n0, n1 = self._sizes[above - 1 : above + 1]
        t0, t1 = self._seconds[above - 1 : above + 1]
        return t0 + (t1 - t0) * (num_tokens - n0) / (n1 - n0)


def _nearest_size(num_tokens: int) -> int:
    above = bisect_left(_SIZES, num_tokens)
    return min(_SIZES[max(0, above - 1) : above + 1], key=lambda size: abs(size - num_tokens))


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
            # As draft tokens, which leave a recurrent state as it is.
            chain = Tree(tokens=[0] * num_tokens, parents=list(range(-1, num_tokens - 1)))
            layout = chain.layout(slot, length)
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

    _time_pass(target, causal_layout(slot, 0, 1))  # writes the context, and is the warm-up
    # Interpolation needs two sizes.
    max_size = max(2, max_tokens - 1 if target.branches else min(max_tokens - 1, _MAX_CHAIN_TOKENS))
    coarse_sizes = sorted({min(size, max_size) for size in _COARSE_SIZES})
    if target.kernels.fused:  # a size's first pass may compile a kernel
        for size in coarse_sizes:
            time_size(size)
    deadline = time.perf_counter() + _TIMING_SECONDS
    seconds: dict[int, float] = {}
    for size in coarse_sizes:
        seconds[size] = time_size(size)
        in_time = time.perf_counter() < deadline
        max_slowdown = _COMPUTE_BOUND_SLOWDOWN if in_time else _HURRIED_SLOWDOWN
        if size >= _COMPUTE_BOUND_TOKENS and seconds[size] > max_slowdown * min(seconds.values()):
            break

    sizes = [size for size in _SIZES if size <= max(seconds)]
    untimed = [size for size in sizes if size not in seconds]
    for size in untimed + sizes * _MAX_REPEATS:
        if time.perf_counter() >= deadline:
            break
        seconds[size] = min(seconds.get(size, math.inf), time_size(size))
    return seconds


def _time_pass(target: Target, layout: Layout) -> float:
    """The seconds of one greedy target pass, with its head."""
    start = time.perf_counter()
    hidden_states = target.forward([0] * len(layout), layout, ())
    target.kernels.argmax(target.logits(hidden_states.final))
    return time.perf_counter() - start
