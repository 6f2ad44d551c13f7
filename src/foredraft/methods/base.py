"""What the engine and the trainer know of a drafting method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from foredraft.core.draft_node import DraftNode
from foredraft.core.options import Options
from foredraft.core.span import HiddenStates, Span
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.training.objective import Objective
from foredraft.nn.attention.fixed_shape import Window
from foredraft.nn.batch import Batch
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource


class PendingStates(NamedTuple):
    """Each of B requests' last committed positions, padded to R rows."""

    window: Window | None  # of the drafter's cache
    starts: Tensor  # [B]
    counts: Tensor  # [B]
    features: HiddenStates  # [B * R]
    next_tokens: Tensor  # [B, R]

    def last(self, rows: Tensor) -> Tensor:
        """[B * R, ...] -> [B, ...]"""
        batch, size = self.next_tokens.shape
        return rows[torch.arange(batch, device=rows.device) * size + self.counts - 1]


class RootExpansion(NamedTuple):
    logits: Tensor  # [B, Vd]
    states: Tensor  # [B, any]: what each guess hands to its children
    # (attend, depth, tokens [B * W], their parents' states) -> their own logits and states
    extend: Callable[[Any, int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Drafter(Protocol):
    """A network that guesses. It hears only of committed positions, so it needs no rollback."""

    aux_layers: tuple[int, ...]
    vocabulary: Tensor  # [Vd] int32: the target's id for each column of `expand`
    max_depth: int | None = None  # of its guesses
    parallel: bool = False  # whether the root's pass does the work for every depth
    caches: Sequence[PagedKVCache] = ()
    forks: bool = True  # whether a slot's caches are all that it needs to go on from a position
    fixed: bool = False  # whether it has `begin`

    def reset(self, slot: int) -> None: ...

    def observe(self, spans: Mapping[int, Span]) -> None:
        """Take in each slot's next committed positions. Every earlier guess is then void."""

    def expand(self, guesses: Sequence[DraftNode]) -> Tensor:
        """Logits [guesses, Vd] for the token after each, and set each one's `state`.

        Either all are roots, or all are children of guesses that were expanded before.
        """

    def begin(self, heard: PendingStates) -> "RootExpansion":
        """`observe`, and `expand` for the roots, in fixed shapes and with no host transfer."""
        raise TypeError("this drafter has no fixed step")

    def carried(self, slot: int) -> dict[int, Tensor]:
        """What else a slot needs, if it does not fork."""
        return {}

    def carry(self, slot: int, carried: Mapping[int, Tensor]) -> None:
        """The inverse of `carried`."""
        assert not carried


class Lookup(Protocol):
    """Guesses from the text itself. A match is a place in the text that a path also leads to."""

    pools: bool  # whether it keeps the texts of finished requests

    def reset(self, slot: int) -> None: ...

    def extend(self, slot: int, tokens: Sequence[int]) -> Any:
        """Add to the slot's text, and return the match at its end."""

    def advance(self, match: Any, token: int) -> Any: ...

    def suggest(self, match: Any) -> tuple[int, int] | None:
        """The token that came next there, and how many tokens matched."""


class SavedDrafter(Protocol):
    """A drafter's files, already checked against a target's config."""

    def load(self, target: Target) -> Drafter: ...


class TrainableDrafter(Protocol):
    """A drafter being trained."""

    @property
    def model(self) -> nn.Module: ...

    max_depth: int | None
    pretrained: bool  # whether it starts from weights that draft already

    def counts(self, batch: Batch, progress: float) -> Tensor:
        """How many guesses are scored at each depth. `progress` runs from 0 to 1 over the run."""

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        """Given the summed `counts` of a whole step, its batches' losses add up to its loss."""

    def compile(self) -> None: ...

    def replay(self, batch: Batch, depth: int) -> Tensor:
        """[depth, scored rows]: each row's greedy chain, given that its earlier guesses were right.

        It uses the weights as `export` rounds them, so it equals what decoding would guess.
        """

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The contents of config.json and model.safetensors."""


class MethodConfig(Objective):
    """A method's training options."""

    def default_aux_layers(self, source: TargetSource) -> tuple[int, ...]:
        """What `prepare` returns, with nothing else checked or said."""
        return ()

    def for_unnamed_aux_layers(self, source: TargetSource) -> Self:
        """These options, for features from another tool, which has default taps of its own."""
        return self

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        """Check the options against the target, and say which features to store."""
        raise NotImplementedError

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableDrafter:
        """A new drafter. `token_counts` [V] counts the tokens of the training answers."""
        raise NotImplementedError


@dataclass(frozen=True)
class Method:
    """The one object that a method's folder exposes."""

    name: str
    recognizes: Callable[[DrafterFiles], bool]
    # Also takes the values of `options`. A drafter that was trained gives a `DrafterCheckpoint`.
    open: Callable[[DrafterFiles, TargetSource, Any], SavedDrafter]
    method_config: type[MethodConfig] | None = None  # None if it is not trained
    options: type[Options] = Options  # for loading
    # Its names in configs, by model type, if it stands alone as a transformers model.
    architectures: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
