"""The interfaces between a drafting method and the engine and the trainer.

In the shapes of this package, B counts requests, T tokens and K draft steps. H is a hidden size,
V the size of the target's vocabulary, and Vd that of the drafter's, which may be smaller.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from foredraft.core.draft_node import DraftNode
from foredraft.core.options import Options
from foredraft.core.span import HiddenStates, Span
from foredraft.methods.checkpoint.engine_targets import Obstacle
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.training.objective import Objective
from foredraft.nn.attention.fixed_shape import Window
from foredraft.nn.batch import Batch
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.interface import EmbeddingAndHead, Target
from foredraft.targets.source import TargetSource


class PendingStates(NamedTuple):
    """Committed positions that the drafter has not seen yet, in the fixed shapes of a CUDA graph.

    Each of the B requests is padded on the right to T positions.
    """

    window: Window | None  # the requests' part of the drafter's KV cache, if it has one
    starts: Tensor  # [B]: each request's first pending position
    counts: Tensor  # [B]: how many of its T positions are not padding
    features: HiddenStates  # [B * T]: the target's hidden states at those positions
    next_tokens: Tensor  # [B, T]: the token that follows each position

    def last(self, rows: Tensor) -> Tensor:
        """From `rows` [B * T, ...], the one at each request's last real position: [B, ...]."""
        num_requests, padded_length = self.next_tokens.shape
        firsts = torch.arange(num_requests, device=rows.device) * padded_length
        return rows[firsts + self.counts - 1]


