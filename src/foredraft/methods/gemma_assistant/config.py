"""Everything that fixes the function Gemma 4's assistant computes."""

from dataclasses import dataclass

from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope


@dataclass(frozen=True)
class Reading:
    """How the layers of one type attend: to the target's last layer of that type that has keys."""

    target_layer: int
    kv_heads: int
    head_dim: int
    rope: Rope  # of the assistant's queries
    window: int | None  # how many of the latest keys they see


@dataclass(frozen=True)
class AssistantConfig:
    """Its architecture. The `repr` is part of a drafter's fingerprint, so the names are fixed."""

    shape: LayerShape  # each layer takes its head size and KV heads from its reading instead
    readings: tuple[Reading, ...]  # by ascending target layer
    layers: tuple[int, ...]  # each one's index in `readings`
    target_width: int
    vocabulary: int
    num_clusters: int | None  # of tokens in the head, or None if it scores them all
    top_clusters: int

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers from whose inputs training computes their keys and values again."""
        return tuple(reading.target_layer for reading in self.readings)
