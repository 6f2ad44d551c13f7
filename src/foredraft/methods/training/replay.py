"""Measuring acceptance length on stored hidden states, without running the target."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from foredraft.methods.base import TrainableDrafter
from foredraft.nn.batch import Batch


class Pass(NamedTuple):
    """One verification pass of the target."""

    position: int  # of the pending token, in its conversation
    proposed: int  # draft tokens
    accepted: int  # draft tokens
    emitted: int  # the accepted tokens, and the bonus token unless the answer has ended
    conversation: int = 0  # its index in the batch


def replay_passes(batch: Batch, draft_tokens: Tensor) -> Iterator[Pass]:
    """The passes that greedy decoding would take to write the batch's answers.

    `draft_tokens` [depth, scored tokens] holds the chain that is drafted from each scored token.
    """
    depth = len(draft_tokens)
    chains = draft_tokens.T.tolist()
    answer_tokens = batch.next_tokens[batch.scored].tolist()  # all answers, end to end
    positions = (batch.positions[batch.scored] + 1).tolist()
    conversations = batch.conversations[batch.scored].tolist()
    starts = (batch.offsets[batch.scored] == 0).nonzero()[:, 0].tolist()
    ends = [*starts[1:], len(answer_tokens)]
    for start, end in zip(starts, ends, strict=True):
        pending = start
        while pending < end - 1:
            remaining = end - 1 - pending
            proposed = min(depth, remaining)
            expected = answer_tokens[pending + 1 : pending + 1 + proposed]
            accepted = _common_prefix_length(chains[pending], expected)
            emitted = min(accepted + 1, remaining)
            yield Pass(positions[pending], proposed, accepted, emitted, conversations[pending])
            pending += accepted + 1


def replay_acceptance(
    trainable: TrainableDrafter, batches: Iterable[Batch], depth: int
) -> tuple[int, int]:
    """The emitted tokens and the target passes, when chains of `depth` tokens are drafted."""
    counts = replay_conversations(trainable, batches, depth)
    return sum(tokens for tokens, _ in counts), sum(passes for _, passes in counts)


def replay_conversations(
    trainable: TrainableDrafter, batches: Iterable[Batch], depth: int
) -> list[tuple[int, int]]:
    """The same for each conversation that takes a pass."""
    counts = []
    for batch in batches:
        passes = replay_passes(batch, trainable.replay(batch, depth))
        for _, grouped in itertools.groupby(passes, key=lambda each: each.conversation):
            emitted = [each.emitted for each in grouped]
            counts.append((sum(emitted), len(emitted)))
    return counts


def _common_prefix_length(chain: list[int], expected: list[int]) -> int:
    for index, token in enumerate(expected):
        if chain[index] != token:
            return index
    return len(expected)
