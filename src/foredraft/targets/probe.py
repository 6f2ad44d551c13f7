"""The check that admits a tier: its logits on a few tokens and a small tree, against transformers'.

An error is measured relative to the standard deviation of the token's logits. The tolerance comes
from the model itself: it is a multiple of the error that rounding-sized noise causes in it.
"""

import math
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from foredraft.core.layout import Layout, causal_layout
from foredraft.core.tree import Tree
from foredraft.targets.hf.model import HFModel
from foredraft.targets.interface import Target, UnsupportedModel

_NOISE_MARGIN = 3.0  # the tolerance, in units of the largest error that the noise causes
_MIN_TOLERANCE = 1e-4  # for a model whose logits the noise hardly moves
_MASKED_LOGIT = -1e30  # models give a logit below this to a token that they never produce

_PROMPT_LENGTH = 6
_FIRST_CHUNK = 3  # tokens in the first chunk of each prompt's prefill


class Probe:
    """Checks targets against an HF model. It keeps that model's logits, and not the model."""

    def __init__(self, hf_model: HFModel) -> None:
        # In 16 bits, rounding can send one token to another expert, so a target gets a second try
        # on other tokens. A real fault shows on any tokens.
        low_precision = (
            hf_model.kernels.dtype != torch.float32 or hf_model.config.rounds_activations
        )
        num_trials = 2 if low_precision else 1
        self._trials = [_Trial(hf_model, seed) for seed in range(num_trials)]

    def check(self, target: Target) -> None:
        """Raise `UnsupportedModel` unless the target passes one of the trials."""
        for trial in self._trials[:-1]:
            with suppress(UnsupportedModel):
                trial.check(target)
                return
        self._trials[-1].check(target)


