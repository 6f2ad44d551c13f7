"""How a planned run is spread over its devices, and the command that starts it so."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from foredraft.core.options import flag
from foredraft.datagen.options import ParallelConfig
from foredraft.train.dry_run.hardware import GPUS_PER_NODE, Hardware
from foredraft.train.dry_run.target_size import TargetSize

# The most of a GPU's memory that the target's weights get. The rest is for the drafter's training.
_TARGET_SHARE = 0.6
_RENDEZVOUS = '--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR"'


@dataclass(frozen=True)
class Layout:
    """The ranks of a run."""

    ranks: int
    tensor_parallel: int = 1
    context_parallel: int = 1
    fsdp: bool = False
    spread_over: int = 1  # the GPUs among which one rank divides the target's layers

    @property
    def writers(self) -> int:
        """The copies of the target."""
        return self.ranks // self.tensor_parallel

    @property
    def trainers(self) -> int:
        """The groups of ranks that train on different conversations."""
        return self.ranks // self.context_parallel

    @property
    def options(self) -> dict[str, Any]:
        """Those that ask for it."""
        options: dict[str, Any] = {}
        if self.tensor_parallel > 1:
            options["tensor_parallel"] = self.tensor_parallel
        if self.context_parallel > self.tensor_parallel:
            options["context_parallel"] = self.context_parallel
        if self.fsdp:
            options["fsdp"] = True
        if self.spread_over > 1:
            options["device"] = "all"
        return options


def given_layout(parallel: ParallelConfig, ranks: int) -> Layout:
    parallel.check(ranks)
    sharing = parallel.context_parallel or parallel.tensor_parallel
    return Layout(ranks, parallel.tensor_parallel, sharing, parallel.fsdp)


def candidate_layouts(
    parallel: ParallelConfig, hardware: Hardware, target: TargetSize | None, heads: int
) -> list[Layout]:
    """Those that the user's options allow, from the fastest to the one that takes least memory.

    `target` is None if its layers do not run here. `heads` are its query heads.
    """
    given = given_layout(parallel, hardware.count)
    on_a_node = min(hardware.count, GPUS_PER_NODE)
    room = _TARGET_SHARE * hardware.memory
    layouts = [given]
    if target and not parallel.model_fields_set & {"tensor_parallel", "context_parallel"}:
        if target.shards:
            sizes = [n for n in range(1, on_a_node + 1) if hardware.count % n == heads % n == 0]
            roomy = [size for size in sizes if target.weight_bytes / size <= room] or sizes[-1:]
            layouts = [replace(given, tensor_parallel=n, context_parallel=n) for n in roomy]
        elif target.weight_bytes > room:
            return [Layout(1, spread_over=on_a_node)]
    if hardware.count == 1 or "fsdp" in parallel.model_fields_set:
        return layouts
    return [replace(layout, fsdp=fsdp) for layout in layouts for fsdp in (False, True)]


def train_command(target: str, options: Mapping[str, Any], layout: Layout) -> str:
    """`foredraft train` with these keyword options as flags, under torchrun if it needs that."""
    words = ["foredraft", "train", target]
    for name, value in (dict(options) | layout.options).items():
        words += _as_flags(name, value)
    if layout.ranks == 1:
        return shlex.join(words)
    launcher = f"torchrun --nproc-per-node {min(layout.ranks, GPUS_PER_NODE)}"
    if layout.ranks > GPUS_PER_NODE:
        launcher += f" --nnodes {-(-layout.ranks // GPUS_PER_NODE)} {_RENDEZVOUS}"
    return f"{launcher} -m {shlex.join(words)}"


def _as_flags(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if name == "set" and isinstance(value, Mapping):
        value = [f"{key}={json.dumps(each)}" for key, each in value.items()]
    if isinstance(value, Mapping):
        return [flag(name), json.dumps(value)]
    if isinstance(value, list | tuple):  # each list's flag can be repeated
        return [word for each in value for word in (flag(name), str(each))]
    return [flag(name), str(value)]
