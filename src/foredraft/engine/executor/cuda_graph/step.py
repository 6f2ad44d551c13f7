"""A whole decoding step as a function of tensors: sync the drafter, draft, verify, accept, commit.

Every shape is fixed and nothing is read on the host, so the step can be one CUDA graph. It starts
by giving the drafter what the step before accepted, so that no state lives between steps except in
the KV caches.

Shapes: B requests, a tree of depth D with N nodes (the root included), and a vocabulary of V.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.sampling import within_gap
from foredraft.core.span import HiddenStates
from foredraft.engine.executor.cuda_graph.inputs import SamplingMode, StepInputs
from foredraft.engine.executor.cuda_graph.masks import PADDING, apply_masks
from foredraft.engine.executor.cuda_graph.penalties import penalize
from foredraft.engine.executor.cuda_graph.results import pack_results
from foredraft.engine.spec.fixed_trees import TreeSize
from foredraft.kernels.operands import Pages
from foredraft.kernels.step_operands import (
    NO_DRAFTER_PROB,
    BatchSampling,
    Candidates,
    Frontier,
    Level,
)
from foredraft.methods.base import Drafter, PendingStates
from foredraft.nn.attention.fixed_shape import Window
from foredraft.targets.native.decoder import NativeTarget

_Inputs = StepInputs[Tensor]
_TARGET, _DRAFTER = range(2)  # of the KV caches


class PaddedTrees(NamedTuple):
    """Each request's draft tree, padded to N nodes. Node 0 is the root, and its own parent."""

    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]
    is_real: Tensor  # [B, N]: false for padding
    candidates: Candidates | None  # that the nodes were chosen from, unless the host chose them


