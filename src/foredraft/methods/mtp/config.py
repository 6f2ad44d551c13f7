"""Everything that fixes the function a set of MTP modules computes."""

from dataclasses import dataclass

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class MtpConfig:
    """The modules' sizes. The `repr` is part of a drafter's fingerprint, so the names are fixed."""

    shape: LayerShape
    rope: Rope
    modules: int  # how many there are, which is not how far they draft
    vocabulary: int
    draft_vocabulary: int
    # The target's layer whose type each module's decoder layer has. None means a Llama layer.
    like_layer: int | None = None
