"""The check that admits a tier: a few tokens and a small tree, against the stock forward."""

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

# An error is measured against the spread of its row of logits. It may be this many times the
# largest that made-up rounding errors cause in the stock model, or else the floor.
_MARGIN, _FLOOR = 3.0, 1e-4
_PROMPT = 6


class Probe:
    """Holds the stock model's logits, and not the model."""

    def __init__(self, hf_model: HFModel) -> None:
        # In 16 bits, rounding can send one token to another expert. A fault shows on any tokens.
        coarse = hf_model.kernels.dtype != torch.float32 or hf_model.config.quantised
        self._trials = [_Trial(hf_model, seed) for seed in range(2 if coarse else 1)]

    def check(self, target: Target) -> None:
        for trial in self._trials[:-1]:
            with suppress(UnsupportedModel):
                return trial.check(target)
        return self._trials[-1].check(target)


class _Trial:
    def __init__(self, hf_model: HFModel, seed: int) -> None:
        size = hf_model.spec.vocabulary
        # Special tokens sit at either end of a vocabulary.
        pool = range(size // 8, size // 2 + 2)
        rng = random.Random(seed)
        self._text, self._other = rng.choices(pool, k=_PROMPT + 4), rng.choices(pool, k=4)
        wrong = [next(t for t in pool if t != self._text[_PROMPT + 2]), *rng.choices(pool, k=1)]
        self._wrong = self._text[: _PROMPT + 2] + wrong
        self._expected: dict[tuple[int, ...], Tensor] = {}
        noise: list[float] = []
        drift = []
        for text in (self._text, self._wrong, self._other):
            logits = hf_model.own_logits(text).float().cpu()
            with _rounding_errors(hf_model):
                noise += map(_error, hf_model.own_logits(text).float().cpu(), logits)
            for index, row in enumerate(logits):
                drift.append(_error(row, self._expected.setdefault(tuple(text[: index + 1]), row)))
        if not all(map(math.isfinite, noise)):
            raise UnsupportedModel("its logits are not finite in this --dtype")
        self._tolerance = max(_FLOOR, _MARGIN * max(noise))
        if max(drift) > self._tolerance:
            raise UnsupportedModel("later tokens change its earlier logits, so it is not causal")

    def check(self, target: Target) -> None:
        """Two slots, a prompt in two chunks, a tree that is half accepted, and what follows."""
        text, other, wrong, at = self._text, self._other, self._wrong, _PROMPT

        def run(stage: str, starts: list[list[int]], layout: Layout) -> None:
            final = target.forward([start[-1] for start in starts], layout, ()).final
            for start, row in zip(starts, target.logits(final).float().cpu(), strict=True):
                if not _error(row, self._expected[tuple(start)]) <= self._tolerance:
                    raise UnsupportedModel(f"its logits {stage} differ from transformers' own")

        def starts(tokens: list[int], first: int, last: int) -> list[list[int]]:
            return [tokens[:length] for length in range(first + 1, last + 1)]

        try:
            both = causal_layout(0, 0, 3) + causal_layout(1, 0, 3)
            run("on a prompt", starts(text, 0, 3) + starts(other, 0, 3), both)
            both = causal_layout(0, 3, at - 3) + causal_layout(1, 3, 1)
            run("on a prompt", [*starts(text, 3, at), other], both)

            nodes, parents, path = starts(wrong, at, at + 4), [-1, 0, 1, 2], [0, 1]
            if target.branches:  # the accepted node comes last, so that it must be moved
                nodes, parents, path = [*nodes, text[: at + 3]], [*parents, 1], [0, 1, 4]
            run("on guesses", nodes, Tree([node[-1] for node in nodes], parents).layout(0, at))
            target.commit([(0, at, path)])
            for length in range(at + len(path), len(text)):
                run("after a rejected guess", [text[: length + 1]], causal_layout(0, length, 1))
        finally:
            target.reset(0)
            target.reset(1)


def _error(ours: Tensor, theirs: Tensor) -> float:
    live = (theirs > -1e30).nonzero()[:, 0]  # some models mask tokens, or drop padded ones
    return float((ours[live] - theirs[live]).std() / theirs[live].std().clamp(min=1e-20))


@contextmanager
def _rounding_errors(hf_model: HFModel) -> Iterator[None]:
    """Disturb each layer's output about as much as another order of summation would."""
    dtype = hf_model.kernels.dtype
    # A quantised model may round its activations too. Long fp32 sums drift by many last places.
    coarse = torch.bfloat16 if hf_model.config.quantised else dtype
    size = torch.finfo(coarse).eps * (8 if coarse == torch.float32 else 0.5)
    generator = torch.Generator().manual_seed(0)

    def disturb(_: object, __: object, out: Any) -> None:
        state = out if isinstance(out, Tensor) else out[0]
        factors = 1 + size * torch.randn(state.shape, generator=generator)
        state.copy_(state * factors.to(state.device))

    with ExitStack() as hooks:
        for layer in hf_model.parts.layers:
            hooks.enter_context(layer.register_forward_hook(disturb))
        yield
