"""Finding and replacing the tensors among a call's arguments or results.

torch's pytree does the same, but it would take most of the time of each op.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._ops import OpOverload


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    return value


def written_by(op: OpOverload, args: tuple, kwargs: dict) -> list[Tensor]:
    """The arguments that the op changes in place."""
    written = []
    for position, name in _written_parameters(op):
        written += tensors_in(args[position] if position < len(args) else kwargs.get(name))
    return written


@functools.cache
def _written_parameters(op: OpOverload) -> list[tuple[int, str]]:
    return [
        (position, parameter.name)
        for position, parameter in enumerate(op._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]
