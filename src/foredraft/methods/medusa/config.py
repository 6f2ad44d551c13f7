"""Everything that fixes the function Medusa's heads compute."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MedusaConfig:
    width: int
    heads: int
    blocks: int
    draft_vocabulary: int
    bias: bool = True
