"""The search for the reading of a drafter's files under which it drafts best.

Each hypothesis names a setting that may be wrong, and its other readings. Log-likelihood ranks
them, since it is far less noisy than acceptance: an aux layer that is off by one may cost only 2%
of the acceptance length.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

from foredraft.doctor.evidence import Evidence, Score
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint, Hypothesis

_MARGIN = 0.01  # nats a token, by which a reading must beat the files' own
_TIE = 0.003  # nats a token that a reading may lose, if the files show that their own is faulty
_MAX_SWEEPS = 4  # over all the settings
_FINALISTS = 3  # readings of a setting that are scored on all the evidence, besides its first
_POOR_ACCEPTANCE_LENGTH = 1.3  # up to this, pairs of settings are tried too
_READINGS_IN_PAIRS = 5  # how many of each setting's first readings those pairs are made from

# For each setting that departs from the files, the description of the reading that is taken.
Choices = Mapping[str, str]
ShowProgress = Callable[[float, str], None]  # takes the share that is done, and a label


class Search:
    """A coordinate descent over a checkpoint's hypotheses, which caches every score."""

    def __init__(self, checkpoint: DrafterCheckpoint, hypotheses: Sequence[Hypothesis]) -> None:
        self._checkpoint = checkpoint
        self._hypotheses = hypotheses
        self._scores: dict[tuple[Evidence, frozenset[tuple[str, str]]], Score] = {}

    def apply(self, choices: Choices) -> DrafterCheckpoint:
        """The checkpoint with the chosen readings in place of its own."""
        checkpoint = self._checkpoint
        for hypothesis in self._hypotheses:
            if hypothesis.setting in choices:
                change = hypothesis.readings[choices[hypothesis.setting]]
                checkpoint = change(checkpoint)
        return checkpoint

    def score(self, choices: Choices, evidence: Evidence) -> Score:
        key = (evidence, frozenset(choices.items()))
        if key not in self._scores:
            self._scores[key] = evidence.score(self.apply(choices))
        return self._scores[key]

    def run(self, evidence: Evidence, show: ShowProgress) -> Choices:
        """The choices that do best on `evidence`. They still have to be `confirmed`."""
        choices = self._descend({}, evidence, show)
        score = self.score(choices, evidence)
        if score.acceptance_length > _POOR_ACCEPTANCE_LENGTH:
            return choices

        # Two grave faults can hide each other, so that mending either alone gains nothing.
        forced = {setting: choices[setting] for setting in choices if self._files_show(setting)}
        starts = [forced | pair for pair in self._pairs_of_readings()]
        if not starts:
            return choices
        show(0.9, "pairs of settings")
        excerpt = evidence.excerpt(prompts=3, answer_tokens=24)
        start = max(starts, key=lambda each: self.score(each, excerpt).mean_log_likelihood)
        from_pair = self._descend(start, evidence, show)
        if self.score(from_pair, evidence).beats(score, _MARGIN):
            return from_pair
        return choices

    def confirmed(self, choices: Choices, held_out: Evidence, all_evidence: Evidence) -> Choices:
        """The choices that also win on prompts that `run` never saw, or that the files force."""
        kept = choices
        for setting in choices:
            if self._files_show(setting):
                continue
            others = without(kept, setting)
            is_likelier = self.score(kept, held_out).beats(self.score(others, held_out), _MARGIN)
            length_with = self.score(kept, all_evidence).acceptance_length
            length_without = self.score(others, all_evidence).acceptance_length
            if not (is_likelier and length_with > length_without):
                kept = others
        return kept

    def _files_show(self, setting: str) -> bool:
        """Whether a fault in this setting was seen in the files, before anything was scored."""
        return setting in self._checkpoint.files.complaints

    def _pairs_of_readings(self) -> list[dict[str, str]]:
        pairs = []
        for first, second in itertools.combinations(self._hypotheses, 2):
            for first_reading in list(first.readings)[:_READINGS_IN_PAIRS]:
                for second_reading in list(second.readings)[:_READINGS_IN_PAIRS]:
                    pairs.append({first.setting: first_reading, second.setting: second_reading})
        return pairs

    def _descend(self, start: Choices, evidence: Evidence, show: ShowProgress) -> Choices:
        """Choose for one setting at a time, starting with the faults that the files show.

        Sweeps repeat until nothing changes, which undoes a choice that only made up for a fault
        in another setting.
        """
        choices = dict(start)
        excerpt = evidence.excerpt(prompts=5, answer_tokens=56)
        hypotheses = sorted(self._hypotheses, key=lambda each: not self._files_show(each.setting))
        for sweep in range(_MAX_SWEEPS):
            before = dict(choices)
            for index, hypothesis in enumerate(hypotheses):
                show((sweep + index / len(hypotheses)) / _MAX_SWEEPS, hypothesis.setting)
                choices.pop(hypothesis.setting, None)
                reading = self._best_reading(hypothesis, choices, evidence, excerpt)
                if reading is not None:
                    choices[hypothesis.setting] = reading
            if choices == before:
                break
        return choices

    def _best_reading(
        self, hypothesis: Hypothesis, others: Choices, evidence: Evidence, excerpt: Evidence
    ) -> str | None:
        """One setting's best reading, given the `others`. None if it is the files' own."""
        scores = {
            reading: self.score({**others, hypothesis.setting: reading}, evidence)
            for reading in self._finalists(hypothesis, others, excerpt)
        }
        if not scores:
            return None
        best = max(scores, key=lambda reading: scores[reading].mean_log_likelihood)
        # The first reading has most reason to be right, so another must clearly beat it.
        first = next(iter(hypothesis.readings))
        if first in scores and not scores[best].beats(scores[first], _MARGIN):
            best = first

        if not hypothesis.possible:  # the files' own reading cannot be right
            return best
        own = self.score(others, evidence)
        if self._files_show(hypothesis.setting):
            wins = scores[best].mean_log_likelihood > own.mean_log_likelihood - _TIE
        else:
            wins = scores[best].beats(own, _MARGIN)
        return best if wins else None

    def _finalists(self, hypothesis: Hypothesis, others: Choices, excerpt: Evidence) -> list[str]:
        """The readings that are worth scoring in full. An excerpt is enough to drop most."""
        means = {
            reading: self.score(
                {**others, hypothesis.setting: reading}, excerpt
            ).mean_log_likelihood
            for reading in hypothesis.readings
        }
        if not means:
            return []
        if self._files_show(hypothesis.setting):
            to_beat = -float("inf")
        else:
            to_beat = self.score(others, excerpt).mean_log_likelihood
        shortlist = sorted(means, key=lambda reading: -means[reading])[:_FINALISTS]
        shortlist.append(next(iter(hypothesis.readings)))
        return [reading for reading in means if reading in shortlist and means[reading] > to_beat]


def without(choices: Choices, setting: str) -> Choices:
    return {other: reading for other, reading in choices.items() if other != setting}
