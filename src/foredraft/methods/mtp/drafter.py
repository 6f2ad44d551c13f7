"""Decoding with MTP modules, in either mode."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.span import HiddenStates, Span
from foredraft.kernels.operands import Attend
from foredraft.methods.base import Drafter
from foredraft.methods.mtp.model import Mtp
from foredraft.methods.recurrent import RecurrentDrafter
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.hf.borrowed import BorrowedLayer
from foredraft.targets.interface import Target


class Stage:
    """One module with its cache."""

    def __init__(self, model: Mtp, index: int, target: Target) -> None:
        module, kernels, shape = model.layers[index], target.kernels, model.config.shape
        self._target, self.borrowed = target, isinstance(module.block, BorrowedLayer)
        sizes = shape.kv_heads, shape.head_dim
        if isinstance(module.block, BorrowedLayer):
            heads = module.block.heads(kernels.place(torch.ones(1, shape.width)))
            sizes = heads.kv, heads.dim
        self._stack = module if self.borrowed else kernels.compile(module)
        self.cache = PagedKVCache(kernels, 1, *sizes, model.rope)

    def __call__(self, layout: Layout, tokens: list[int], states: Tensor) -> Tensor:
        positions = [torch.tensor([row.position for row in layout])] if self.borrowed else []
        return self.run(self.cache.attend(layout), torch.tensor(tokens), states, *positions)

    def run(self, attend: Attend, ids: Tensor, states: Tensor, *positions: Tensor) -> Tensor:
        return self._stack(attend, self._target.embed(ids), states.contiguous(), *positions)[
            0
        ].clone()


class EagleModeDrafter(RecurrentDrafter):
    def __init__(self, stage: Stage, vocabulary: Tensor, project: Callable[..., Tensor]) -> None:
        super().__init__(stage.cache)
        self.aux_layers, self.vocabulary, self._stage, self._project = (
            (),
            vocabulary,
            stage,
            project,
        )
        self.fixed = not stage.borrowed

    def _first_state(self, features: HiddenStates) -> Tensor:
        return features.final

    def _run_tokens(self, layout: Layout, tokens: list[int], states: Tensor) -> tuple[Tensor, ...]:
        return (self._stage(layout, tokens, states),) * 2

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        return (self._stage.run(attend, ids, states),) * 2

    def _logits(self, normed: Tensor) -> Tensor:
        return self._project(normed)


class _Path(NamedTuple):
    tokens: list[int]  # the guesses from the root down to this one
    outputs: Tensor  # its module's, for as many of the last rows


class VanillaDrafter(Drafter):
    """Row t of module j reads token t+j+1, and module j-1's output at row t.

    So with n positions committed, module j has settled rows only below n-j. A guess at depth j runs
    the other j rows on its path's tokens, and reads the last. Rows before the text's start are
    carried as zeros, and never run.
    """

    def __init__(
        self, stages: list[Stage], vocabulary: Tensor, project: Callable[..., Tensor]
    ) -> None:
        self.aux_layers, self.vocabulary, self.max_depth = (), vocabulary, len(stages)
        self._stages, self._project = stages, project
        self.caches, self.forks = [stage.cache for stage in stages], False
        self._lengths: dict[int, int] = {}
        self._settled: dict[tuple[int, int], Tensor] = {}  # by slot and module: its last such row
        self._scratch: dict[int, int] = {}  # entries that this step's guesses have taken

    def reset(self, slot: int) -> None:
        self._lengths.pop(slot, None)
        for index, stage in enumerate(self._stages):
            stage.cache.reset(slot)
            self._settled.pop((slot, index), None)

    def carried(self, slot: int) -> dict[int, Tensor]:
        return {index: row for (owner, index), row in self._settled.items() if owner == slot}

    def carry(self, slot: int, carried: Mapping[int, Tensor]) -> None:
        self._settled |= {(slot, index): row for index, row in carried.items()}

    def observe(self, spans: Mapping[int, Span]) -> None:
        inputs = [span.features.final for span in spans.values()]
        for index in range(len(self._stages)):
            jobs = []
            for (slot, span), states in zip(spans.items(), inputs, strict=True):
                first = max(0, span.start - index)
                rows = causal_layout(slot, first, span.start + len(span) - index - first)
                jobs.append((rows, span.next_tokens, states))
            inputs = []
            for slot, outputs in zip(spans, self._run(index, jobs), strict=True):
                before = self._settled.get((slot, index), torch.zeros_like(outputs[:1]))
                inputs.append(torch.cat([before, outputs[:-1]]))
                self._settled[slot, index] = outputs[-1:].clone()
        for slot, span in spans.items():
            self._lengths[slot], self._scratch[slot] = span.start + len(span), 0

    def expand(self, guesses: Sequence[DraftNode]) -> Tensor:
        last: dict[DraftNode, Tensor] = {}
        for depth in {guess.depth for guess in guesses}:
            level = [guess for guess in guesses if guess.depth == depth]
            if depth == 0:
                for guess in level:
                    last[guess] = self._settled[guess.slot, 0]
                    guess.state = _Path([], last[guess][:0])
                continue
            jobs = [self._job(guess) for guess in level]
            for guess, job, outputs in zip(level, jobs, self._run(depth, jobs), strict=True):
                guess.state, last[guess] = _Path(job[1], outputs), outputs[-1:]
        return self._project(torch.cat([last[guess] for guess in guesses]))

    def _job(self, guess: DraftNode) -> tuple[Layout, list[int], Tensor]:
        slot, length = guess.slot, self._lengths[guess.slot]
        settled = max(0, length - guess.depth)
        rows = [TokenPosition(slot, settled, ())]
        for _ in range(length - settled):
            rows.append(rows[-1].child(settled + self._scratch[slot]))
            self._scratch[slot] += 1
        states = torch.cat([self._settled[slot, guess.depth - 1], guess.given.outputs])
        return rows[1:], [*guess.given.tokens, guess.token], states

    def _run(self, index: int, jobs: list[tuple[Layout, list[int], Tensor]]) -> list[Tensor]:
        """Each job has rows for only its last inputs. Its outputs are as many as its inputs."""
        layout = [row for rows, _, _ in jobs for row in rows]
        tokens = [token for rows, ids, _ in jobs for token in ids[len(ids) - len(rows) :]]
        states = torch.cat([each[len(each) - len(rows) :] for rows, _, each in jobs])
        outputs = self._stages[index](layout, tokens, states) if layout else states
        parts = outputs.split([len(rows) for rows, _, _ in jobs])
        return [
            torch.nn.functional.pad(part, (0, 0, len(ids) - len(part), 0))
            for part, (_, ids, _) in zip(parts, jobs, strict=True)
        ]
