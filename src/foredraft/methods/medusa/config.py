"""Everything that fixes the function Medusa's heads compute."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MedusaConfig:
    """Medusa's sizes. The `repr` is part of a drafter's fingerprint, so the names are fixed."""

    width: int
    heads: int  # one for each depth
    blocks: int  # residual blocks in each head
    draft_vocabulary: int
    bias: bool = True  # of the residual blocks
