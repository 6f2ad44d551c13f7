"""Acceptance length from features, without running the target."""

from collections.abc import Iterable

from foredraft.core.batch import Batch
from foredraft.methods.interface import Student


def replay_acceptance(student: Student, batches: Iterable[Batch], depth: int) -> tuple[int, int]:
    """The tokens and passes of decoding these answers greedily, with a chain of `depth` guesses."""
    tokens = passes = 0
    for batch in batches:
        chains = student.replay(batch, depth).T.tolist()
        text = batch.next_tokens[batch.scored].tolist()
        starts = (batch.offsets[batch.scored] == 0).nonzero()[:, 0].tolist()
        for pending, end in zip(starts, [*starts[1:], len(text)], strict=True):
            tokens += end - pending - 1
            while pending < end - 1:
                ahead = text[pending + 1 : min(end, pending + 1 + depth)]
                right = [a == b for a, b in zip(chains[pending], ahead, strict=False)]
                pending += 1 + [*right, False].index(False)
                passes += 1
    return tokens, passes
