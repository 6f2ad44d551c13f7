"""The step as a function of tensors: observe, draft, verify, accept and commit.

It observes first, what the step before accepted, so that no state lives between steps except in the
caches. Nothing here reads a value on the host.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from foredraft.core.sampling import keyed_noise
from foredraft.core.span import HiddenStates
from foredraft.engine.spec.fixed_trees import TreeSize
from foredraft.kernels.operands import Pages
from foredraft.methods.base import Drafter, PendingStates
from foredraft.nn.attention.fixed_shape import FixedAttend, Window
from foredraft.targets.native.decoder import NativeTarget

SamplingMode = Literal["greedy", "sampled", "filtered"]


class StepInputs(NamedTuple):
    """For B requests and a tree of depth D."""

    lengths: Tensor  # [B]
    pending: Tensor  # [B]
    room: Tensor  # [B]: the deepest guess worth making
    counts: Tensor  # [B]: of unheard positions
    next_tokens: Tensor  # [B, D + 1]: of those
    branch: Tensor  # [B, D]: the lookup's chain
    reach: Tensor  # [B, D]: the chance that it holds so far, or 0
    keys: Tensor  # [B, D + 1, 2]: of the noise at each depth
    temperature: Tensor  # [B]; 0 is greedy
    top_k: Tensor  # [B]
    top_p: Tensor  # [B]
    target_tables: Tensor  # [B, blocks]
    drafter_tables: Tensor


@dataclass(frozen=True)
class FixedStep:
    target: NativeTarget
    drafter: Drafter | None
    aux_layers: tuple[int, ...]
    size: TreeSize
    sampling: SamplingMode
    pages: list[Pages]  # the target's, then the drafter's if it has any

    def __call__(self, given: StepInputs, unheard: HiddenStates) -> tuple[Tensor, HiddenStates]:
        """[B, 3 + D + 1]: the count of new tokens, the tree's depth and guesses, and the tokens.

        Then the features [B * (D + 1)] of the positions before those tokens.
        """
        tokens, parents, real = self.draft(given, unheard)
        batch, nodes = tokens.shape
        lineage = _ancestors(parents, self.size.depth)
        depths = lineage.sum(2) - 1
        window = Window(self.pages[0], given.target_tables)
        attend = FixedAttend(window, given.lengths, depths, lineage)
        features = self.target.run(attend, tokens.flatten(), self.aux_layers)
        logits = self.target.logits(features.final).unflatten(0, (batch, nodes))
        samples = self._sample(logits, given, depths)

        # Siblings may repeat a token here, so take the deepest node whose whole path is right.
        wrong = ((tokens != samples.gather(1, parents)) | ~real) & (depths > 0)
        depth, last = depths.masked_fill((lineage & wrong[:, None]).any(2), -1).max(1)
        on_path = lineage.gather(1, last[:, None, None].expand(-1, 1, nodes))
        steps = torch.arange(self.size.depth + 1, device=tokens.device)
        path = (on_path & (depths[:, None] == steps[:, None])).long().argmax(2)
        if nodes > 1:
            window.commit(given.lengths, path)
        rows = (path + nodes * torch.arange(batch, device=path.device)[:, None]).flatten()
        counts = torch.stack([depth + 1, (depths * real).amax(1), real.sum(1) - 1], dim=1)
        return torch.cat([counts, samples.gather(1, path)], dim=1), features[rows]

    def draft(self, given: StepInputs, unheard: HiddenStates) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, parents, and which nodes are not padding, each [B, 1 + nodes]."""
        pending, depth = given.pending[:, None], self.size.depth
        root = torch.zeros_like(pending)
        # Candidates: the root, the lookup's chain, and then the drafter's, level by level.
        steps = torch.arange(depth, device=root.device)
        found = [
            (pending, root, torch.full_like(pending, 2, dtype=torch.float32)),
            (given.branch, root + steps, given.reach * (steps < given.room[:, None])),
        ]
        if self.drafter and depth:
            found += self._grow(self.drafter, given, unheard)
        tokens, parents, reach = (torch.cat(column, dim=1) for column in zip(*found, strict=True))
        chosen = reach.topk(min(1 + self.size.nodes, reach.shape[1])).indices.sort().values
        # No child is as likely as its parent, so only padding can have lost its own.
        parents = (parents.gather(1, chosen)[:, :, None] == chosen[:, None]).long().argmax(2)
        return tokens.gather(1, chosen), parents, reach.gather(1, chosen) > 0

    def _grow(
        self, drafter: Drafter, given: StepInputs, unheard: HiddenStates
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """EAGLE-2's rule: expand the `width` likeliest guesses of each depth."""
        (depth, width, _), batch, lengths = self.size, len(given.lengths), given.lengths
        pages = self.pages[1:]
        window = Window(pages[0], given.drafter_tables) if pages else None
        heard = PendingStates(
            window, lengths - given.counts, given.counts, unheard, given.next_tokens
        )
        logits, states, extend = drafter.begin(heard)
        width = min(width, logits.shape[1])
        owners = torch.zeros_like(lengths)[:, None]  # [B, frontier]: each one's candidate
        reach = torch.ones_like(owners, dtype=torch.float32)
        seen = owners[:, :, None][:, :, :0].bool()  # [B, frontier, scratch]
        itself = torch.eye(width, dtype=torch.bool, device=lengths.device).expand(batch, -1, -1)
        found, first, levels = [], 1 + depth, min(depth, drafter.max_depth or depth)
        for level in range(levels):
            scores = logits.unflatten(0, (batch, -1)).float()
            scores = self._perturb(scores, given, given.keys[:, level, None], drafter.vocabulary)
            probs, columns = scores.softmax(2).topk(width)
            reach = (reach[:, :, None] * probs.clamp(max=0.99)).flatten(1)
            tokens = drafter.vocabulary[columns.flatten(1)].long()
            parents = owners.repeat_interleave(width, dim=1)
            found.append((tokens, parents, reach * (level < given.room[:, None])))
            if level + 1 == levels:
                break
            reach, best = reach.topk(width)
            owners, first, above = first + best, first + tokens.shape[1], best // width
            states = _pick(states.unflatten(0, (batch, -1)), above).flatten(0, 1)
            seen = torch.cat([_pick(seen, above), itself], dim=2)
            depths = (torch.arange(seen.shape[2], device=seen.device) // width).expand(batch, -1)
            attend = None
            if window is not None and not drafter.parallel:
                attend = FixedAttend(window, lengths, depths, seen)
            logits, states = extend(attend, level + 1, tokens.gather(1, best).flatten(), states)
        return found

    def _sample(self, logits: Tensor, given: StepInputs, depths: Tensor) -> Tensor:
        """As `Sampler.sample` does, for every node."""
        if self.sampling == "greedy":
            return logits.argmax(2)
        logits = logits.float()
        if self.sampling == "filtered":
            ranked = logits.sort(descending=True).values
            kth = ranked.gather(2, (given.top_k - 1)[:, None, None].expand(-1, ranked.shape[1], 1))
            probs = _scaled(ranked, given).masked_fill(ranked < kth, -torch.inf).softmax(2)
            top_p = given.top_p[:, None, None]
            inside = (ranked >= kth) & ((probs.cumsum(2) - probs < top_p) | (top_p >= 1))
            least = ranked.masked_fill(~inside, torch.inf).amin(2, keepdim=True)
            logits = logits.masked_fill(logits < least, -torch.inf)
        ids = torch.arange(logits.shape[2], dtype=torch.int32, device=logits.device)
        return self._perturb(logits, given, _pick(given.keys, depths), ids).argmax(2)

    def _perturb(self, logits: Tensor, given: StepInputs, keys: Tensor, ids: Tensor) -> Tensor:
        if self.sampling == "greedy":
            return logits
        noisy = _scaled(logits, given) + keyed_noise(keys[..., :1].int(), keys[..., 1:].int(), ids)
        return torch.where(given.temperature[:, None, None] > 0, noisy, logits)


def _scaled(logits: Tensor, given: StepInputs) -> Tensor:
    shifted = logits - logits.amax(2, keepdim=True)
    return shifted / given.temperature[:, None, None].clamp(min=1e-30)


def _pick(rows: Tensor, which: Tensor) -> Tensor:
    """[B, N, W] and [B, K] -> [B, K, W]"""
    return rows.gather(1, which[:, :, None].expand(-1, -1, rows.shape[2]))


def _ancestors(parents: Tensor, depth: int) -> Tensor:
    """[B, N, N]: each node's, itself included. The root is its own parent."""
    nodes = parents.shape[1]
    lineage = torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(len(parents), -1, -1)
    for _ in range(depth.bit_length()):  # each round doubles the generations
        lineage, parents = lineage | _pick(lineage, parents), parents.gather(1, parents)
    return lineage
