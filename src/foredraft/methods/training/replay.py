"""Acceptance length from features, without running the target."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from foredraft.methods.base import TrainableDrafter
from foredraft.nn.batch import Batch


class Pass(NamedTuple):
    position: int  # of the pending token
    proposed: int
    accepted: int
    emitted: int


def replay_passes(batch: Batch, guesses: Tensor) -> Iterator[Pass]:
    """Those of decoding these answers greedily. `guesses` [depth, scored rows] are the chains."""
    chains, text = guesses.T.tolist(), batch.next_tokens[batch.scored].tolist()
    starts = (batch.offsets[batch.scored] == 0).nonzero()[:, 0].tolist()
    positions = (batch.positions[batch.scored] + 1).tolist()
    for pending, end in zip(starts, [*starts[1:], len(text)], strict=True):
        while pending < end - 1:
            ahead = text[pending + 1 : min(end, pending + 1 + len(guesses))]
            right = [a == b for a, b in zip(chains[pending], ahead, strict=False)]
            accepted = [*right, False].index(False)
            yield Pass(
                positions[pending], len(ahead), accepted, min(accepted + 1, end - 1 - pending)
            )
            pending += accepted + 1


def replay_acceptance(
    trainable: TrainableDrafter, batches: Iterable[Batch], depth: int
) -> tuple[int, int]:
    """Tokens and passes, with a chain of `depth` guesses."""
    passes = [p for batch in batches for p in replay_passes(batch, trainable.replay(batch, depth))]
    return sum(each.emitted for each in passes), len(passes)
