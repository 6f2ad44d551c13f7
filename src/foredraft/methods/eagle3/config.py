"""Everything that fixes the function an EAGLE-3 drafter computes."""

from dataclasses import dataclass, field

from foredraft.nn.attention.latent import Latent
from foredraft.nn.attention.query_scaling import QueryScaling
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class Eagle3Config:
    """An EAGLE-3 drafter's architecture.

    Its `repr` is hashed into KV transfer bytes, so the class and its fields cannot be renamed.
    """

    shape: LayerShape
    rope: Rope
    layers: int
    taps: tuple[int, ...]  # the aux layers
    target_width: int  # the size of one aux hidden state
    vocabulary: int  # V
    draft_vocabulary: int  # Vd
    windows: tuple[int | None, ...]  # each layer's sliding window, or None for full attention
    own_embedding: bool = False  # if not, it reads the target's
    latent: Latent | None = None  # MLA in place of Llama's attention
    eh_proj_before_attn: bool = False  # a matrix joins embedding and state, before plain layers
    fc_norm: bool = False  # a norm for each aux hidden state, before fc mixes them
    norm_before_fc: bool = False  # one norm across all aux hidden states
    norm_before_residual: bool = False  # the first layer's residual is the normed state
    norm_output: bool = False  # the next step reads the state after the final norm
    # With latent attention only. It is newer than the fingerprints, so the `repr` leaves it out.
    query_scaling: QueryScaling | None = field(default=None, repr=False)

    @property
    def head_rope(self) -> Rope:
        """The RoPE of a whole attention head, of which MLA rotates only a part."""
        return self.latent.narrow(self.rope) if self.latent else self.rope


def engine_aux_layers(target_layers: int) -> tuple[int, ...]:
    """The aux layers that engines assume if a config lists none.

    On a very shallow target they are not distinct.
    """
    return 2, target_layers // 2, target_layers - 3
