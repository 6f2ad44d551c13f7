"""The hypotheses for `doctor` that several methods share.

Each is a setting that lowers acceptance without any error if it is wrong, and other values to try.
"""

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

_COMMON_ROPE_BASES = (1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)


def setting(**values: Any) -> Callable[[DrafterCheckpoint], DrafterCheckpoint]:
    """A reading that sets these fields of a checkpoint's config."""
    return lambda checkpoint: checkpoint.changed(**values)


def flag(checkpoint: DrafterCheckpoint, name: str) -> Hypothesis:
    """The hypothesis that a boolean field of the config should have the other value."""
    flipped = not getattr(checkpoint.config, name)
    description = f"{name} is {str(flipped).lower()}"
    return Hypothesis(name, {description: setting(**{name: flipped})})


def shared_hypotheses(
    checkpoint: DrafterCheckpoint, target: EmbeddingAndHead, listed: Iterable[Iterable[int]]
) -> list[Hypothesis]:
    """Those for any drafter that reads aux hidden states.

    `listed` are other lists of aux layers that the files or the engines suggest.
    """
    return [
        _aux_layers_hypothesis(checkpoint, listed),
        _aux_order_hypothesis(checkpoint),
        rope_hypothesis(checkpoint),
        vocabulary_hypothesis(checkpoint),
        _embedding_hypothesis(checkpoint, target),
    ]


def rope_hypothesis(checkpoint: DrafterCheckpoint) -> Hypothesis:
    """The hypothesis that the drafter was trained with another RoPE.

    Bases and scalings are tried in pairs, since a wrong one can partly make up for the other.
    """
    current = checkpoint.config.rope
    source = checkpoint.source
    scalings = {"unscaled": Rope(), "as the target's, unscaled": source.spec.rope}
    with suppress(ValueError, TypeError):  # the target's scaling may be one that we lack
        scalings["scaled as the target's"] = Rope.from_config(source.config.text.to_dict())
    scalings["scaled as now"] = current

    bases = [source.spec.rope.rope_theta, current.rope_theta]
    bases += [rope.rope_theta for rope in stated_bases(checkpoint.files)]
    bases += _COMMON_ROPE_BASES

    readings = {}
    seen = {current}
    for base, (description, scaling) in itertools.product(bases, scalings.items()):
        rope = scaling.model_copy(update={"rope_theta": float(base)})
        if rope not in seen:
            seen.add(rope)
            readings[f"its RoPE has the base {float(base):.0f}, {description}"] = setting(rope=rope)
    return Hypothesis("rope", readings)


def vocabulary_hypothesis(checkpoint: DrafterCheckpoint) -> Hypothesis:
    """The hypothesis that the head's rows stand for other tokens than d2t says."""
    stored = checkpoint.files.stored
    spec = checkpoint.source.spec
    rows = torch.arange(len(checkpoint.vocabulary))
    candidates: dict[str, Tensor] = {}  # token ids [Vd], by description
    d2t_is_valid = False
    if "d2t" in stored and stored["d2t"].shape == rows.shape:
        d2t = stored["d2t"].read()
        if d2t.is_floating_point():
            candidates["d2t holds offsets as floats"] = d2t.long() + rows
        else:
            d2t_is_valid = ids_fit(d2t + rows, spec)
        candidates["d2t holds ids, not offsets"] = d2t.long()
        candidates["d2t had the row numbers taken off twice"] = d2t.long() + 2 * rows
    if "t2d" in stored:
        candidates["t2d gives the head's rows"] = stored["t2d"].read().flatten().nonzero()[:, 0]

    readings = {
        description: partial(replace, vocabulary=ids)
        for description, ids in candidates.items()
        if len(ids) == len(rows) and ids_fit(ids, spec) and not ids.equal(checkpoint.vocabulary)
    }
    return Hypothesis("d2t", readings, possible=d2t_is_valid or len(rows) == spec.vocabulary)


