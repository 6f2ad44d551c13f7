"""Whether aux hidden states belong to their tokens and come in depth order. No layer is run.

Layers add to one residual stream. So a token's aux hidden state resembles its own embedding, final
state and other aux hidden states more than it does a neighbour's. With depth it grows, and turns
from the embedding toward the final state.

A plane is one layer's states for all tokens: [tokens, width].
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from foredraft.train.sanity.fault import Fault
from foredraft.train.sanity.similarity import (
    FAR_SHIFT,
    LARGE_MARGIN,
    SMALL_MARGIN,
    clearly_above,
    cosines,
    directions,
)

_MIN_TOKENS = 32  # with fewer, a missing resemblance means nothing
_SHRUNK = 0.98  # a plane whose RMS is below this share of another's counts as smaller


def check_aux_states(
    aux_layers: tuple[int, ...],
    planes: list[Tensor],
    embeddings: Tensor,
    final: Tensor | None,
    indices: Tensor,
    report: dict[str, Any],
) -> Fault | None:
    """Judge the tokens at `indices`, and add the measurements to `report`.

    `final` has had its norm's gain undone, and is None if the data has no final states.
    """
    if not planes:
        return None
    # The two ends of the residual stream, where they are as wide as it is.
    anchors = [
        directions(states, indices)[indices]
        for states in (embeddings, final)
        if states is not None and states.shape == planes[0].shape
    ]
    unit_planes = [directions(plane, indices) for plane in planes]
    rms = [float(plane[indices].square().mean(1).sqrt().median()) for plane in planes]
    anchor_cosines = [
        [float(cosines(plane[indices], anchor).mean()) for anchor in anchors]
        for plane in unit_planes
    ]
    report["tap_rms"] = rms
    report["tap_cosines"] = anchor_cosines

    if anchors:
        fault = _check_alignment(aux_layers, unit_planes, anchors, indices)
        if fault:
            return fault
    for early, late in itertools.combinations(range(len(aux_layers)), 2):
        if torch.equal(planes[early], planes[late]):
            return Fault(
                "taps_repeated",
                f"taps {aux_layers[early]} and {aux_layers[late]} are one state; "
                "mend their producer",
            )
        # Either sign alone can appear in a healthy model.
        turns_back = _turns_back(anchor_cosines[early], anchor_cosines[late], final is not None)
        shrinks = rms[late] < _SHRUNK * rms[early]
        if turns_back and shrinks:
            return Fault(
                "planes_swapped",
                f"the planes are swapped: plane {late} is from a shallower layer than plane "
                f"{early}; write the taps from shallow to deep",
            )
    return None


def _turns_back(early: list[float], late: list[float], has_final: bool) -> bool:
    """Whether the later plane leans more toward the embedding than the earlier one does.

    Each list has a plane's mean cosines with the anchors: the embedding, then the final state.
    """
    if len(early) == 2:
        return late[1] - late[0] < early[1] - early[0] - SMALL_MARGIN
    if len(early) == 1 and not has_final:
        return late[0] > early[0] + SMALL_MARGIN
    return False


def _check_alignment(
    aux_layers: tuple[int, ...], unit_planes: list[Tensor], anchors: list[Tensor], indices: Tensor
) -> Fault | None:
    """Find a plane that is shifted by a token, or is of other tokens.

    A middle layer is far from both anchors. So the plane that most resembles a trusted one is
    judged first, and if it passes it is trusted in turn.
    """
    trusted = list(anchors)  # each [len(indices), width]
    unjudged = dict(enumerate(unit_planes))
    while unjudged:
        similarity = {
            (number, reference, shift): cosines(plane[(indices + shift) % len(plane)], states)
            for number, plane in unjudged.items()
            for reference, states in enumerate(trusted)
            for shift in (0, -1, 1)
        }
        closest = max(similarity, key=lambda key: float(similarity[key].mean()))
        number, reference, shift = closest
        plane = unjudged.pop(number)
        unshifted = similarity[number, reference, 0]
        if shift != 0 and clearly_above(similarity[closest], unshifted, LARGE_MARGIN):
            return Fault(
                "taps_shifted",
                f"tap {aux_layers[number]} is shifted by a token: it comes one row "
                f"{'late' if shift > 0 else 'early'}; write row t for token t",
            )
        unrelated = cosines(plane[indices.roll(FAR_SHIFT)], trusted[reference])
        if len(indices) >= _MIN_TOKENS and not clearly_above(unshifted, unrelated, SMALL_MARGIN):
            return Fault(
                "taps_unrelated",
                f"tap {aux_layers[number]} is of other tokens than the text, or of another target; "
                "mend its producer",
            )
        trusted.append(plane[indices])
    return None
