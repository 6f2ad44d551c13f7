"""A whole decoding step as a function of tensors: sync the drafter, draft, verify, accept, commit.

Every shape is fixed and nothing is read on the host, so the step can be one CUDA graph. It starts
by giving the drafter what the step before accepted, so that no state lives between steps except in
the KV caches.

Shapes: B requests, a tree of depth D with N nodes (the root included), and a vocabulary of V.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from foredraft.core.sampling import MIN_TEMPERATURE, keyed_noise
from foredraft.core.span import HiddenStates
from foredraft.engine.spec.fixed_trees import TreeSize
from foredraft.kernels.operands import Pages
from foredraft.methods.base import Drafter, PendingStates
from foredraft.nn.attention.fixed_shape import FixedAttend, Window
from foredraft.targets.native.decoder import NativeTarget

# The most that any request of the batch needs. "filtered" is sampling with top-k or top-p.
SamplingMode = Literal["greedy", "sampled", "filtered"]

_MAX_PROB = 0.99  # below 1, so that a node is always less likely than its parent
_ROOT_SCORE = 2  # above every probability, so that the root is always chosen


class StepInputs(NamedTuple):
    """All that a step is told about its requests, apart from their pending hidden states."""

    lengths: Tensor  # [B]: committed positions
    root_tokens: Tensor  # [B]: the last token, sampled but not yet run
    max_depths: Tensor  # [B]: the deepest draft token that the request has room for
    num_pending: Tensor  # [B]: committed positions that the drafter has not observed
    next_tokens: Tensor  # [B, D + 1]: the token after each of those
    lookup_tokens: Tensor  # [B, D]: the lookup's chain
    lookup_path_probs: Tensor  # [B, D]: that the chain is accepted this far; 0 past its end
    noise_keys: Tensor  # [B, D + 1, 2]: for the sample after a node of each depth
    temperature: Tensor  # [B]; 0 is greedy
    top_k: Tensor  # [B]
    top_p: Tensor  # [B]
    target_tables: Tensor  # [B, blocks]: block tables
    drafter_tables: Tensor  # [B, blocks]


class PaddedTrees(NamedTuple):
    """Each request's draft tree, padded to N nodes. Node 0 is the root, and its own parent."""

    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]
    is_real: Tensor  # [B, N]: false for padding


class _Candidates(NamedTuple):
    """Some of the nodes that the trees are chosen from, each field [B, count]."""

    tokens: Tensor
    parents: Tensor  # indices among all of a request's candidates
    path_probs: Tensor  # 0 for a node that must not be verified


