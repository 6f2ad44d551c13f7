"""Decoding with MTP modules, in either mode of `--mtp-mode`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.core.draft_node import DraftNode
from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout, TokenPosition, causal_layout
from foredraft.core.span import HiddenStates, Span
from foredraft.kernels.operands import Attend
from foredraft.methods.base import Drafter
from foredraft.methods.mtp.model import Mtp
from foredraft.methods.recurrent import RecurrentDrafter
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.hf.borrowed import BorrowedLayer
from foredraft.targets.interface import Target

Head = Callable[[Tensor], Tensor]  # [T, H] -> logits [T, Vd]


class Runner(Protocol):
    """One MTP module, with what it keeps of each slot's text."""

    aux_layers: tuple[int, ...]
    fixed: bool  # whether it is a `ModuleRunner` whose `run` needs nothing from the host

    @property
    def caches(self) -> Sequence[PagedKVCache]:
        """Empty if it keeps the text in another way, which slots cannot share."""

    def reset(self, slot: int) -> None:
        """Free a slot."""

    def first_states(self, hidden_states: HiddenStates) -> Tensor:
        """What a first module reads of the target's hidden states."""

    def run_layout(self, layout: Layout, tokens: list[int], states: Tensor) -> Tensor:
        """The outputs for `tokens` at the places that `layout` gives, from the previous states."""


class ModuleRunner:
    """A `Runner` for one module of an `Mtp`, on the paged KV cache."""

    aux_layers: tuple[int, ...] = ()

    def __init__(self, model: Mtp, index: int, target: Target) -> None:
        module = model.layers[index]
        kernels = target.kernels
        shape = model.config.shape
        self._target = target
        self._borrowed = module.block if isinstance(module.block, BorrowedLayer) else None
        self.fixed = self._borrowed is None
        if self._borrowed:
            self._forward: Callable[..., tuple[Tensor, ...]] = module
            self.caches = self._borrowed.new_caches(kernels, shape.width)
        else:
            self._forward = kernels.compile(module)
            self.caches = [PagedKVCache(kernels, 1, shape.kv_heads, shape.head_dim, model.rope)]

    def reset(self, slot: int) -> None:
        for cache in self.caches:
            cache.reset(slot)

    def first_states(self, hidden_states: HiddenStates) -> Tensor:
        return hidden_states.final

    def run_layout(self, layout: Layout, tokens: list[int], states: Tensor) -> Tensor:
        attend = self.caches[0].attend(layout)
        if self._borrowed is None:
            return self.run(attend, torch.tensor(tokens), states)
        positions = torch.tensor([place.position for place in layout])
        with self._borrowed.decoding(layout):
            return self.run(attend, torch.tensor(tokens), states, positions)

    def run(
        self, attend: Attend, tokens: Tensor, states: Tensor, positions: Tensor | None = None
    ) -> Tensor:
        """`tokens` [T] and the previous `states` [T, H] -> [T, H]"""
        embeds = self._target.embed(tokens)
        if positions is None:  # a compiled module takes only tensors
            (outputs,) = self._forward(attend, embeds, states.contiguous())
        else:
            (outputs,) = self._forward(attend, embeds, states.contiguous(), positions)
        return outputs.clone()  # a compiled module's next call overwrites them


class EagleModeDrafter(RecurrentDrafter):
    """Runs one module at every depth, on its own outputs, which are also the head's inputs."""

    def __init__(self, runner: Runner, vocabulary: Tensor, head: Head) -> None:
        super().__init__(runner.caches)
        self.aux_layers = runner.aux_layers
        self.forks = bool(runner.caches)
        self.vocabulary = vocabulary
        self.fixed = runner.fixed
        self._runner = runner
        self._head = head

    def reset(self, slot: int) -> None:
        super().reset(slot)
        self._runner.reset(slot)

    def carried(self, slot: int) -> dict[int, Tensor]:
        _check_transferable(self.caches)
        return {}

    def _first_state(self, hidden_states: HiddenStates) -> Tensor:
        return self._runner.first_states(hidden_states)

    def _run_tokens(self, layout: Layout, tokens: list[int], states: Tensor) -> tuple[Tensor, ...]:
        outputs = self._runner.run_layout(layout, tokens, states)
        return outputs, outputs

    def _run(self, attend: Attend, ids: Tensor, states: Tensor) -> tuple[Tensor, ...]:
        assert isinstance(self._runner, ModuleRunner)
        outputs = self._runner.run(attend, ids, states)
        return outputs, outputs

    def _logits(self, normed: Tensor) -> Tensor:
        return self._head(normed)


class _Path(NamedTuple):
    """The `state` of an expanded node at depth j."""

    tokens: list[int]  # the j draft tokens from below the root down to this node
    outputs: Tensor  # [j, H]: module j's, at the last j committed positions


class _ModuleInputs(NamedTuple):
    """A run of consecutive positions for one module.

    `layout` is shorter than the others if the run starts before the text does, or within a shared
    prefix. It then covers the last positions, and the rest are padding.
    """

    layout: Layout
    tokens: list[int]
    states: Tensor  # [len(tokens), H]