@dataclass(frozen=True)
class FixedStep:
    """The step for one tree size and sampling mode. `StepGraph` captures it."""

    target: NativeTarget
    drafter: Drafter | None
    aux_layers: tuple[int, ...]
    size: TreeSize
    sampling: SamplingMode
    calibrates: bool  # whether the results have the candidates, for the calibrator
    pages: list[Pages]  # the target's KV cache, then the drafter's if it has one

    def __call__(
        self, inputs: _Inputs, pending_states: HiddenStates
    ) -> tuple[Tensor, HiddenStates]:
        """Returns `pack_results`, and the hidden states [B * (D + 1)] before each new token."""
        if not self.size.nodes:
            return self._decode_plainly(inputs)
        trees = self.draft(inputs, pending_states)
        batch_size, num_nodes = trees.tokens.shape
        ancestors = _ancestors(trees.parents, self.size.depth)
        depths = ancestors.sum(2) - 1  # [B, N]
        samples, hidden_states = self._verify(inputs, trees.tokens, ancestors, depths)
        num_accepted, paths = self._accept(trees, samples, ancestors, depths)
        self._window(inputs, _TARGET).commit(inputs.lengths, paths)

        tree_depths = (depths * trees.is_real).amax(1)
        num_draft_tokens = trees.is_real[:, 1:].sum(1)
        counts = torch.stack([num_accepted, tree_depths, num_draft_tokens], dim=1)
        candidates = trees.candidates if self.calibrates else None
        results = pack_results(counts, samples.gather(1, paths), candidates)
        first_rows = torch.arange(0, batch_size * num_nodes, num_nodes, device=paths.device)
        return results, hidden_states[(paths + first_rows[:, None]).flatten()]

    def draft(self, inputs: _Inputs, pending_states: HiddenStates) -> PaddedTrees:
        """The root and the `size.nodes` likeliest of the lookup's and the drafter's nodes."""
        if inputs.tree_tokens.shape[1]:
            is_real = inputs.tree_parents != PADDING
            return PaddedTrees(inputs.tree_tokens, inputs.tree_parents * is_real, is_real, None)
        if self.drafter:
            candidates = self._run_drafter(self.drafter, inputs, pending_states)
        else:
            candidates = _chain_candidates(inputs, num_spare=0)
        tokens, parents, path_probs, _ = candidates
        num_nodes = min(1 + self.size.nodes, path_probs.shape[1])
        best = path_probs.topk(num_nodes, sorted=True)
        # No child is as likely as its parent. So parents come first, the root before all, and only
        # padding can have a parent that is not chosen.
        is_parent = parents.gather(1, best.indices)[:, :, None] == best.indices[:, None]
        return PaddedTrees(
            tokens=tokens.gather(1, best.indices),
            parents=is_parent.long().argmax(2),
            is_real=best.values > 0,
            candidates=candidates,
        )

    def _decode_plainly(self, inputs: _Inputs) -> tuple[Tensor, HiddenStates]:
        roots = inputs.chain_tokens
        depths = torch.zeros_like(roots)
        ancestors = torch.ones_like(roots, dtype=torch.bool)[:, :, None]
        samples, hidden_states = self._verify(inputs, roots, ancestors, depths)
        return pack_results(depths.expand(-1, 3), samples, None), hidden_states

    def _run_drafter(
        self, drafter: Drafter, inputs: _Inputs, pending_states: HiddenStates
    ) -> Candidates:
        """By EAGLE-2's rule, which expands the `width` likeliest nodes of each depth."""
        lengths = inputs.lengths
        batch_size = len(lengths)
        window = self._window(inputs, _DRAFTER) if len(self.pages) > 1 else None
        starts = lengths - inputs.num_pending
        logits, states, extend = drafter.begin(
            PendingStates(window, starts, inputs.num_pending, pending_states, inputs.next_tokens)
        )
        width = min(self.size.width, logits.shape[1])
        num_levels = min(self.size.depth, drafter.max_depth or self.size.depth)
        candidates = _chain_candidates(inputs, num_spare=width + (num_levels - 1) * width**2)
        vocabulary = drafter.vocabulary
        # For the drafter's scratch entries: the nodes that it has expanded, `width` of each depth.
        scratch = torch.arange(num_levels * width, device=lengths.device)
        scratch_depths = (scratch // width).expand(batch_size, -1)

        roots = torch.zeros_like(lengths)[:, None]
        no_scratch = roots.new_zeros((batch_size, 1, 0), dtype=torch.bool)
        frontier = Frontier(roots, inputs.chain_tokens[:, :1], roots, no_scratch)
        first = 1 + self.size.depth  # after the root and the lookup's chain
        for depth in range(num_levels):  # of the frontier
            if depth:
                attend = None
                if window is not None and not drafter.parallel:
                    depths = scratch_depths[:, : depth * width]
                    attend = window.attend(lengths, depths, frontier.mask)
                parent_states = states[frontier.parent_rows.flatten()]
                logits, states = extend(attend, depth, frontier.tokens.flatten(), parent_states)

            scores = logits.unflatten(0, (batch_size, -1))  # [B, F, Vd]
            if self.sampling != "greedy":
                sampling = self._batch_sampling(inputs)
                scores = self.target.kernels.perturb(scores, depth, vocabulary, sampling)
            probs, columns = scores.softmax(2, dtype=torch.float32).topk(width)
            confidence = drafter.confidence(states, frontier.tokens.flatten())
            if confidence is not None:
                probs = probs * confidence.view(batch_size, -1, 1)
            level = Level(
                depth=depth,
                first=first,
                tokens=vocabulary[columns].long(),
                probs=probs,
                max_depths=inputs.max_depths,
                repeat_probs=inputs.repeat_probs,
                ratios=inputs.ratios,
                bin_edges=inputs.bin_edges,
            )
            first += frontier.nodes.shape[1] * width
            frontier = self.target.kernels.grow(candidates, frontier, level)
        return candidates

    def _verify(
        self, inputs: _Inputs, tokens: Tensor, ancestors: Tensor, depths: Tensor
    ) -> tuple[Tensor, HiddenStates]:
        """The target's sample [B, N] after each node, and the nodes' hidden states [B * N]."""
        attend = self._window(inputs, _TARGET).attend(inputs.lengths, depths, ancestors)
        hidden_states = self.target.run(attend, tokens.flatten(), self.aux_layers)
        logits = self.target.logits(hidden_states.final).unflatten(0, tokens.shape)
        if inputs.penalty_ids.shape[1]:
            penalties = (inputs.penalty_ids, inputs.penalty_terms, inputs.penalty_rates)
            logits = penalize(logits, tokens, ancestors, *penalties)
        if inputs.masks.shape[1]:
            logits = apply_masks(logits, inputs.masks)
        if self.sampling == "greedy":
            return logits.argmax(2), hidden_states
        if inputs.logit_gaps.shape[1]:
            logits = within_gap(logits, inputs.logit_gaps[:, :, None])
        samples = self.target.kernels.sample(logits, depths, self._batch_sampling(inputs))
        return samples, hidden_states

    def _accept(
        self, trees: PaddedTrees, samples: Tensor, ancestors: Tensor, depths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The number of accepted draft tokens [B], and the accepted path's nodes [B, D + 1].

        The path starts with the root, and is padded with it. In place of a walk from the root, this
        finds the deepest node whose whole path matches the target's `samples` [B, N].
        """
        differs = trees.tokens != samples.gather(1, trees.parents)
        mismatched = (differs | ~trees.is_real) & (depths > 0)
        rejected = (ancestors & mismatched[:, None]).any(2)
        num_accepted, last_node = depths.masked_fill(rejected, -1).max(1)
        on_path = _gather_rows(ancestors, last_node[:, None])  # [B, 1, N]
        steps = torch.arange(self.size.depth + 1, device=depths.device)
        at_depth = depths[:, None] == steps[:, None]  # [B, D + 1, N]
        return num_accepted, (on_path & at_depth).long().argmax(2)

    def _window(self, inputs: _Inputs, cache: int) -> Window:
        return Window(self.pages[cache], inputs.tables[:, cache].T, self.target.kernels)

    def _batch_sampling(self, inputs: _Inputs) -> BatchSampling:
        return BatchSampling(
            keys=inputs.noise_keys,
            temperature=inputs.temperature,
            top_k=inputs.top_k,
            top_p=inputs.top_p,
            filters=self.sampling == "filtered",
        )


def _chain_candidates(inputs: _Inputs, num_spare: int) -> Candidates:
    """The root and the lookup's chain, with room for `num_spare` of the drafter's nodes."""
    path_probs = F.pad(inputs.chain_path_probs, (0, num_spare))
    batch_size, num_candidates = path_probs.shape
    parents = torch.arange(-1, num_candidates - 1, device=path_probs.device).clamp(min=0)
    return Candidates(
        tokens=F.pad(inputs.chain_tokens, (0, num_spare)),
        parents=parents.repeat(batch_size, 1),
        path_probs=path_probs,
        drafter_probs=torch.full_like(path_probs, NO_DRAFTER_PROB),
    )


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
