"""The search among a drafter's possible readings. Likelihood ranks them, since it is far less noisy
than acceptance: a tap that is off by one layer may cost only 2% of that.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

from foredraft.doctor.evidence import Evidence, Score
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint, Hypothesis

_MARGIN = 0.01  # nats a token, by which a reading must beat the files' own
_TIE = 0.003
_SWEEPS = 4
_FINALISTS = 3
_POOR = 1.3  # an acceptance length
_PAIRED = 5  # of each setting's first readings

Choices = Mapping[str, str]  # the reading taken for each setting that departs from the files


class Search:
    def __init__(self, checkpoint: DrafterCheckpoint, hypotheses: Sequence[Hypothesis]) -> None:
        self._checkpoint, self._hypotheses = checkpoint, hypotheses
        self._scores: dict[tuple[int, frozenset[tuple[str, str]]], tuple[Score, Evidence]] = {}

    def read(self, choices: Choices) -> DrafterCheckpoint:
        checkpoint = self._checkpoint
        for hypothesis in (
            hypothesis for hypothesis in self._hypotheses if hypothesis.setting in choices
        ):
            checkpoint = hypothesis.readings[choices[hypothesis.setting]](checkpoint)
        return checkpoint

    def score(self, choices: Choices, evidence: Evidence) -> Score:
        if (key := (id(evidence), frozenset(choices.items()))) not in self._scores:
            self._scores[key] = evidence.score(self.read(choices)), evidence  # kept, for its id
        return self._scores[key][0]

    def run(self, evidence: Evidence, show: Callable[[float, str], None]) -> Choices:
        choices = self._descend({}, evidence, show)
        own = self.score(choices, evidence)
        if own.acceptance_length > _POOR:
            return choices
        # Two grave faults can hide each other, so that mending either alone gains nothing.
        peek, shown = evidence.glimpse(prompts=3, tokens=24), self._checkpoint.files.complaints
        forced = {setting: text for setting, text in choices.items() if setting in shown}
        pairs = [
            forced | {a.setting: first, b.setting: second}
            for a, b in itertools.combinations(self._hypotheses, 2)
            for first, second in itertools.product([*a.readings][:_PAIRED], [*b.readings][:_PAIRED])
        ]
        if not pairs:
            return choices
        show(0.9, "pairs of settings")
        other = self._descend(max(pairs, key=lambda c: self.score(c, peek).mean), evidence, show)
        return other if self.score(other, evidence).beats(own, _MARGIN) else choices

    def _descend(
        self, start: Choices, evidence: Evidence, show: Callable[[float, str], None]
    ) -> Choices:
        """One setting at a time until none changes, which undoes what another fault forced."""
        choices, glimpse = dict(start), evidence.glimpse(prompts=5, tokens=56)
        shown = self._checkpoint.files.complaints
        hypotheses = sorted(
            self._hypotheses, key=lambda hypothesis: hypothesis.setting not in shown
        )
        for sweep in range(_SWEEPS):
            before = dict(choices)
            for at, hypothesis in enumerate(hypotheses):
                show((sweep + at / len(hypotheses)) / _SWEEPS, hypothesis.setting)
                choices.pop(hypothesis.setting, None)
                choices |= self._best(hypothesis, choices, evidence, glimpse)
            if choices == before:
                break
        return choices

    def confirmed(self, choices: Choices, unseen: Evidence, everything: Evidence) -> Choices:
        """Those that also hold on prompts that the search never saw, or that the files force."""
        kept = dict(choices)
        for setting in choices:
            without = {key: text for key, text in kept.items() if key != setting}
            if setting in self._checkpoint.files.complaints:
                continue
            likelier = self.score(kept, unseen).beats(self.score(without, unseen), _MARGIN)
            ours, theirs = (self.score(c, everything).acceptance_length for c in (kept, without))
            if not (likelier and ours > theirs):
                kept = without
        return kept

    def _best(
        self, hypothesis: Hypothesis, others: Choices, evidence: Evidence, glimpse: Evidence
    ) -> Choices:
        def score(text: str, on: Evidence) -> Score:
            return self.score({**others, hypothesis.setting: text}, on)

        shown = hypothesis.setting in self._checkpoint.files.complaints
        # A glimpse is enough to drop most readings.
        least = (
            self.score(others, glimpse).mean if hypothesis.readings and not shown else -float("inf")
        )
        ranked = sorted(hypothesis.readings, key=lambda text: -score(text, glimpse).mean)[
            :_FINALISTS
        ]
        ranked += [*hypothesis.readings][:1]
        finalists = [
            t for t in hypothesis.readings if t in ranked and score(t, glimpse).mean > least
        ]
        if not finalists:
            return {}
        # The first reading has most reason to be right, so another must clearly beat it.
        best, first = (
            max(finalists, key=lambda t: score(t, evidence).mean),
            next(iter(hypothesis.readings)),
        )
        if first in finalists and not score(best, evidence).beats(score(first, evidence), _MARGIN):
            best = first
        top = score(best, evidence).mean
        own = self.score(others, evidence)
        wins = top > own.mean - _TIE if shown else score(best, evidence).beats(own, _MARGIN)
        return {hypothesis.setting: best} if wins or not hypothesis.possible else {}
