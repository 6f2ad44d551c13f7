"""The targets from which a serving engine takes no hidden states, and so runs no such drafter.

benchmarks/engine_targets.py makes the table from the engines' source. TensorRT-LLM is not in it.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from foredraft.targets.interface import TargetSpec

TABLE = Path(__file__).with_suffix(".json")


class Obstacle(NamedTuple):
    """Why an engine cannot serve a drafter."""

    reason: str  # a clause in which "it" is the engine
    fix: str = ""  # the change to `train`'s flags that removes it, if there is one


def target_obstacle(
    engine: str, method: str, spec: TargetSpec, aux_layers: Sequence[int]
) -> Obstacle | None:
    """What keeps the engine from giving a drafter its inputs. `method` is its name in vLLM."""
    if _lacks_hidden_states(engine, method, spec.family):
        who = "vLLM, which serves its layout," if engine == "speculators" else "it"
        return Obstacle(f"{who} takes no hidden states from a target of the type {spec.family}")
    if engine == "llamacpp" and spec.layers in aux_layers:
        return Obstacle("it cannot tap the last layer's output", f"give --taps below {spec.layers}")
    return None


def _lacks_hidden_states(engine: str, method: str, family: str) -> bool:
    if method == "mtp":  # it reads the final hidden state, by another way
        return False
    if engine == "speculators":  # vLLM serves its layout
        engine = "vllm"
    table = _read_table()
    return family in table.get(f"{engine}/{method}", table.get(engine, ()))


@cache
def _read_table() -> dict[str, list[str]]:
    table: dict[str, list[str]] = json.loads(TABLE.read_bytes())
    return table