def _aux_layers_hypothesis(
    checkpoint: DrafterCheckpoint, listed: Iterable[Iterable[int]]
) -> Hypothesis:
    """The hypothesis that the drafter was trained on other layers of the target."""
    current = checkpoint.aux_layers
    provenance = checkpoint.files.raw.get("foredraft") or {}
    candidates = [tuple(provenance.get("taps", ()))]
    candidates += [tuple(aux_layers) for aux_layers in listed]
    for shift in (1, -1, 2, -2):  # all of them are off
        candidates.append(tuple(layer + shift for layer in current))
    for index, shift in itertools.product(range(len(current)), (1, -1)):  # only one is off
        shifted = list(current)
        shifted[index] += shift
        candidates.append(tuple(shifted))

    readings = {}
    for aux_layers in candidates:
        if aux_layers == current or len(aux_layers) != len(current):
            continue
        if aux_layers_fit(aux_layers, checkpoint.source.spec.layers):
            readings[f"the taps are {list(aux_layers)}"] = setting(taps=aux_layers)
    return Hypothesis("taps", readings)


def _aux_order_hypothesis(checkpoint: DrafterCheckpoint) -> Hypothesis:
    """The hypothesis that training concatenated the aux hidden states in another order.

    Engines always concatenate them from shallow to deep, so the repair permutes the weights.
    """
    has_norms = "fc_norm.0.weight" in checkpoint.stored or "input_norm.weight" in checkpoint.stored
    readings = {}
    for order in _other_orders(len(checkpoint.aux_layers)):
        description = f"from shallow to deep, the taps belong to blocks {list(order)} of fc"
        readings[description] = partial(_permute_aux_weights, order=order, with_norms=True)
        if has_norms:
            fc_only = partial(_permute_aux_weights, order=order, with_norms=False)
            readings[f"{description}, but not of its norms"] = fc_only
    return Hypothesis("tap_order", readings)


def _other_orders(count: int) -> list[tuple[int, ...]]:
    """The likely permutations of `count` items: reversed, rotated by one, or with two swapped."""
    identity = tuple(range(count))
    orders = [identity[::-1], identity[1:] + identity[:1], identity[-1:] + identity[:-1]]
    for first, second in itertools.combinations(identity, 2):
        swapped = list(identity)
        swapped[first] = second
        swapped[second] = first
        orders.append(tuple(swapped))
    return [order for order in dict.fromkeys(orders) if order != identity]


def _permute_aux_weights(
    checkpoint: DrafterCheckpoint, order: tuple[int, ...], with_norms: bool
) -> DrafterCheckpoint:
    """Reorder fc's blocks of columns, one for each aux layer, and optionally the norms before."""

    def permute_blocks(weight: Tensor) -> Tensor:
        blocks = weight.chunk(len(order), dim=-1)
        return torch.cat([blocks[index] for index in order], dim=-1)

    stored = dict(checkpoint.stored)
    if "fc.weight" in stored:
        stored["fc.weight"] = stored["fc.weight"].derived(permute_blocks)
    if with_norms and "input_norm.weight" in stored:
        stored["input_norm.weight"] = stored["input_norm.weight"].derived(permute_blocks)
    if with_norms and "fc_norm.0.weight" in stored:
        for new_index, old_index in enumerate(order):
            stored[f"fc_norm.{new_index}.weight"] = checkpoint.stored[f"fc_norm.{old_index}.weight"]
    return replace(checkpoint, stored=stored)


def _embedding_hypothesis(checkpoint: DrafterCheckpoint, target: EmbeddingAndHead) -> Hypothesis:
    """The hypothesis that the drafter was trained on the target's embedding, not on its own."""
    embedding_width, _ = target.spec.end_widths
    if checkpoint.config.shape.width != embedding_width or checkpoint.embedding_scale(target) == 1:
        return Hypothesis("embedding", {})
    readings = {"it reads the target's raw embedding": setting(own_embedding=False)}
    return Hypothesis("embedding", readings)