class RootExpansion(NamedTuple):
    """What `Drafter.begin` returns: the output at each tree's root, and a way to go deeper.

    `extend(attend, depth, tokens, parent_states)` runs one level of W draft tokens a request. It
    takes their ids [B * W] and their parents' states, and returns their own logits and states.
    """

    logits: Tensor  # [B, Vd]: for the first draft token
    states: Tensor  # [B, any]: what each root passes on to its children
    extend: Callable[[Any, int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Drafter(Protocol):
    """A model that proposes draft tokens during decoding.

    In each step the engine calls `observe` with what was committed, and then `expand` once for
    each level of the tree. A drafter's lasting state covers only committed positions, so rejected
    draft tokens need no rollback.
    """

    aux_layers: tuple[int, ...]  # the target layers whose inputs it reads
    vocabulary: Tensor  # [Vd] int32: the target's token id for each column of its logits
    max_depth: int | None = None  # the deepest that it can draft, or None for no limit
    parallel: bool = False  # whether the root's pass does the work for every depth
    # Whether one pass can expand a node and its descendants. That needs a drafter whose input is
    # tokens alone, and descendants that are known beforehand, as the lookup's are.
    expands_chains: bool = False
    caches: Sequence[PagedKVCache] = ()
    forks: bool = True  # whether `fork` works. Prefix caching depends on that
    # How many tokens past t + 1 its KV cache entry for position t may depend on.
    reads_ahead: int = 0
    fixed: bool = False  # whether it implements `begin`, and so can run in a CUDA graph

    def reset(self, slot: int) -> None:
        """Free everything that it holds for a slot."""

    def observe(self, spans: Mapping[int, Span]) -> None:
        """Take in each slot's newly committed positions. The slot's draft nodes become invalid."""

    def expand(self, nodes: Sequence[DraftNode], /) -> Tensor:
        """Return logits [nodes, Vd] for the token after each node, and set each node's `state`.

        Either all nodes are roots, or all are children of nodes that were expanded before. With
        `expands_chains`, children of earlier nodes in the list may follow those.
        """

    def observe_and_expand(self, spans: Mapping[int, Span], nodes: Sequence[DraftNode]) -> Tensor:
        """A step's first pass: `observe`, then `expand` for nodes that start with the roots."""
        if spans:
            self.observe(spans)
        return self.expand(nodes)

    def fork(self, source: int, slot: int, length: int) -> None:
        """Start the empty `slot` with the first `length` positions of the slot `source`.

        The source has observed `reads_ahead` more positions, on which the two texts agree too.
        Or else the slot's text goes on from the whole of the source's, which has been observed.
        """
        for cache in self.caches:
            cache.fork(source, slot, length)

    def inherit(self, slot: int, tokens: Sequence[int]) -> None:
        """Note the text that a slot starts with, when its KV caches were filled from elsewhere.

        The next span starts at the last of these tokens.
        """
        return  # most drafters need nothing but their caches

    def begin(self, pending_states: PendingStates, /) -> RootExpansion:
        """Do `observe`, and `expand` for the roots, in fixed shapes and with no host transfer."""
        raise TypeError("this drafter has no fixed step")

    def confidence(self, states: Tensor, tokens: Tensor, /) -> Tensor | None:
        """`DraftNode.confidence` [nodes] in fp32, from the states that `begin` or `extend` gave."""
        return None  # most drafters have no head for it

    def carried(self, slot: int) -> dict[int, Tensor]:
        """A slot's state outside the KV caches, for KV transfer."""
        return {}

    def carry(self, slot: int, carried: Mapping[int, Tensor]) -> None:
        """Restore the state that `carried` returned."""
        assert not carried


class Lookup(Protocol):
    """Proposes draft tokens with no model, by finding the latest tokens earlier in the text.

    A match is a place where the end of a token sequence occurred before. Its type is the lookup's
    own, and callers only pass it back.
    """

    pools: bool  # whether it also searches the texts of finished requests

    def reset(self, slot: int) -> None:
        """End the slot's text."""

    def extend(self, slot: int, tokens: Sequence[int]) -> Any:
        """Append committed tokens to the slot's text, and return the match for its end."""

    def advance(self, match: Any, token: int) -> Any:
        """The match after one more draft token. The slot's text does not change."""

    def suggest(self, match: Any) -> tuple[int, int] | None:
        """The token that followed the match and the match's length, or None for no proposal."""


class SavedDrafter(Protocol):
    """A drafter on disk that was checked against a target's config, and is ready to load."""

    def load(self, target: Target) -> Drafter: ...


class TrainableDrafter(Protocol):
    """A drafter as the trainer sees it: a module, its loss, and its files.

    `progress` is the share of the run that is done, from 0 to 1.
    """

    @property
    def model(self) -> nn.Module: ...

    max_depth: int | None  # the deepest that it can draft, or None for no limit
    pretrained: bool  # whether it starts from the weights of a working drafter

    def counts(self, batch: Batch, progress: float) -> Tensor:
        """[K]: how many draft tokens the loss scores at each depth."""

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        """The batch's loss, averaged over `counts`, which by default are the batch's own.

        Given the summed counts of an optimizer step, its batches' losses add up to its loss.
        """

    def compile(self) -> None:
        """Apply `torch.compile` to the parts that gain from it."""

    def replay(self, batch: Batch, depth: int) -> Tensor:
        """[depth, scored tokens]: the greedy draft chain from each scored token.

        Each draft token assumes that those before it were right. The weights are rounded as
        `export` rounds them, so the chains are those that decoding would draft.
        """

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The contents of config.json and model.safetensors."""


class MethodConfig(Objective):
    """A method's options for training a new drafter. Each field is a flag of `foredraft train`."""

    def default_aux_layers(self, source: TargetSource) -> tuple[int, ...]:
        """The aux layers that `prepare` returns, without its other checks and warnings."""
        return ()

    def for_unnamed_aux_layers(self, source: TargetSource) -> Self:
        """These options, for hidden states that another tool stored without naming their layers.

        Other tools have default aux layers of their own, which may differ from ours.
        """
        return self

    def engine_method(self, source: TargetSource) -> str | None:
        """The new drafter's method by its name in vLLM. None if no serving engine runs it."""
        return None

    def defaults_for(self, engine: str, source: TargetSource) -> dict[str, Any]:
        """The options whose defaults `--for` changes, so that the engine reads the drafter."""
        return {}

    def obstacle(self, engine: str, source: TargetSource) -> Obstacle | None:
        """What in these options would make `export` refuse the drafter for the engine."""
        return None

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        """Check the options against the target, and return the aux layers that training needs."""
        raise NotImplementedError

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableDrafter:
        """Make an untrained drafter. `token_counts` [V] counts the tokens of the answers."""
        raise NotImplementedError


@dataclass(frozen=True)
class Method:
    """A method's entry in the registry. Its folder exposes one, under the name `METHOD`."""

    name: str
    recognizes: Callable[[DrafterFiles], bool]  # whether these files are this method's
    # Checks the files against a target. Its last argument is an instance of `options`. For a
    # drafter that was trained, it returns a `DrafterCheckpoint`.
    open: Callable[[DrafterFiles, TargetSource, Any], SavedDrafter]
    method_config: type[MethodConfig] | None = None  # None if the method is not trained
    options: type[Options] = Options  # the flags that apply when its drafters are loaded
    # If it can stand alone as an HF model: its `architectures` in config.json, by `model_type`.
    architectures: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