@dataclass(frozen=True)
class FixedStep:
    """The step for one tree size and sampling mode. `StepGraph` captures it."""

    target: NativeTarget
    drafter: Drafter | None
    aux_layers: tuple[int, ...]
    size: TreeSize
    sampling: SamplingMode
    pages: list[Pages]  # the target's KV cache, then the drafter's if it has one

    def __call__(
        self, inputs: StepInputs, pending_states: HiddenStates
    ) -> tuple[Tensor, HiddenStates]:
        """Returns each request's results [B, 3 + D + 1], and hidden states [B * (D + 1)].

        The results are the number of new tokens, the tree's depth, its number of draft tokens, and
        then the new tokens, padded. The hidden states are of the position before each new token.
        """
        trees = self.draft(inputs, pending_states)
        batch_size, num_nodes = trees.tokens.shape
        ancestors = _ancestors(trees.parents, self.size.depth)
        depths = ancestors.sum(2) - 1  # [B, N]

        window = Window(self.pages[0], inputs.target_tables)
        attend = FixedAttend(window, inputs.lengths, depths, ancestors)
        hidden_states = self.target.run(attend, trees.tokens.flatten(), self.aux_layers)
        logits = self.target.logits(hidden_states.final).unflatten(0, (batch_size, num_nodes))
        samples = self._sample(logits, inputs, depths)

        num_accepted, paths = self._accept(trees, samples, ancestors, depths)
        if num_nodes > 1:
            window.commit(inputs.lengths, paths)

        tree_depths = (depths * trees.is_real).amax(1)
        num_draft_tokens = trees.is_real.sum(1) - 1
        counts = torch.stack([num_accepted + 1, tree_depths, num_draft_tokens], dim=1)
        results = torch.cat([counts, samples.gather(1, paths)], dim=1)
        first_rows = num_nodes * torch.arange(batch_size, device=paths.device)
        return results, hidden_states[(paths + first_rows[:, None]).flatten()]

    def draft(self, inputs: StepInputs, pending_states: HiddenStates) -> PaddedTrees:
        """The root and the `size.nodes` likeliest of the lookup's and the drafter's nodes."""
        root_tokens = inputs.root_tokens[:, None]
        root_index = torch.zeros_like(root_tokens)
        root_score = torch.full_like(root_tokens, _ROOT_SCORE, dtype=torch.float32)
        steps = torch.arange(self.size.depth, device=root_tokens.device)
        has_room = steps < inputs.max_depths[:, None]
        # The root is candidate 0. The lookup's chain follows, and then the drafter's levels.
        parts = [
            _Candidates(root_tokens, root_index, root_score),
            _Candidates(
                inputs.lookup_tokens, root_index + steps, inputs.lookup_path_probs * has_room
            ),
        ]
        if self.drafter and self.size.depth:
            parts += self._run_drafter(self.drafter, inputs, pending_states)
        tokens = torch.cat([part.tokens for part in parts], dim=1)
        parents = torch.cat([part.parents for part in parts], dim=1)
        path_probs = torch.cat([part.path_probs for part in parts], dim=1)

        num_nodes = min(1 + self.size.nodes, path_probs.shape[1])
        chosen = path_probs.topk(num_nodes).indices.sort().values  # sorted, so parents come first
        # No child is as likely as its parent, so only padding can have a parent that is not chosen.
        is_parent = parents.gather(1, chosen)[:, :, None] == chosen[:, None]  # [B, N, N]
        return PaddedTrees(
            tokens=tokens.gather(1, chosen),
            parents=is_parent.long().argmax(2),
            is_real=path_probs.gather(1, chosen) > 0,
        )

    def _run_drafter(
        self, drafter: Drafter, inputs: StepInputs, pending_states: HiddenStates
    ) -> list[_Candidates]:
        """The candidates of each depth, by EAGLE-2's rule: expand the `width` likeliest of each."""
        lengths = inputs.lengths
        batch_size = len(lengths)
        window = Window(self.pages[1], inputs.drafter_tables) if len(self.pages) > 1 else None
        starts = lengths - inputs.num_pending
        logits, states, extend = drafter.begin(
            PendingStates(window, starts, inputs.num_pending, pending_states, inputs.next_tokens)
        )
        width = min(self.size.width, logits.shape[1])
        num_levels = min(self.size.depth, drafter.max_depth or self.size.depth)

        # The frontier is F nodes: the root at first, and then `width` nodes at each depth.
        frontier = torch.zeros_like(lengths)[:, None]  # [B, F]: their indices among the candidates
        frontier_probs = torch.ones_like(frontier, dtype=torch.float32)  # [B, F]: their path_probs
        # [B, F, S]: which of the S nodes expanded so far, the root apart, each one attends to.
        mask = frontier.new_zeros((batch_size, 1, 0), dtype=torch.bool)
        itself = torch.eye(width, dtype=torch.bool, device=mask.device).expand(batch_size, -1, -1)
        num_candidates = 1 + self.size.depth  # the root and the lookup's chain
        levels = []
        for depth in range(num_levels):  # of the frontier
            scores = logits.unflatten(0, (batch_size, -1)).float()
            keys = inputs.noise_keys[:, depth, None]
            scores = self._perturb(scores, inputs, keys, drafter.vocabulary)
            probs, columns = scores.softmax(2).topk(width)  # [B, F, width]
            path_probs = (frontier_probs[:, :, None] * probs.clamp(max=_MAX_PROB)).flatten(1)
            tokens = drafter.vocabulary[columns.flatten(1)].long()
            parents = frontier.repeat_interleave(width, dim=1)
            has_room = depth < inputs.max_depths[:, None]
            levels.append(_Candidates(tokens, parents, path_probs * has_room))
            if depth + 1 == num_levels:
                break

            frontier_probs, best = path_probs.topk(width)
            frontier = num_candidates + best
            num_candidates += tokens.shape[1]
            best_parents = best // width  # within the frontier before
            states = _gather_rows(states.unflatten(0, (batch_size, -1)), best_parents).flatten(0, 1)
            mask = torch.cat([_gather_rows(mask, best_parents), itself], dim=2)
            attend = None
            if window is not None and not drafter.parallel:
                offsets = torch.arange(mask.shape[2], device=mask.device) // width
                attend = FixedAttend(window, lengths, offsets.expand(batch_size, -1), mask)
            logits, states = extend(attend, depth + 1, tokens.gather(1, best).flatten(), states)
        return levels

    def _accept(
        self, trees: PaddedTrees, samples: Tensor, ancestors: Tensor, depths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The number of accepted draft tokens [B], and the accepted path's nodes [B, D + 1].

        The path starts with the root, and is padded with it. The lookup and the drafter may offer
        the same token as siblings, so in place of a walk from the root this finds the deepest node
        whose whole path matches the target's `samples` [B, N].
        """
        differs = trees.tokens != samples.gather(1, trees.parents)
        mismatched = (differs | ~trees.is_real) & (depths > 0)
        rejected = (ancestors & mismatched[:, None]).any(2)
        num_accepted, last_node = depths.masked_fill(rejected, -1).max(1)
        on_path = _gather_rows(ancestors, last_node[:, None])  # [B, 1, N]
        steps = torch.arange(self.size.depth + 1, device=depths.device)
        at_depth = depths[:, None] == steps[:, None]  # [B, D + 1, N]
        return num_accepted, (on_path & at_depth).long().argmax(2)

    def _sample(self, logits: Tensor, inputs: StepInputs, depths: Tensor) -> Tensor:
        """The token [B, N] that `Sampler.sample` gives after each node, from logits [B, N, V]."""
        if self.sampling == "greedy":
            return logits.argmax(2)
        logits = logits.float()
        if self.sampling == "filtered":
            logits = _apply_top_k_top_p(logits, inputs)
        ids = torch.arange(logits.shape[2], dtype=torch.int32, device=logits.device)
        keys = _gather_rows(inputs.noise_keys, depths)
        return self._perturb(logits, inputs, keys, ids).argmax(2)

    def _perturb(self, logits: Tensor, inputs: StepInputs, keys: Tensor, ids: Tensor) -> Tensor:
        """`Sampler.perturb` for logits [B, N, ids], with noise keys [B, N or 1, 2]."""
        if self.sampling == "greedy":
            return logits
        noise = keyed_noise(keys[..., :1].int(), keys[..., 1:].int(), ids)
        noisy = _apply_temperature(logits, inputs) + noise
        return torch.where(inputs.temperature[:, None, None] > 0, noisy, logits)


def _apply_temperature(logits: Tensor, inputs: StepInputs) -> Tensor:
    # Shifting first keeps a tiny temperature from overflowing.
    shifted = logits - logits.amax(2, keepdim=True)
    return shifted / inputs.temperature[:, None, None].clamp(min=MIN_TEMPERATURE)


def _apply_top_k_top_p(logits: Tensor, inputs: StepInputs) -> Tensor:
    """Logits [B, N, V], with -inf for the tokens that top-k and then top-p leave out."""
    ranked = logits.sort(descending=True).values
    kth_index = (inputs.top_k - 1)[:, None, None].expand(-1, ranked.shape[1], 1)
    kth_logit = ranked.gather(2, kth_index)
    probs = _apply_temperature(ranked, inputs).masked_fill(ranked < kth_logit, -torch.inf)
    probs = probs.softmax(2)
    top_p = inputs.top_p[:, None, None]
    in_nucleus = (probs.cumsum(2) - probs < top_p) | (top_p >= 1)
    kept = (ranked >= kth_logit) & in_nucleus
    least_kept = ranked.masked_fill(~kept, torch.inf).amin(2, keepdim=True)
    return logits.masked_fill(logits < least_kept, -torch.inf)


def _gather_rows(matrices: Tensor, indices: Tensor) -> Tensor:
    """From each of `matrices` [B, N, W], the rows at `indices` [B, K]: [B, K, W]."""
    return matrices.gather(1, indices[:, :, None].expand(-1, -1, matrices.shape[2]))


def _ancestors(parents: Tensor, max_depth: int) -> Tensor:
    """The tree attention mask [B, N, N]: whether node j is node i or one of its ancestors."""
    batch_size, num_nodes = parents.shape
    mask = torch.eye(num_nodes, dtype=torch.bool, device=parents.device).expand(batch_size, -1, -1)
    for _ in range(max_depth.bit_length()):  # each round doubles the generations covered
        mask = mask | _gather_rows(mask, parents)
        parents = parents.gather(1, parents)
    return mask
