"""The silent faults that several methods share, each as readings to try."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foredraft.methods.checkpoint.aux_layers import aux_layers_fit
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint, Hypothesis
from foredraft.methods.checkpoint.saved_rope import stated_bases
from foredraft.methods.training.vocabulary import ids_fit
from foredraft.nn.rope import Rope
from foredraft.targets.interface import EmbeddingAndHead

_USUAL_BASES = (1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)


def setting(**values: Any) -> Callable[[DrafterCheckpoint], DrafterCheckpoint]:
    return lambda checkpoint: checkpoint.changed(**values)


def flag(checkpoint: DrafterCheckpoint, name: str) -> Hypothesis:
    other = not getattr(checkpoint.config, name)
    return Hypothesis(name, {f"{name} is {str(other).lower()}": setting(**{name: other})})


def shared_hypotheses(
    checkpoint: DrafterCheckpoint, target: EmbeddingAndHead, listed: Iterable[Iterable[int]]
) -> list[Hypothesis]:
    """`listed` are other lists of taps that the files or the engines suggest."""
    hypotheses = [
        _aux_layers(checkpoint, listed),
        _tap_order(checkpoint),
        rope_hypothesis(checkpoint),
    ]
    return [*hypotheses, vocabulary_hypothesis(checkpoint), _embedding(checkpoint, target)]


def rope_hypothesis(checkpoint: DrafterCheckpoint) -> Hypothesis:
    """Base and scaling are tried together, since a wrong one can partly make up for the other."""
    own, source = checkpoint.config.rope, checkpoint.source
    kinds = {
        "scaled as now": own,
        "unscaled": Rope(),
        "as the target's, unscaled": source.spec.rope,
    }
    with suppress(ValueError, TypeError):  # the target's may be of a kind that we lack
        kinds["scaled as the target's"] = Rope.from_config(source.config.text.to_dict())
    stated = [rope.rope_theta for rope in stated_bases(checkpoint.files)]
    texts = {own: ""}
    for base in (source.spec.rope.rope_theta, own.rope_theta, *stated, *_USUAL_BASES):
        for text, kind in [*kinds.items()][1:] + [*kinds.items()][:1]:
            rope = kind.model_copy(update={"rope_theta": float(base)})
            texts.setdefault(rope, f"its RoPE has the base {float(base):.0f}, {text}")
    return Hypothesis("rope", {text: setting(rope=rope) for rope, text in texts.items() if text})


def vocabulary_hypothesis(checkpoint: DrafterCheckpoint) -> Hypothesis:
    stored, spec = checkpoint.files.stored, checkpoint.source.spec
    rows, maps = torch.arange(len(checkpoint.vocabulary)), dict[str, Tensor]()
    own = False
    if "d2t" in stored and stored["d2t"].shape == rows.shape:
        d2t = stored["d2t"].read()
        if d2t.is_floating_point():
            maps["d2t holds offsets as floats"] = d2t.long() + rows
        else:
            own = ids_fit(d2t + rows, spec)
        maps["d2t holds ids, not offsets"] = d2t.long()
        maps["d2t had the row numbers taken off twice"] = d2t.long() + 2 * rows
    if "t2d" in stored:
        maps["t2d gives the head's rows"] = stored["t2d"].read().flatten().nonzero()[:, 0]
    readings = {
        text: partial(replace, vocabulary=ids)
        for text, ids in maps.items()
        if len(ids) == len(rows) and ids_fit(ids, spec) and not ids.equal(checkpoint.vocabulary)
    }
    return Hypothesis("d2t", readings, own or len(rows) == spec.vocabulary)


def _aux_layers(checkpoint: DrafterCheckpoint, listed: Iterable[Iterable[int]]) -> Hypothesis:
    own, made = checkpoint.aux_layers, checkpoint.files.raw.get("foredraft") or {}
    lists = [tuple(aux_layers) for aux_layers in (made.get("taps", ()), *listed)]
    lists += [tuple(tap + shift for tap in own) for shift in (1, -1, 2, -2)]
    for index, shift in itertools.product(range(len(own)), (1, -1)):
        lists.append(tuple(tap + shift * (at == index) for at, tap in enumerate(own)))
    layers = checkpoint.source.spec.layers
    fitting = (t for t in lists if t != own and len(t) == len(own) and aux_layers_fit(t, layers))
    return Hypothesis(
        "taps",
        {f"the taps are {list(aux_layers)}": setting(taps=aux_layers) for aux_layers in fitting},
    )


def _tap_order(checkpoint: DrafterCheckpoint) -> Hypothesis:
    """Engines join taps from shallow to deep, so another order must be mended in the weights."""
    count = len(checkpoint.aux_layers)
    own = tuple(range(count))
    orders = [own[::-1], own[1:] + own[:1], own[-1:] + own[:-1]]
    for a, b in itertools.combinations(own, 2):
        orders.append(tuple({a: b, b: a}.get(at, at) for at in own))

    def reordered(
        order: tuple[int, ...], norms: bool, each: DrafterCheckpoint
    ) -> DrafterCheckpoint:
        def blocks(tensor: Tensor) -> Tensor:
            return torch.cat([tensor.chunk(count, -1)[at] for at in order], -1)

        stored = dict(each.stored)
        for name in stored.keys() & {"fc.weight", "input_norm.weight" * norms}:
            stored[name] = stored[name].derived(blocks)
        if norms and "fc_norm.0.weight" in stored:
            moved = enumerate(each.stored[f"fc_norm.{at}.weight"] for at in order)
            stored |= {f"fc_norm.{at}.weight": tensor for at, tensor in moved}
        return replace(each, stored=stored)

    readings = {}
    for order in (order for order in dict.fromkeys(orders) if order != own):
        text = f"from shallow to deep, the taps belong to blocks {list(order)} of fc"
        readings[text] = partial(reordered, order, True)
        if checkpoint.stored.keys() & {"fc_norm.0.weight", "input_norm.weight"}:
            readings[f"{text}, but not of its norms"] = partial(reordered, order, False)
    return Hypothesis("tap_order", readings)


def _embedding(checkpoint: DrafterCheckpoint, target: EmbeddingAndHead) -> Hypothesis:
    fits = checkpoint.config.shape.width == target.spec.end_widths[0]
    if not fits or checkpoint.embedding_scale(target) == 1:
        return Hypothesis("embedding", {})
    return Hypothesis(
        "embedding", {"it reads the target's raw embedding": setting(own_embedding=False)}
    )
