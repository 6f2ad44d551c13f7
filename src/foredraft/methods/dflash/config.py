"""Everything that fixes the function a DFlash drafter computes."""

from dataclasses import dataclass

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class DFlashConfig:
    """A DFlash or DSpark drafter's architecture.

    A block is the input of one draft pass: the last sampled token, which is called the anchor,
    followed by mask tokens. The `repr` is part of a drafter's fingerprint, so the names are fixed.
    """

    shape: LayerShape
    rope: Rope
    windows: tuple[int | None, ...]  # each layer's sliding window, measured back from each query
    taps: tuple[int, ...]  # the aux layers
    block: int  # tokens in a block, the anchor included
    mask_token: int
    vocabulary: int
    draft_vocabulary: int
    causal: tuple[int, ...] = ()  # the layers in which attention within a block is causal
    own_embedding: bool = False  # otherwise it uses the target's
    embedding_scale: float = 1.0
    own_head: bool = False  # whether it has a head even for the whole vocabulary
    # Whether each position predicts the next token, the anchor's too. Otherwise each mask predicts
    # the token that it stands for.
    sample_from_anchor: bool = False
    markov_rank: int = 0  # of DSpark's term in the logits that depends on the previous token
    confidence: bool = False  # whether it has DSpark's confidence head

    @property
    def depth(self) -> int:
        """How many tokens a block drafts."""
        return self.block if self.sample_from_anchor else self.block - 1

    @property
    def is_dspark(self) -> bool:
        return self.markov_rank > 0 or self.confidence


def spread_aux_layers(count: int, target_layers: int) -> tuple[int, ...]:
    """The engines' default: evenly spaced from 2 to L - 2. On a shallow target some repeat."""
    if count == 1:
        return (target_layers // 2 + 1,)
    # The engines number the layers whose outputs are read, and we number the next one's input.
    outputs = [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]
    return tuple(layer + 1 for layer in outputs)
