"""Whether taps belong to their tokens and come in depth order, without running a layer.

Layers add to one residual stream. So a tap resembles its own token's embedding, final state and
other taps more than a neighbour's, and with depth it grows and turns toward the final state.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEWEST = 32  # rows from which a missing resemblance means something
_SIGMAS = 4.0


def clearly_above(a: Tensor, b: Tensor, margin: float) -> bool:
    """On average over paired rows, by the margin and by more than luck."""
    gaps = a - b
    return len(gaps) > 3 and bool(
        gaps.mean() > max(margin, _SIGMAS * gaps.std() / len(gaps) ** 0.5)
    )


def knows_tokens(states: Tensor, tokens: Tensor) -> bool:
    """Whether rows of one token are more alike than others."""
    order = tokens.argsort(stable=True)
    states, twins = _directions(states, slice(None))[order], tokens[order].diff() == 0
    alike = (states[1:] * states[:-1]).sum(1)[twins]
    return clearly_above(alike, torch.zeros_like(alike), 0.05)


def resemble(a: Tensor, b: Tensor, rows: Tensor) -> bool:
    """Whether two planes are of the same tokens."""
    a, b = (_directions(plane, rows)[rows] for plane in (a, b))
    return clearly_above((a * b).sum(1), (a.roll(7, 0) * b).sum(1), 0.02)


def check_aux_states(
    aux_layers: tuple[int, ...],
    planes: list[Tensor],
    embedded: Tensor,
    final: Tensor | None,
    rows: Tensor,
    record: dict[str, Any],
) -> tuple[str, str] | None:
    """`final` has had its norm's gain undone. Returns the fault's name and message."""
    if not planes:
        return None
    ends = [x for x in (embedded, final) if x is not None and x.shape == planes[0].shape]
    ends = [_directions(end, rows)[rows] for end in ends]
    turned = [_directions(plane, rows) for plane in planes]
    sizes = [float(plane[rows].square().mean(1).sqrt().median()) for plane in planes]
    ties = [[float((plane[rows] * end).sum(1).mean()) for end in ends] for plane in turned]
    record["tap_rms"], record["tap_cosines"] = sizes, ties
    if fault := _misplaced(aux_layers, turned, list(ends), rows) if ends else None:
        return fault
    for a, b in itertools.combinations(range(len(aux_layers)), 2):
        if torch.equal(planes[a], planes[b]):
            return (
                "taps_repeated",
                f"taps {aux_layers[a]} and {aux_layers[b]} are one state; mend their producer",
            )
        # Either sign alone can fail on a healthy model.
        turns_back = len(ends) == 2 and ties[b][1] - ties[b][0] < ties[a][1] - ties[a][0] - 0.02
        turns_back |= final is None and bool(ends) and ties[b][0] > ties[a][0] + 0.02
        if turns_back and sizes[b] < 0.98 * sizes[a]:
            return "planes_swapped", (
                f"the planes are swapped: plane {b} is from a shallower layer than plane {a}; "
                "write the taps from shallow to deep"
            )
    return None


def _misplaced(
    aux_layers: tuple[int, ...], planes: list[Tensor], trusted: list[Tensor], rows: Tensor
) -> tuple[str, str] | None:
    """Trust spreads from the ends along the strongest ties, since a middle tap is far from both."""
    left = dict(enumerate(planes))
    while left:
        ties = {
            (index, anchor, shift): (plane[(rows + shift) % len(plane)] * other).sum(1)
            for index, plane in left.items()
            for anchor, other in enumerate(trusted)
            for shift in (0, -1, 1)
        }
        index, anchor, shift = best = max(ties, key=lambda key: float(ties[key].mean()))
        if shift and clearly_above(ties[best], ties[index, anchor, 0], 0.05):
            return "taps_shifted", (
                f"tap {aux_layers[index]} is shifted by a token: it comes one row "
                f"{'late' if shift > 0 else 'early'}; write row t for token t"
            )
        far = (left[index][rows.roll(7)] * trusted[anchor]).sum(1)
        if len(rows) >= _FEWEST and not clearly_above(ties[index, anchor, 0], far, 0.02):
            return "taps_unrelated", (
                f"tap {aux_layers[index]} is of other tokens than the text, or of another target; "
                "mend its producer"
            )
        trusted.append(left.pop(index)[rows])
    return None


def _directions(states: Tensor, rows: Tensor | slice) -> Tensor:
    """Unit rows, with each dimension standardised over `rows` so that no outlier rules them."""
    states = F.normalize(states, dim=1)
    spread, mean = torch.std_mean(states[rows], dim=0, correction=0)
    return F.normalize((states - mean) / (spread + 1e-6), dim=1)
