"""A hybrid model's recurrent and convolution state, which lives beside its paged KV cache.

It follows the same layouts. A pass commits a slot's entries below the longest prefix of its tokens,
and those move the slot's state on for good. Later entries are scratch and only get records, so a
rejected draft token needs no rollback, and committing a path only renumbers its records.

A state cannot be cut back. So a prefix can be shared only from a slot's latest state on, or at a
checkpoint that was asked for before the slot got there.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from foredraft.core.layout import Layout, TokenPosition
from foredraft.kernels.state_operands import EMPTY, NONE, Conv, Recur, Scan, StatePass, Step
from foredraft.kernels.torch_ops import Kernels

# A budget has room for this many beside each state. Larger trees take more while they last.
_DRAFT_RECORDS_PER_STATE = 8


@dataclass
class StateSizes:
    """The floats of one state and of one record. Each layer adds its part, and learns its place."""

    state: int = 0
    record: int = 0
    history: int = 0  # the most earlier tokens that a convolution reads

    def add_conv(self, channels: int, width: int, silu: bool) -> Conv:
        conv = Conv(channels, width, silu, self.record)
        self.record += channels
        self.history = max(self.history, width - 1)
        return conv

    def add_scan(
        self, heads: int, key_heads: int, key_dim: int, value_dim: int, delta_rule: bool
    ) -> Scan:
        scan = Scan(heads, key_heads, key_dim, value_dim, delta_rule, self.state, self.record)
        self.state += heads * key_dim * value_dim
        self.record += heads * scan.update_size
        return scan


class _Pool:
    """Rows of fp32 storage, with reference counts. It grows on demand, if it may."""

    def __init__(self, floats: int, device: torch.device) -> None:
        self.rows = torch.empty(0, floats, dtype=torch.float32, device=device)
        self.may_grow = True
        self._num_reserved = 0
        self._ref_counts: Counter[int] = Counter()
        self._free: list[int] = []

    def take(self) -> int:
        if not self._free:
            if not self.may_grow:
                raise MemoryError("the cache's budget is spent")
            old = self.rows
            self._resize(len(old) + len(old) // 2 + 1)
            self.rows[: len(old)] = old
        return self.share(self._free.pop())

    def share(self, row: int) -> int:
        self._ref_counts[row] += 1
        return row

    def drop(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._ref_counts[row] -= 1
            if not self._ref_counts[row]:
                del self._ref_counts[row]
                self._free.append(row)

    def reserve(self, count: int) -> None:
        """Have this many rows whenever none is in use, as now."""
        self._num_reserved = count
        self.shrink()

    def shrink(self) -> None:
        assert not self._ref_counts
        if len(self.rows) != self._num_reserved:
            self._resize(self._num_reserved)

    @torch.inference_mode(False)  # it outlives the pass, and the next may write to it in any mode
    def _resize(self, count: int) -> None:
        """Replace the storage with uninitialised rows."""
        self.rows = torch.empty(
            count, self.rows.shape[1], dtype=torch.float32, device=self.rows.device
        )
        self._free = [row for row in reversed(range(count)) if row not in self._ref_counts]


@dataclass
class _State:
    """A text's state after its first `length` entries."""

    length: int
    index: int  # its row of the pool. Nothing is stored there while `length` is 0
    records: dict[int, int]  # by entry: the convolutions' history, and any from `length` on


@dataclass
class _Slot:
    latest: _State
    checkpoints: dict[int, _State] = field(default_factory=dict)  # by length. They never change


