"""Reading and rewriting JSON Schemas. A `$ref` is followed only within its own schema."""

from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Keywords that allow and forbid nothing.
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
)
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# To llguidance, which refuses any other.
_KNOWN_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_MAX_ALTERNATIVES = 64  # references may form a cycle, or double at each level
_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def keywords(schema: Schema) -> set[str]:
    """Those that constrain a value. An unknown `format` does not."""
    found = schema.keys() - _ANNOTATIONS
    return found if schema.get("format") in _KNOWN_FORMATS else found - {"format"}


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema, and every one inside it. A property that is named like a keyword is none."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        inner = []
        if keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            inner = list(value.values())
        elif keyword in _HOLD_SCHEMAS:
            inner = value if isinstance(value, list) else [value]
        for each in inner:
            yield from subschemas(each)


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to each of `subschemas`."""
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: _rewritten(each, change) for name, each in value.items()}
        elif keyword in _HOLD_SCHEMAS:
            copy[keyword] = _rewritten(value, change)
    return change(copy)


def without_unknown_formats(schema: Schema) -> Schema:
    """By the standard, a `format` that a validator does not know is only a note."""

    def drop(each: Schema) -> Schema:
        if each.get("format") in _KNOWN_FORMATS:
            return each
        return {keyword: value for keyword, value in each.items() if keyword != "format"}

    return _rewritten(schema, drop)


def standalone(part: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if not isinstance(part, dict):
        return {"allOf": [part]}
    if part is root or not any("$ref" in each for each in subschemas(part)):
        return part

    def move_reference(each: Schema) -> Schema:
        reference = each.get("$ref")
        if isinstance(reference, str) and reference.startswith("#"):
            return {**each, "$ref": "#/$defs/root" + reference[1:]}
        return each

    moved_root = _rewritten(root, move_reference)
    moved_root.pop("$id", None)
    return {**_rewritten(part, move_reference), "$defs": {"root": moved_root}}


def referred(schema: Schema, root: Schema) -> Any:
    """What a schema that is only a local `$ref` stands for. None for any other."""
    reference = schema.get("$ref")
    if keywords(schema) != {"$ref"} or str(reference).partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(str(reference)).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


def alternatives(schema: Any, root: Schema, unions: Collection[str] = ("anyOf",)) -> list[Any]:
    """The schemas of which a value must fit one: references, unions and lists of types, opened."""
    found: list[Any] = []
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not pending:
            return found
        each = pending.pop(0)
        if not isinstance(each, dict):
            found.append(each)
        elif (target := referred(each, root)) is not None:
            pending.append(target)
        elif branches := _sole_union(each, unions):
            pending += branches
        elif keywords(each) == {"type"} and isinstance(each["type"], list):
            pending += [{"type": kind} for kind in each["type"]]
        else:
            found.append(each)
    return [schema]


def _sole_union(schema: Schema, unions: Collection[str]) -> list[Any]:
    """The branches of a schema that has one of these keywords and no other."""
    for keyword in unions:
        if keywords(schema) == {keyword} and isinstance(schema[keyword], list):
            return schema[keyword]
    return []


def is_any_string(schema: Any) -> bool:
    return isinstance(schema, dict) and keywords(schema) == {"type"} and schema["type"] == "string"


def listed_strings(schema: Any) -> list[str]:
    """The values of a schema that allows only certain strings. Empty for any other."""
    if not isinstance(schema, dict) or keywords(schema) - {"type"} not in ({"enum"}, {"const"}):
        return []
    values = schema["enum"] if "enum" in schema else [schema["const"]]
    if isinstance(values, list) and all(isinstance(value, str) and value for value in values):
        return values
    return []


def may_have_type(schema: Any, value: Any) -> bool:
    """Whether the schema leaves room for the value's type. Nothing else is checked."""
    if not isinstance(schema, dict):
        return bool(schema)
    if listed_strings(schema):
        return isinstance(value, str)
    declared = schema.get("type")
    if declared is None:
        return True
    kinds = declared if isinstance(declared, list) else [declared]
    return any(kind in kinds for kind in _JSON_TYPES[type(value)])


def properties_of(schema: Schema) -> dict[str, Any]:
    """The properties of an object's schema, which may be a reference to one."""
    first = next(iter(alternatives(schema, schema)), None)
    properties = first.get("properties") if isinstance(first, dict) else None
    return properties if isinstance(properties, dict) else {}
