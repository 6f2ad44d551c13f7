"""Everything that fixes the function a DFlash 2 drafter computes."""

from dataclasses import dataclass

from foredraft.methods.dflash.config import DFlashConfig


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    """A DFlash 2 drafter's architecture. Its `repr` is in fingerprints, so the names are fixed."""

    conv_kernel_size: int  # how many positions of a block a convolution reads, its own included
    conv_group_size: int  # channels that share the part of a coefficient that depends on the input
    selector_rank: int
    selector_top_k: int  # the candidates at each depth
    # The selector adds to cap * tanh(multiplier * logit / cap), whatever the target's own are.
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None

    def __post_init__(self) -> None:
        if self.shape.width % self.conv_group_size:
            raise ValueError(
                f"conv_group_size {self.conv_group_size} does not divide the width, "
                f"{self.shape.width}"
            )
        if self.conv_kernel_size > self.block:
            raise ValueError(
                f"conv_kernel_size {self.conv_kernel_size} exceeds the block of {self.block}"
            )
        if self.selector_top_k > self.draft_vocabulary:
            raise ValueError(
                f"selector_top_k {self.selector_top_k} exceeds the {self.draft_vocabulary} tokens "
                "that it can draft"
            )
        if self.is_dspark:
            raise ValueError("it has DSpark's heads beside a selector")