class _Trial:
    """Three random texts, the HF model's logits after each prefix of them, and a tolerance."""

    def __init__(self, hf_model: HFModel, seed: int) -> None:
        vocabulary = hf_model.spec.vocabulary
        # Special tokens sit at either end of a vocabulary.
        ordinary_tokens = range(vocabulary // 8, vocabulary // 2 + 2)
        rng = random.Random(seed)
        self._text = rng.choices(
            ordinary_tokens, k=_PROMPT_LENGTH + 4
        )  # slot 0's prompt and answer
        self._other_prompt = rng.choices(ordinary_tokens, k=_FIRST_CHUNK + 1)  # slot 1's
        # The draft has the root and one right token after the prompt, and then two wrong ones.
        first_miss = _PROMPT_LENGTH + 2
        wrong_token = next(token for token in ordinary_tokens if token != self._text[first_miss])
        self._draft = [*self._text[:first_miss], wrong_token, *rng.choices(ordinary_tokens, k=1)]

        self._expected: dict[tuple[int, ...], Tensor] = {}  # prefix -> the logits [V] after it
        noise_errors: list[float] = []
        causality_errors: list[float] = []
        for text in (self._text, self._draft, self._other_prompt):
            logits = hf_model.reference_logits(text).float().cpu()
            with _rounding_noise(hf_model):
                noisy_logits = hf_model.reference_logits(text).float().cpu()
            for index, token_logits in enumerate(logits):
                noise_errors.append(_relative_error(noisy_logits[index], token_logits))
                # A prefix that two texts share must have the same logits in both.
                first_seen = self._expected.setdefault(tuple(text[: index + 1]), token_logits)
                causality_errors.append(_relative_error(token_logits, first_seen))
        if not all(map(math.isfinite, noise_errors)):
            raise UnsupportedModel("its logits are not finite in this --dtype")
        self._tolerance = max(_MIN_TOLERANCE, _NOISE_MARGIN * max(noise_errors))
        if max(causality_errors) > self._tolerance:
            raise UnsupportedModel("later tokens change its earlier logits, so it is not causal")

    def check(self, target: Target) -> None:
        """Prefill two slots, verify a half-right draft in the first, and decode on from there."""
        try:
            self._check_prefill(target)
            num_accepted = self._check_verification(target)
            for position in range(_PROMPT_LENGTH + num_accepted, len(self._text)):
                prefix = self._text[: position + 1]
                layout = causal_layout(0, position, 1)
                self._check_pass(target, [prefix], layout, "after a rejected draft token")
        finally:
            target.reset(0)
            target.reset(1)

    def _check_prefill(self, target: Target) -> None:
        """Both prompts in one batch, each in two chunks."""
        chunk = _FIRST_CHUNK
        prefixes = _prefixes(self._text, 0, chunk) + _prefixes(self._other_prompt, 0, chunk)
        layout = causal_layout(0, 0, chunk) + causal_layout(1, 0, chunk)
        self._check_pass(target, prefixes, layout, "on a prompt")

        prefixes = [*_prefixes(self._text, chunk, _PROMPT_LENGTH), self._other_prompt]
        layout = causal_layout(0, chunk, _PROMPT_LENGTH - chunk) + causal_layout(1, chunk, 1)
        self._check_pass(target, prefixes, layout, "on a prompt")

    def _check_verification(self, target: Target) -> int:
        """Run the draft as a tree and commit its right nodes. Returns how many those are."""
        nodes = _prefixes(self._draft, _PROMPT_LENGTH, len(self._draft))
        parents = [-1, 0, 1, 2]
        accepted = [0, 1]
        if target.branches:
            # The right token is a sibling of the first wrong one. It comes last, so that the
            # commit has to move its keys and values.
            nodes.append(self._text[: _PROMPT_LENGTH + 3])
            parents.append(1)
            accepted.append(len(nodes) - 1)
        tree = Tree([prefix[-1] for prefix in nodes], parents)
        self._check_pass(target, nodes, tree.layout(0, _PROMPT_LENGTH), "on draft tokens")
        target.commit([(0, _PROMPT_LENGTH, accepted)])
        return len(accepted)

    def _check_pass(
        self, target: Target, prefixes: list[list[int]], layout: Layout, stage: str
    ) -> None:
        """Run the last token of each prefix in one pass, and compare the logits."""
        tokens = [prefix[-1] for prefix in prefixes]
        final = target.forward(tokens, layout, ()).final
        logits = target.logits(final).float().cpu()
        for prefix, token_logits in zip(prefixes, logits, strict=True):
            error = _relative_error(token_logits, self._expected[tuple(prefix)])
            if math.isnan(error) or error > self._tolerance:
                raise UnsupportedModel(f"its logits {stage} differ from transformers' own")


def _prefixes(tokens: list[int], start: int, stop: int) -> list[list[int]]:
    """For each position in [start, stop), the tokens up to and including it."""
    return [tokens[: position + 1] for position in range(start, stop)]


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """The standard deviation of the difference of two [V] logits, over that of `expected`."""
    # Some models mask tokens. Others drop the padded ones, so that `expected` is the shorter.
    live = (expected > _MASKED_LOGIT).nonzero()[:, 0]
    spread = expected[live].std().clamp(min=1e-20)
    return float((logits[live] - expected[live]).std() / spread)


@contextmanager
def _rounding_noise(hf_model: HFModel) -> Iterator[None]:
    """Disturb each layer's output about as much as another order of summation would."""
    dtype = torch.bfloat16 if hf_model.config.rounds_activations else hf_model.kernels.dtype
    # Long fp32 sums drift by many units in the last place.
    ulps = 8 if dtype == torch.float32 else 0.5
    relative_size = torch.finfo(dtype).eps * ulps
    generator = torch.Generator().manual_seed(0)

    def disturb(_module: object, _inputs: object, output: Any) -> None:
        states = output if isinstance(output, Tensor) else output[0]
        factors = 1 + relative_size * torch.randn(states.shape, generator=generator)
        states.copy_(states * factors.to(states.device))

    with ExitStack() as hooks:
        for layer in hf_model.parts.layers:
            hooks.enter_context(layer.register_forward_hook(disturb))
        yield
