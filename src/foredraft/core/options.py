"""The base of every set of user options. Each field is a keyword argument and a flag."""

import keyword
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from foredraft.core.errors import ForedraftError


class Options(BaseModel):
    """Frozen and bounded. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ForedraftError(describe(error, as_flag=True)) from None

    @classmethod
    def take(cls, values: dict[str, Any]) -> Self:
        """Parse this class's fields, and remove them from `values`."""
        return cls.parse({name: values.pop(name) for name in cls.model_fields if name in values})


def flag(field: str) -> str:
    """A field such as `for_` ends in an underscore only because Python reserves its name."""
    return "--" + field.removesuffix("_").replace("_", "-")


def field_of(flag: str) -> str:
    """The inverse of `flag`. The dashes in front may be missing."""
    name = flag.lstrip("-").replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


def describe(error: ValidationError, *, as_flag: bool = False) -> str:
    """The first problem, in one line. It names a flag if `as_flag`, and else a file's key."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        return message
    name = flag(str(problem["loc"][0])) if as_flag else ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        if as_flag:
            return f"there is no option {name}; check its spelling"
        return f"foredraft does not support the key {name}"
    if problem["type"] == "missing":
        return f"{name} is missing"
    return f"{name} cannot be {problem['input']!r:.60}: {message}"
