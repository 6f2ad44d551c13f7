"""Everything that fixes the function a DFlash drafter computes."""

from dataclasses import dataclass

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class DFlashConfig:
    shape: LayerShape
    rope: Rope
    windows: tuple[int | None, ...]  # one for each layer, measured back from each slot
    taps: tuple[int, ...]
    block: int  # slots: the anchor, then masks
    mask_token: int
    vocabulary: int
    draft_vocabulary: int
    causal: tuple[int, ...] = ()  # the layers in which a slot sees only the slots before it
    own_embedding: bool = False
    embedding_scale: float = 1.0
    own_head: bool = False  # even for a whole vocabulary
    sample_from_anchor: bool = False  # each slot guesses the next token, rather than its own
    markov_rank: int = 0  # of a term in the logits that depends on the token before
    confidence: bool = False

    @property
    def depth(self) -> int:
        return self.block - (not self.sample_from_anchor)


def spread_aux_layers(count: int, target_layers: int) -> tuple[int, ...]:
    """What the engines assume. On a shallow target these repeat."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + n * (target_layers - 4) / (count - 1)) + 1 for n in range(count))
