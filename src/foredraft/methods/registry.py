"""The table of methods: those in this package, and those that plug-ins declare."""

import importlib
import pkgutil
from collections import Counter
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


def _built_in_methods() -> Iterator[Method]:
    """The `METHOD` of each folder in this package that has one, and its `SUCCESSORS`."""
    for found in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        if not found.ispkg:
            continue
        module = importlib.import_module(found.name)
        if hasattr(module, "METHOD"):
            yield module.METHOD
            yield from getattr(module, "SUCCESSORS", ())  # methods that are built on its model


def _plug_in_methods() -> Iterator[Method]:
    """The methods that installed packages declare as entry points."""
    for entry_point in entry_points(group="foredraft.methods"):
        try:
            method = entry_point.load()
            if not isinstance(method, Method):
                raise TypeError("it is no Method")
        except Exception as error:  # another package's code may raise anything
            raise ForedraftError(
                f"the method {entry_point.value} does not load ({first_line(error):.100}); "
                "mend or uninstall its package"
            ) from None
        yield method


def _find_methods() -> list[Method]:
    """All methods, in the order in which they are listed and asked to recognize files."""
    methods = [*_built_in_methods(), *_plug_in_methods()]
    for name, count in Counter(method.name for method in methods).items():
        if count > 1:
            raise ForedraftError(f"two methods are named {name}; uninstall the package of one")
    # The default method comes first. Any model could be an assistant, so that one comes last.
    others = [method for method in methods if method not in (eagle3.METHOD, assistant.METHOD)]
    return [eagle3.METHOD, *others, assistant.METHOD]


def _architectures_by_model_type(methods: list[Method]) -> dict[str, list[str]]:
    architectures: dict[str, list[str]] = {}
    for method in methods:
        for model_type, names in method.architectures.items():
            architectures.setdefault(model_type, []).extend(names)
    return architectures


def _merge_load_options(methods: list[Method]) -> type[Options]:
    """One options class with `--set` and the fields of every method's `options`."""
    # Two methods may share a class, and a class can be a base only once.
    classes = [method.options for method in methods if method.options is not Options]
    bases: tuple[type[Options], ...] = (*dict.fromkeys(classes), Overrides)
    return create_model("MethodOptions", __base__=bases)


METHODS = _find_methods()
METHOD_CONFIGS = {method.name: method.method_config for method in METHODS if method.method_config}
ARCHITECTURES = _architectures_by_model_type(METHODS)
DEFAULT_METHOD = eagle3.METHOD.name

# `--drafter suffix` is the suffix automaton alone, which has no files.
LOOKUP_NAME = "suffix"
new_lookup = suffix.SuffixLookup
new_pool = suffix.Pool

# `--drafter native` is the MTP modules in the target's own checkpoint.
NATIVE_NAME = mtp.NATIVE
NATIVE_METHOD = mtp.METHOD
open_native = mtp.open_native

# The options for loading a drafter of any method.
if TYPE_CHECKING:  # a type checker cannot follow a class that is made at run time
    MethodOptions = Overrides
else:
    MethodOptions = _merge_load_options(METHODS)


def method_config_of(name: str, options: Mapping[str, Any]) -> MethodConfig:
    """Parse a method's training options. The error for another method's option names its owner."""
    if name not in METHOD_CONFIGS:
        raise ForedraftError(
            f"there is no method {name!r}; choose from {', '.join(METHOD_CONFIGS)}"
        )
    config_class = METHOD_CONFIGS[name]
    for option in options:
        if option in config_class.model_fields:
            continue
        for owner, other_class in METHOD_CONFIGS.items():
            if option in other_class.model_fields:
                raise ForedraftError(f"{flag(option)} is for --method {owner}, not {name}; drop it")
    return config_class.parse(options)


def method_of(files: DrafterFiles) -> Method:
    """The first method that recognizes these files."""
    for method in METHODS:
        if method.recognizes(files):
            return method
    raise ForedraftError(
        f"{files.name} is not a drafter that foredraft reads (its architectures are "
        f"{files.kind.strip()}); give one of type {', '.join(METHOD_CONFIGS)}, a smaller model, "
        f"{NATIVE_NAME} or {LOOKUP_NAME}"
    )


def options_for(method: Method | None, given: Options | None) -> Options:
    """Pick a method's own load options out of `given`, and refuse any that it would ignore.

    `method` is None where no drafter has files, and then none of the options applies.
    """
    names = set(MethodOptions.model_fields)
    own_class = Options
    if method is not None:
        names -= set(Overrides.model_fields)  # `DrafterFiles` applies these, for every method
        own_class = method.options
    values = (given or MethodOptions()).model_dump(include=names, exclude_defaults=True)
    for option in values:
        if option not in own_class.model_fields:
            raise ForedraftError(f"{flag(option)} does not apply to this drafter; drop it")
    return own_class.parse(values)
