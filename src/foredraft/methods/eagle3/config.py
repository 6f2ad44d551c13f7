"""Everything that fixes the function an EAGLE-3 drafter computes."""

from dataclasses import dataclass

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class Eagle3Config:
    shape: LayerShape
    rope: Rope
    layers: int
    taps: tuple[int, ...]
    draft_vocabulary: int
    fc_norm: bool = False  # a norm for each tap, before they are mixed
    norm_before_fc: bool = False  # one norm across all taps
    norm_before_residual: bool = False  # the first layer's residual is the normed state
    norm_output: bool = False  # the next step reads the state after the final norm


def default_taps(target_layers: int) -> tuple[int, ...]:
    """What every engine assumes. On a very shallow target these collide."""
    return 2, target_layers // 2, target_layers - 3


def taps_fit(taps: tuple[int, ...], target_layers: int) -> bool:
    return bool(taps) and list(taps) == sorted(set(taps) & set(range(target_layers + 1)))
