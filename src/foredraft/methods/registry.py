"""The list of methods, and the choice among them."""

from collections.abc import Mapping
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.methods import eagle3, suffix
from foredraft.methods.interface import Lookup, Method

METHODS: dict[str, Method] = {method.name: method for method in [eagle3.METHOD]}
DEFAULT_METHOD = eagle3.METHOD.name
LOOKUP_NAME = "suffix"


def new_lookup() -> Lookup:
    return suffix.SuffixLookup()


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise ForedraftError(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name]


def method_of(name: str, config: Mapping[str, Any]) -> Method:
    for method in METHODS.values():
        if method.recognizes(config):
            return method
    raise ForedraftError(
        f"{name} is not a drafter that foredraft reads (its architectures are "
        f"{config.get('architectures')}); give one of type {', '.join(METHODS)}, or {LOOKUP_NAME}"
    )
