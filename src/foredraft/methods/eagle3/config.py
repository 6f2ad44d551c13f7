"""Everything that fixes the function an EAGLE-3 drafter computes."""

from dataclasses import dataclass

from foredraft.nn.attention.latent import Latent
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class Eagle3Config:
    shape: LayerShape
    rope: Rope
    layers: int
    taps: tuple[int, ...]
    target_width: int
    vocabulary: int
    draft_vocabulary: int
    windows: tuple[int | None, ...]  # one for each layer
    own_embedding: bool = False
    latent: Latent | None = None  # MLA in place of Llama's attention
    eh_proj_before_attn: bool = False  # a matrix joins embedding and state, before plain layers
    fc_norm: bool = False  # a norm for each tap, before they are mixed
    norm_before_fc: bool = False  # one norm across all taps
    norm_before_residual: bool = False  # the first layer's residual is the normed state
    norm_output: bool = False  # the next step reads the state after the final norm

    @property
    def head_rope(self) -> Rope:
        return self.latent.narrow(self.rope) if self.latent else self.rope


def engine_aux_layers(target_layers: int) -> tuple[int, ...]:
    """What every engine assumes. On a very shallow target these collide."""
    return 2, target_layers // 2, target_layers - 3