class VanillaDrafter(Drafter):
    """Runs module j at depth j, as DeepSeek-V3 trains its modules.

    At position t, module j reads token t + j + 1 and module j - 1's output at t. So with n
    positions committed, module j's are settled only below n - j: the later ones read tokens that
    are still to be drafted. A node at depth j runs those j positions on its path's tokens, in
    scratch entries of the KV cache, and takes its logits from the last. Positions before the
    text's start are carried as zeros, and never run.

    A forked slot lacks the outputs at the positions that it shares, so no module may run any of
    them again. Module j's last shared entry reads j tokens further than the first module's does,
    so the shared prefix ends `reads_ahead` tokens early.
    """

    def __init__(self, runners: Sequence[Runner], vocabulary: Tensor, head: Head) -> None:
        self.aux_layers = runners[0].aux_layers
        self.vocabulary = vocabulary
        self.max_depth = len(runners)
        self.caches = [cache for runner in runners for cache in runner.caches]
        self.forks = bool(self.caches)
        self.reads_ahead = len(runners) - 1
        self._runners = runners
        self._head = head
        self._lengths: dict[int, int] = {}  # committed positions, by slot
        self._num_shared: dict[int, int] = {}  # positions that every module was given, by slot
        self._num_scratch: dict[int, int] = {}  # entries that this step's nodes have taken, by slot
        # By slot and module: the output [1, H] at that module's last settled position.
        self._last_outputs: dict[tuple[int, int], Tensor] = {}

    def reset(self, slot: int) -> None:
        self._lengths.pop(slot, None)
        self._num_shared.pop(slot, None)
        for module, runner in enumerate(self._runners):
            runner.reset(slot)
            self._last_outputs.pop((slot, module), None)

    def fork(self, source: int, slot: int, length: int) -> None:
        if length != self._lengths.get(source):
            super().fork(source, slot, length)
            self._num_shared[slot] = length
            return
        # The slot goes on from the source's end, where the outputs are still at hand.
        for module, runner in enumerate(self._runners):
            for cache in runner.caches:
                cache.fork(source, slot, max(0, length - module))
        self.carry(slot, self.carried(source))
        self._lengths[slot] = length  # another slot may go on from here before this one does

    def carried(self, slot: int) -> dict[int, Tensor]:
        _check_transferable(self.caches)
        return {
            module: output
            for (owner, module), output in self._last_outputs.items()
            if owner == slot
        }

    def carry(self, slot: int, carried: Mapping[int, Tensor]) -> None:
        for module, output in carried.items():
            self._last_outputs[slot, module] = output

    def observe(self, spans: Mapping[int, Span]) -> None:
        states = {
            slot: self._runners[0].first_states(span.features) for slot, span in spans.items()
        }
        for module in range(len(self._runners)):
            # Every module reads the same new tokens, each one position earlier than the last did.
            inputs = []
            for slot, span in spans.items():
                start = max(self._num_shared.get(slot, 0), span.start - module)
                end = span.start + len(span) - module
                layout = causal_layout(slot, start, end - start)
                inputs.append(_ModuleInputs(layout, span.next_tokens, states[slot]))
            for slot, outputs in zip(spans, self._run_module(module, inputs), strict=True):
                earlier = self._last_outputs.get((slot, module), torch.zeros_like(outputs[:1]))
                states[slot] = torch.cat([earlier, outputs[:-1]])
                self._last_outputs[slot, module] = outputs[-1:].clone()
        for slot, span in spans.items():
            self._lengths[slot] = span.start + len(span)
            self._num_scratch[slot] = 0

    def expand(self, nodes: Sequence[DraftNode]) -> Tensor:
        head_inputs: dict[DraftNode, Tensor] = {}
        for depth in sorted({node.depth for node in nodes}):
            level = [node for node in nodes if node.depth == depth]
            if depth == 0:
                for root in level:
                    output = self._last_outputs[root.slot, 0]
                    root.state = _Path(tokens=[], outputs=output[:0])
                    head_inputs[root] = output
                continue
            inputs = [self._unsettled_inputs(node) for node in level]
            level_outputs = self._run_module(depth, inputs)
            for node, node_inputs, outputs in zip(level, inputs, level_outputs, strict=True):
                node.state = _Path(node_inputs.tokens, outputs)
                head_inputs[node] = outputs[-1:]
        return self._head(torch.cat([head_inputs[node] for node in nodes]))

    def _unsettled_inputs(self, node: DraftNode) -> _ModuleInputs:
        """The positions that the node's module has not settled, with the tokens of its path."""
        slot = node.slot
        length = self._lengths[slot]
        num_settled = max(0, length - node.depth)
        layout = []
        place = TokenPosition(slot, num_settled, ())
        for _ in range(length - num_settled):
            place = place.child(num_settled + self._num_scratch[slot])
            layout.append(place)
            self._num_scratch[slot] += 1
        parent: _Path = node.given
        states = torch.cat([self._last_outputs[slot, node.depth - 1], parent.outputs])
        return _ModuleInputs(layout, [*parent.tokens, node.token], states)

    def _run_module(self, module: int, inputs: list[_ModuleInputs]) -> list[Tensor]:
        """Run all `inputs` in one pass. Each gets outputs [len(tokens), H], padded with zeros."""
        paddings = [len(each.tokens) - len(each.layout) for each in inputs]
        layout = []
        tokens = []
        state_parts = []
        for each, padding in zip(inputs, paddings, strict=True):
            layout += each.layout
            tokens += each.tokens[padding:]
            state_parts.append(each.states[padding:])
        states = torch.cat(state_parts)
        if layout:
            states = self._runners[module].run_layout(layout, tokens, states)
        parts = states.split([len(each.layout) for each in inputs])
        return [
            F.pad(part, (0, 0, padding, 0)) for part, padding in zip(parts, paddings, strict=True)
        ]


def _check_transferable(caches: Sequence[PagedKVCache]) -> None:
    if not caches:
        raise ForedraftError(
            "these MTP modules keep transformers' own cache, which cannot be handed over; "
            "use generate, or another drafter"
        )
