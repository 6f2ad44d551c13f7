"""The target's answers with their features, captured once, and how well a drafter guesses them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.engine.core import EngineCore, run_to_completion
from foredraft.engine.request import Request
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.training.replay import Pass, replay_passes
from foredraft.targets.interface import Target

DEPTH = 3
_FLOOR = -12.0  # nats, for a token that the drafter cannot guess
_RUN = 8  # neighbouring rows are not independent, so they count as one
_BATCH = 32


@dataclass(frozen=True)
class Score:
    likelihood: Tensor  # [scored rows]: of the true tokens, in nats, over a chain's depths
    passes: list[Pass]

    @property
    def acceptance_length(self) -> float:
        return sum(each.emitted for each in self.passes) / max(1, len(self.passes))

    @property
    def mean(self) -> float:
        return float(self.likelihood.mean())

    def beats(self, other: "Score", margin: float) -> bool:
        """By the margin, and by more than luck."""
        gains = torch.stack(
            [run.mean() for run in (self.likelihood - other.likelihood).split(_RUN)]
        )
        luck = 3 * gains.std() / len(gains) ** 0.5 if len(gains) > 2 else torch.inf
        return bool(gains.mean() > max(margin, luck))


@dataclass(frozen=True)
class Evidence:
    target: Target
    aux_layers: tuple[int, ...]
    samples: Sequence[Sample]

    @classmethod
    def capture(cls, target: Target, requests: list[Request], aux_layers: tuple[int, ...]) -> Self:
        for request in requests:
            request.hidden_states = []
        with closing(EngineCore.without_drafter(target, _BATCH, aux_layers=aux_layers)) as core:
            run_to_completion(core, requests)
        samples = []
        for request in (request for request in requests if len(request.new_tokens) > 1):
            mask = [at >= request.prompt_length for at in range(len(request.tokens))]
            features, request.hidden_states = HiddenStates.join(request.hidden_states or []), None
            samples.append(Sample(Conversation(0, request.tokens, mask), features))
        return cls(target, aux_layers, samples)

    def part(self, which: slice) -> Self:
        return type(self)(self.target, self.aux_layers, self.samples[which])

    def glimpse(self, prompts: int, tokens: int) -> Self:
        """The first answer tokens of the first prompts."""
        samples = []
        for each in self.samples[:prompts]:
            text = each.conversation
            end = min(len(text.tokens), text.mask.index(True) + tokens)
            short = Conversation(0, text.tokens[:end], text.mask[:end])
            samples.append(Sample(short, each.features[: end - 1]))
        return type(self)(self.target, self.aux_layers, samples)

    @torch.no_grad()
    def score(self, checkpoint: DrafterCheckpoint) -> Score:
        trainable, device = (
            checkpoint.trainable(self.target, checkpoint.objective()),
            self.target.kernels.device,
        )
        depth = min(DEPTH, trainable.max_depth or DEPTH)
        batch = pack(
            [self._with_aux_layers(each, checkpoint.aux_layers) for each in self.samples], device
        )
        later, valid = batch.teachers(batch.scored, depth)
        labels = trainable.columns(batch.next_tokens[later]).split(128, dim=1)
        found, guesses = [], []
        for logits, label in zip(
            trainable.logits(trainable.model, batch, depth, 128), labels, strict=True
        ):
            right = logits.gather(2, label.clamp(min=0)[..., None])[..., 0] - logits.logsumexp(2)
            found.append(right.where(label >= 0, _FLOOR).nan_to_num(_FLOOR).clamp(min=_FLOOR).cpu())
            guesses.append(trainable.vocabulary[logits.argmax(2)])
        likelihood = (torch.cat(found, dim=1) * valid).mean(0)
        return Score(likelihood, list(replay_passes(batch, torch.cat(guesses, dim=1))))

    def _with_aux_layers(self, sample: Sample, aux_layers: tuple[int, ...]) -> Sample:
        planes = sample.features.aux_states.unflatten(
            1, (len(self.aux_layers), self.target.spec.shape.width)
        )
        picked = planes[:, [self.aux_layers.index(tap) for tap in aux_layers]].flatten(1)
        return Sample(sample.conversation, HiddenStates(picked, sample.features.final))