class StateCache:
    """The states and records of one model's slots.

    Attributes:
        lead: How many tokens the model runs ahead of the target. The lengths of prefix caching are
            the target's, so this is added to them.
    """

    def __init__(self, kernels: Kernels, sizes: StateSizes) -> None:
        self.lead = 0
        self._kernels = kernels
        self._history = sizes.history
        self._records_per_state = sizes.history + 1 + _DRAFT_RECORDS_PER_STATE
        self._states = _Pool(sizes.state, kernels.device)
        self._records = _Pool(sizes.record, kernels.device)
        self._slots: dict[int, _Slot] = {}
        self._wanted: dict[int, set[int]] = {}  # by slot: the lengths of checkpoints yet to come

    @property
    def state_bytes(self) -> int:
        """Of a slot or a checkpoint, with the records of its history and of a small tree."""
        floats = self._states.rows.shape[1] + self._records_per_state * self._records.rows.shape[1]
        return floats * torch.float32.itemsize

    @property
    def num_checkpoints(self) -> int:
        """Those that are stored, each counted once however many slots share it, or are to come."""
        slots = self._slots.values()
        stored = {state.index for slot in slots for state in slot.checkpoints.values()}
        return len(stored) + sum(map(len, self._wanted.values()))

    def reserve(self, num_states: int) -> None:
        """Have exactly this many states from now on, for slots and checkpoints together."""
        self._states.reserve(num_states)
        self._states.may_grow = False
        self._records.reserve(num_states * self._records_per_state)

    def release(self) -> None:
        """Free the storage of a cache that is empty. It grows on demand again."""
        self.reserve(0)
        self._states.may_grow = True

    def recur(self, layout: Layout) -> Recur:
        """Commit what the layout's prefixes cover, and return the stateful ops of its pass."""
        tokens_by_slot: dict[int, dict[int, TokenPosition]] = defaultdict(dict)
        for row, token in enumerate(layout):
            tokens_by_slot[token.slot][row] = token
        earlier = np.empty((len(layout), self._history), np.int32)
        own_records = np.empty(len(layout), np.int32)
        steps: list[Step] = []
        walks = [0]
        for slot, tokens in tokens_by_slot.items():
            row_of = {token.branch[-1]: row for row, token in tokens.items()}  # by entry
            committed = max(token.prefix for token in tokens.values())
            records = self._make_records(slot, row_of.keys(), committed)
            for row, token in tokens.items():
                earlier[row] = self._sources(token, row_of, records, len(layout))
                own_records[row] = records.get(token.branch[-1], NONE)
            steps += self._commit_steps(slot, row_of, committed)
            steps += _scratch_steps(self._slots[slot].latest, tokens, go_on=len(steps) > walks[-1])
            walks.append(len(steps))

        # Only now, so that the pass writes to no record that it also reads.
        for slot in tokens_by_slot:
            latest = self._slots[slot].latest
            first_needed = latest.length - self._history
            self._drop_records(latest, [entry for entry in latest.records if entry < first_needed])
        state_pass = StatePass(
            states=self._states.rows,
            records=self._records.rows,
            earlier=earlier,
            own_records=own_records,
            steps=np.array(steps, np.int32),
            walks=np.array(walks, np.int32),
        )
        return self._kernels.recur(state_pass)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        """For each (slot, length, path), entry `length + path[i]` becomes `length + i`."""
        for slot, length, path in paths:
            latest = self._slots[slot].latest
            accepted = {
                length + depth: latest.records.pop(length + node)
                for depth, node in enumerate(path)
                if length + node >= latest.length  # a prefill chunk's are committed already
            }
            rejected = [entry for entry in latest.records if entry >= max(length, latest.length)]
            self._drop_records(latest, rejected)
            latest.records.update(accepted)

    def reset(self, slot: int) -> None:
        """Free the slot's state and its checkpoints."""
        self.drop_checkpoints(slot)
        if slot not in self._slots:
            return
        self._drop_state(self._slots.pop(slot).latest)
        if not self._slots:
            self._states.shrink()
            self._records.shrink()

    # Prefix caching

    def request_checkpoint(self, slot: int, length: int) -> None:
        """Keep the slot's state at this length, which it has not passed yet."""
        self._wanted.setdefault(slot, set()).add(length + self.lead)

    def drop_checkpoints(self, slot: int, but: int | None = None) -> None:
        """Drop the slot's checkpoints, stored or to come, but for any at the length `but`."""
        kept = set() if but is None else {but + self.lead}
        self._wanted[slot] = self._wanted.get(slot, set()) & kept
        if slot in self._slots:
            checkpoints = self._slots[slot].checkpoints
            for length in checkpoints.keys() - kept:
                self._drop_state(checkpoints.pop(length))

    def checkpoints(self, slot: int) -> set[int]:
        """The lengths of the slot's checkpoints, those to come included."""
        stored = self._slots[slot].checkpoints if slot in self._slots else ()
        return {length - self.lead for length in (*stored, *self._wanted.get(slot, ()))}

    def can_fork(self, source: int, length: int) -> bool:
        """Whether `fork` will work at this length, once the source has run that many tokens."""
        if source not in self._slots:
            return True
        own = self._slots[source]
        return length + self.lead >= own.latest.length or length + self.lead in own.checkpoints

    def fork(self, source: int, slot: int, length: int) -> None:
        """Start the empty `slot` with the state of the slot `source` after `length` tokens."""
        assert self.can_fork(source, length)
        length += self.lead
        checkpoints = self._slots[source].checkpoints
        start = checkpoints.get(length, self._slots[source].latest)
        index = self._states.take()
        self._states.rows[index] = self._states.rows[start.index]
        own = _Slot(_State(start.length, index, self._share_records(start, range(length))))
        self._slots[slot] = own
        # The source may be evicted first. Its shortest prefix is the likeliest to be a system
        # prompt, and the longest has just been of use.
        usable = [each for each in checkpoints if each <= length]
        for each in {min(usable), max(usable)} if usable else ():
            shared = checkpoints[each]
            records = self._share_records(shared, range(each))
            own.checkpoints[each] = _State(each, self._states.share(shared.index), records)

    # KV transfer

    def read(self, slot: int) -> dict[str, Tensor]:
        """The slot's latest state and its records, on the CPU. Empty if it has run no token."""
        if slot not in self._slots:
            return {}
        latest = self._slots[slot].latest
        matrices = self._states.rows[latest.index].cpu()
        return {
            "length": torch.tensor([latest.length]),
            "matrices": matrices.clone() if latest.length else torch.zeros_like(matrices),
            "entries": torch.tensor(list(latest.records)),
            "records": self._records.rows[list(latest.records.values())].cpu(),
        }

    def write(self, slot: int, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `read`, for an empty slot."""
        if not tensors:
            return
        records = {entry: self._records.take() for entry in tensors["entries"].tolist()}
        latest = _State(int(tensors["length"]), self._states.take(), records)
        self._slots[slot] = _Slot(latest)
        device = self._kernels.device
        self._states.rows[latest.index] = tensors["matrices"].to(device)
        self._records.rows[list(records.values())] = tensors["records"].to(device)

    # Planning a pass

    def _make_records(self, slot: int, entries: Collection[int], committed: int) -> dict[int, int]:
        """Give a record to each new entry that something will read. Returns all of the slot's."""
        first_entry = min(entries)
        if slot not in self._slots:
            self._slots[slot] = _Slot(_State(0, self._states.take(), {}))
        latest = self._slots[slot].latest
        if first_entry == 0 and latest.length:  # another text starts here
            self.drop_checkpoints(slot)
            latest.length = 0
        assert first_entry >= latest.length, "a recurrent state cannot be cut back"
        self._drop_records(latest, [entry for entry in latest.records if entry >= first_entry])

        checkpoints = self._wanted.get(slot, ())
        for entry in entries:
            precedes_checkpoint = any(0 < length - entry <= self._history for length in checkpoints)
            if entry >= committed - self._history or precedes_checkpoint:
                latest.records[entry] = self._records.take()
        return latest.records

    def _sources(
        self,
        token: TokenPosition,
        row_of: Mapping[int, int],
        records: Mapping[int, int],
        num_rows: int,
    ) -> list[int]:
        """The token's row of `StatePass.earlier`."""
        before = [*range(token.prefix - self._history, token.prefix), *token.branch[:-1]]
        sources = []
        for entry in before[len(before) - self._history :]:
            if entry < 0:
                sources.append(NONE)
            elif entry in row_of:
                sources.append(row_of[entry])
            else:
                sources.append(num_rows + records[entry])
        return sources

    def _commit_steps(self, slot: int, row_of: Mapping[int, int], committed: int) -> list[Step]:
        """Move the slot's state on to `committed` entries, and leave checkpoints on the way."""
        own = self._slots[slot]
        latest = own.latest
        wanted = self._wanted.get(slot, set())
        load = latest.index if latest.length else EMPTY
        steps: list[Step] = []
        for entry in range(latest.length, committed):
            if entry in wanted:
                # The state before this entry stays in the slot's row, and the slot takes another.
                wanted.remove(entry)
                records = self._share_records(latest, range(entry - self._history, entry))
                own.checkpoints[entry] = _State(entry, latest.index, records)
                if steps:
                    steps[-1] = steps[-1]._replace(save=latest.index)
                latest.index = self._states.take()
            steps.append(Step(load, row_of.get(entry, NONE), latest.records.get(entry, NONE), NONE))
            load = NONE
        if steps:
            steps[-1] = steps[-1]._replace(save=latest.index)
        latest.length = committed
        return steps

    def _share_records(self, state: _State, entries: range) -> dict[int, int]:
        records = state.records.items()
        return {entry: self._records.share(row) for entry, row in records if entry in entries}

    def _drop_records(self, state: _State, entries: Iterable[int]) -> None:
        self._records.drop([state.records.pop(entry) for entry in entries])

    def _drop_state(self, state: _State) -> None:
        self._states.drop([state.index])
        self._records.drop(state.records.values())


def _scratch_steps(latest: _State, tokens: Mapping[int, TokenPosition], go_on: bool) -> list[Step]:
    """Run each uncommitted token, by row, on its parent's state.

    With `go_on`, the steps before these leave the latest state in hand.
    """
    steps = []
    in_hand: tuple[int, ...] | None = () if go_on else None  # the branch that it has moved along
    for row, token in tokens.items():
        if token.prefix < latest.length:
            continue
        *ancestors, entry = token.branch
        load = NONE
        if in_hand is None or token.branch[: len(in_hand)] != in_hand:
            load = latest.index if latest.length else EMPTY
            in_hand = ()
        for ancestor in ancestors[len(in_hand) :]:
            steps.append(Step(load, NONE, latest.records[ancestor], NONE))
            load = NONE
        steps.append(Step(load, row, latest.records[entry], NONE))
        in_hand = token.branch
    return steps
