"""Acceptance length from stored features, without running the target."""

import torch

from foredraft.data.features import FeatureStore
from foredraft.methods.interface import Student

_ROWS = 2048


def replay_acceptance(
    student: Student, store: FeatureStore, depth: int, device: torch.device
) -> float:
    """What greedy decoding of the stored prompts would give with a chain of `depth` guesses."""
    tokens = passes = 0
    for group in store.groups(_ROWS):
        chains = student.replay(store.pack(group, device), depth).T.tolist()
        for conversation in group:
            answer, pending = conversation.answer, 0
            while pending < len(answer) - 1:
                ahead = answer[pending + 1 : pending + 1 + depth]
                right = [
                    guess == token for guess, token in zip(chains[pending], ahead, strict=False)
                ]
                pending += 1 + [*right, False].index(False)
                passes += 1
            tokens += len(answer) - 1
            chains = chains[len(answer) :]
    return tokens / passes
