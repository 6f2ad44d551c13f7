"""The target's answers with their hidden states, and how well a drafter predicts them.

The target runs once. Each reading of the drafter's files is then scored on the captured states.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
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

_CHAIN_DEPTH = 3
_BATCH_SIZE = 32  # requests that the target answers at once
_CHUNK_TOKENS = 128  # tokens whose logits are in memory at once
# The lowest log-probability that a token counts as. One outside the draft vocabulary gets it too.
_MIN_LOG_PROB = -12.0
# Neighbouring tokens are not independent, so this many count as one sample in `Score.beats`.
_TOKENS_PER_SAMPLE = 8
_STANDARD_ERRORS = 3  # a gain of fewer than these may be noise


@dataclass(frozen=True)
class Score:
    """How well one reading of a drafter predicts the target's answers."""

    log_likelihoods: Tensor  # [scored tokens]: of the true tokens, averaged over a chain's depths
    passes: list[Pass]  # the target passes that greedy decoding with a chain would make

    @property
    def acceptance_length(self) -> float:
        return sum(each.emitted for each in self.passes) / max(1, len(self.passes))

    @property
    def mean_log_likelihood(self) -> float:
        return float(self.log_likelihoods.mean())

    def beats(self, other: "Score", margin: float) -> bool:
        """Whether its log-likelihood is higher by `margin` nats a token, and by more than noise."""
        differences = self.log_likelihoods - other.log_likelihoods
        gains = torch.stack([run.mean() for run in differences.split(_TOKENS_PER_SAMPLE)])
        if len(gains) <= 2:  # too few to estimate the noise
            return False
        noise = _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5
        return bool(gains.mean() > max(margin, noise))


@dataclass(frozen=True, eq=False)
class Evidence:
    """The target's answers to some prompts, with its hidden states at each of `aux_layers`."""

    target: Target
    aux_layers: tuple[int, ...]
    samples: Sequence[Sample]

    @classmethod
    def capture(cls, target: Target, requests: list[Request], aux_layers: tuple[int, ...]) -> Self:
        """Decode `requests` with the target alone. Answers of a single token are left out."""
        for request in requests:
            request.hidden_states = []  # asks the engine core to keep the hidden states
        core = EngineCore.without_drafter(target, _BATCH_SIZE, aux_layers=aux_layers)
        with closing(core):
            run_to_completion(core, requests)

        samples = []
        for request in requests:
            if len(request.new_tokens) <= 1:
                continue
            hidden_states = HiddenStates.join(request.hidden_states or [])
            request.hidden_states = None  # frees the parts that were joined
            is_answer = [index >= request.prompt_length for index in range(len(request.tokens))]
            samples.append(Sample(Conversation(0, request.tokens, is_answer), hidden_states))
        return cls(target, aux_layers, samples)

    def halves(self) -> tuple[Self, Self]:
        """The even prompts, and the odd ones."""
        return replace(self, samples=self.samples[0::2]), replace(self, samples=self.samples[1::2])

    def excerpt(self, prompts: int, answer_tokens: int) -> Self:
        """The first `prompts`, with their answers cut short, which are quick to score."""
        samples = []
        for sample in self.samples[:prompts]:
            whole = sample.conversation
            prompt_length = whole.mask.index(True)
            end = min(len(whole.tokens), prompt_length + answer_tokens)
            short = Conversation(0, whole.tokens[:end], whole.mask[:end])
            samples.append(Sample(short, sample.features[: end - 1]))
        return replace(self, samples=samples)

    @torch.no_grad()
    def score(self, checkpoint: DrafterCheckpoint) -> Score:
        """Draft a chain from every answer token, along the true text."""
        trainable = checkpoint.trainable(self.target, checkpoint.objective())
        depth = min(_CHAIN_DEPTH, trainable.max_depth or _CHAIN_DEPTH)
        samples = [self._with_aux_layers(sample, checkpoint.aux_layers) for sample in self.samples]
        batch = pack(samples, self.target.kernels.device)
        teacher_indices, in_answer = batch.teachers(batch.scored, depth)  # [depth, scored tokens]
        labels = trainable.columns(batch.next_tokens[teacher_indices])

        log_prob_chunks = []
        draft_token_chunks = []
        logit_chunks = trainable.logits(trainable.model, batch, depth, _CHUNK_TOKENS)
        label_chunks = labels.split(_CHUNK_TOKENS, dim=1)
        for logits, chunk_labels in zip(logit_chunks, label_chunks, strict=True):
            log_prob_chunks.append(_label_log_probs(logits, chunk_labels).cpu())
            draft_token_chunks.append(trainable.vocabulary[logits.argmax(2)])

        log_likelihoods = (torch.cat(log_prob_chunks, dim=1) * in_answer).mean(0)
        passes = replay_passes(batch, torch.cat(draft_token_chunks, dim=1))
        return Score(log_likelihoods, list(passes))

    def _with_aux_layers(self, sample: Sample, aux_layers: tuple[int, ...]) -> Sample:
        """The sample with the aux hidden states of only some of the captured layers."""
        width = self.target.spec.shape.width
        by_layer = sample.features.aux_states.unflatten(1, (len(self.aux_layers), width))
        indices = [self.aux_layers.index(layer) for layer in aux_layers]
        aux_states = by_layer[:, indices].flatten(1)
        return Sample(sample.conversation, HiddenStates(aux_states, sample.features.final))


def _label_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """[depth, T], from `logits` [depth, T, Vd]. A label of -1 is outside the draft vocabulary."""
    label_logits = logits.gather(2, labels.clamp(min=0)[..., None])[..., 0]
    log_probs = (label_logits - logits.logsumexp(2)).where(labels >= 0, _MIN_LOG_PROB)
    return log_probs.nan_to_num(_MIN_LOG_PROB).clamp(min=_MIN_LOG_PROB)
