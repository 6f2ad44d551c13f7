"""What a time budget buys, from a few timed passes of the target on made-up tokens."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from math import ceil

from foredraft.core.sampling import Sampler
from foredraft.datagen.size import SizeEstimate
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Request
from foredraft.targets.interface import Target
from foredraft.train.options import TrainingConfig

log = logging.getLogger(__name__)

# The shortest measured run that helped had 67K answer tokens, and its drafter was hardly faster
# than the suffix automaton, which needs no training.
MIN_USEFUL_ANSWER_TOKENS = 60_000
# The least with which a measured drafter was well ahead of the suffix automaton.
_AMPLE_ANSWER_TOKENS = 300_000

_TIMED_PROMPT_TOKENS = 128
_TIMED_DECODE_STEPS = 2
_ROOM_TO_DECODE = 6  # tokens, so that no request ends while it is timed


@dataclass(frozen=True)
class TargetSpeed:
    """The seconds that one copy of the target takes for a token."""

    prefill: float
    decode: float  # in a full batch

    def seconds_per_record(self, size: SizeEstimate) -> float:
        read = size.tokens_per_record - size.generated_per_record
        return read * self.prefill + size.generated_per_record * self.decode


def time_target(target: Target, num_requests: int) -> TargetSpeed:
    """Prefill one prompt, and decode from it in `num_requests` requests that share its KV cache."""
    prompt_length = max(2, min(_TIMED_PROMPT_TOKENS, target.spec.context - _ROOM_TO_DECODE - 1))
    batch_size = num_requests if target.branches and target.caches else 1
    first, *others = (
        Request([0] * prompt_length, prompt_length + _ROOM_TO_DECODE, Sampler(), frozenset())
        for _ in range(batch_size)
    )
    with closing(EngineCore.without_drafter(target, batch_size, graphs=True)) as core:
        core.add_request(first)
        prefill = seconds_of(core.step) / first.num_computed_tokens
        for request in others:
            core.add_request(request)
        core.step()  # admits them
        decode = min(seconds_of(core.step) for _ in range(_TIMED_DECODE_STEPS))
    for cache in target.caches:
        cache.release()
    return TargetSpeed(prefill, decode / batch_size)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report_budget(
    options: TrainingConfig, size: SizeEstimate, seconds_per_record: float, loading: float
) -> None:
    """Say how many answer tokens a timed run will write, and warn if they are too few to help.

    `seconds_per_record` is that of all ranks together, and `loading` the seconds used so far.
    """
    assert options.seconds
    writing = options.write_share * max(0, options.seconds - loading)
    tokens_per_second = size.generated_per_record / seconds_per_record
    num_tokens = writing * tokens_per_second
    data_ends = size.records is not None and size.records * seconds_per_record < writing
    if data_ends:
        num_tokens = (size.records or 0) * size.generated_per_record
        log.info("The %d rows give at most %s answer tokens.", size.records, _about(num_tokens))
    else:
        log.info(
            "This budget buys about %s answer tokens: %.1f minutes of writing, at %s a second.",
            _about(num_tokens),
            writing / 60,
            _about(tokens_per_second),
        )
    if num_tokens >= MIN_USEFUL_ANSWER_TOKENS or options.warm_start:  # which has learnt already
        return

    def minutes_for(wanted_tokens: int) -> int:
        return ceil((loading + wanted_tokens / tokens_per_second / options.write_share) / 60)

    if data_ends:
        fix = "Give more rows, or a higher --limit"
    else:
        fix = (
            f"That takes --minutes {minutes_for(MIN_USEFUL_ANSWER_TOKENS)} here, and a good "
            f"drafter about {minutes_for(_AMPLE_ANSWER_TOKENS)}"
        )
    log.warning(
        "%s answer tokens are too few to help: a drafter needs about %s to beat --drafter suffix. "
        "%s. A smaller model of the same family works as --drafter with no training.",
        _about(num_tokens),
        _about(MIN_USEFUL_ANSWER_TOKENS),
        fix,
    )


def _about(count: float) -> str:
    """Two significant digits."""
    return f"{float(f'{count:.2g}'):,.10g}"
