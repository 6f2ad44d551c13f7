"""Finding the methods, and the choice among them."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import create_model

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.options import Options, flag
from foredraft.methods import assistant, eagle3, mtp, suffix
from foredraft.methods.base import Method, MethodConfig
from foredraft.methods.checkpoint.files import DrafterFiles, Overrides


def _found() -> Iterator[Method]:
    """The `METHOD` of each folder here, then those that other packages declare."""
    for folder in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        if folder.ispkg and hasattr(module := importlib.import_module(folder.name), "METHOD"):
            yield module.METHOD
    for point in entry_points(group="foredraft.methods"):
        try:
            if not isinstance(method := point.load(), Method):
                raise TypeError("it is no Method")
        except Exception as error:  # another package's code may raise anything
            raise ForedraftError(
                f"the method {point.value} does not load ({first_line(error):.100}); "
                "mend or uninstall its package"
            ) from None
        yield method


# Any model could be an assistant, so that method is asked last.
METHODS = sorted(_found(), key=lambda each: (each is assistant.METHOD) - (each is eagle3.METHOD))
for _name in (m.name for m in METHODS if sum(m.name == other.name for other in METHODS) > 1):
    raise ForedraftError(f"two methods are named {_name}; uninstall the package of one")
METHOD_CONFIGS = {method.name: method.method_config for method in METHODS if method.method_config}
ARCHITECTURES = {
    kind: [name for each in METHODS for name in each.architectures.get(kind, ())]
    for method in METHODS
    for kind in method.architectures
}
DEFAULT_METHOD = eagle3.METHOD.name
LOOKUP_NAME, NATIVE_NAME, NATIVE_METHOD = "suffix", mtp.NATIVE, mtp.METHOD
open_native = mtp.open_native
new_lookup, new_pool = suffix.SuffixLookup, suffix.Pool


# What the methods take when a drafter is loaded: `--set`, and each method's own options.
_OWN_OPTIONS = dict.fromkeys(method.options for method in METHODS if method.options is not Options)
if TYPE_CHECKING:
    MethodOptions = Overrides
else:
    MethodOptions = create_model("MethodOptions", __base__=(*_OWN_OPTIONS, Overrides))


def method_config_of(name: str, options: Mapping[str, Any]) -> MethodConfig:
    if name not in METHOD_CONFIGS:
        raise ForedraftError(
            f"there is no method {name!r}; choose from {', '.join(METHOD_CONFIGS)}"
        )
    for option in options.keys() - METHOD_CONFIGS[name].model_fields.keys():
        if owners := [
            other
            for other, method_config in METHOD_CONFIGS.items()
            if option in method_config.model_fields
        ]:
            raise ForedraftError(f"{flag(option)} is for --method {owners[0]}, not {name}; drop it")
    return METHOD_CONFIGS[name].parse(options)


def method_of(files: DrafterFiles) -> Method:
    for method in METHODS:
        if method.recognizes(files):
            return method
    raise ForedraftError(
        f"{files.name} is not a drafter that foredraft reads (its architectures are "
        f"{files.kind.strip()}); give one of type {', '.join(METHOD_CONFIGS)}, a smaller model, "
        f"{NATIVE_NAME} or {LOOKUP_NAME}"
    )


def options_for(method: Method | None, given: Options | None) -> Options:
    """A method's own share of the options. One that it would ignore is refused."""
    own = method.options if method else Options
    names = MethodOptions.model_fields.keys() - (Overrides.model_fields if method else ())
    values = (given or MethodOptions()).model_dump(include=names, exclude_defaults=True)
    for option in values.keys() - own.model_fields.keys():
        raise ForedraftError(f"{flag(option)} does not apply to this drafter; drop it")
    return own.parse(values)
