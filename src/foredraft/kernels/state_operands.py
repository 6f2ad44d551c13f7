"""The operands of a hybrid model's stateful layers: short convolutions and linear recurrences.

A request has one *state*, the matrices of all its recurrences after some committed token. Each
later token has a *record*, which is far smaller: its input to each convolution, and the rank-one
update that it makes to each matrix. So a draft token's state is never stored. It is the request's,
with the records of the token's ancestors replayed on it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# In place of an index. These must equal their namesakes in csrc/ops.h.
NONE = -1
EMPTY = -2  # the state before a text's first token, which is all zeros

L2_NORM_EPS = 1e-6  # for the delta rule's queries and keys


class Conv(NamedTuple):
    """The settings of one causal, depthwise convolution."""

    channels: int
    width: int  # how many tokens it reads, its own included
    silu: bool  # whether SiLU follows it
    record_offset: int  # where a record has the token's input [channels]


class Scan(NamedTuple):
    """The settings of one linear recurrence. Each head has a matrix S [key_dim, value_dim]:

        S = exp(log_decay) * S + outer(k, u)
        output = q @ S

    In Mamba-2, u = strength * v. In the gated delta rule, u = strength * (v - k @ decayed S), k has
    unit length, and q has the length 1 / sqrt(key_dim).
    """

    heads: int
    key_heads: int  # each serves `heads / key_heads` consecutive heads with its q and k
    key_dim: int
    value_dim: int
    delta_rule: bool
    state_offset: int  # where a state has the matrices [heads, key_dim, value_dim]
    record_offset: int  # where a record has [heads, update_size]

    @property
    def update_size(self) -> int:
        """Of one head's part of a record: k, then u, then the decay."""
        return self.key_dim + self.value_dim + 1

    @property
    def qkv_widths(self) -> list[int]:
        key_width = self.key_heads * self.key_dim
        return [key_width, key_width, self.heads * self.value_dim]


class GateParameters(NamedTuple):
    """Turns the projections b and a into a recurrence's gates, as Gated DeltaNet does:

    strength = sigmoid(b), and log_decay = -exp(a_log) * softplus(a + dt_bias).
    """

    a_log: Tensor  # [heads] fp32
    dt_bias: Tensor


class Step(NamedTuple):
    """Moves the state in hand on by one token."""

    load: int  # first take this stored state in hand, or EMPTY. NONE goes on from the last step
    row: int  # the token's row of the pass. NONE replays `record`, and has no output
    record: int  # where the token's record is, or is to be written. NONE if it needs none
    save: int  # store the result as this state, unless it is NONE


@dataclass(frozen=True)
class StatePass:
    """The stored states and records, and what one pass of T tokens does with them.

    A record is written only if it was free before the pass, and no two walks share a state. So
    rows, and walks, can run in any order.
    """

    states: Tensor  # [states, floats] fp32
    records: Tensor  # [records, floats] fp32
    # [T, history]: the tokens before each, the nearest last. One in this pass is its row, an
    # earlier one is T + its record, and before the start of the text there is NONE.
    earlier: NDArray[np.int32]
    own_records: NDArray[np.int32]  # [T]: the record that each token writes, or NONE
    steps: NDArray[np.int32]  # [steps, the fields of `Step`]
    walks: NDArray[np.int32]  # [requests + 1]: where each request's steps start, and the last end


class Recur(Protocol):
    """The stateful ops of one pass, with their storage. It is to them what `Attend` is to
    attention.
    """

    def conv(self, conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[T, channels] -> the same. `weight` [width, channels] and `bias` are in fp32."""

    def scan(
        self, scan: Scan, qkv: Tensor, gates: Tensor, parameters: GateParameters | None
    ) -> Tensor:
        """q, k and v side by side, [T, sum(qkv_widths)] -> [T, heads * value_dim].

        `gates` [T, 2 * heads] are the strengths and then the log decays, or with `parameters` the
        projections b and a.
        """
