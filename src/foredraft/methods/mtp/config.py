"""Everything that fixes the function a set of MTP modules computes."""

from dataclasses import dataclass

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class MtpConfig:
    shape: LayerShape
    rope: Rope
    modules: int  # how many there are, which is not how far they draft
    vocabulary: int
    draft_vocabulary: int
    like_layer: int | None = None  # each has a layer like this one of the target's, or else Llama's
