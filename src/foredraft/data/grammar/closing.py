"""Barring the keys that a schema does not list, where that lets no invalid value through."""

import copy
import itertools
from typing import Any

from foredraft.data.grammar import schemas
from foredraft.data.grammar.schemas import Schema

_COMBINE = frozenset({"$ref", "anyOf", "oneOf"})
# These assemble an object from parts, or allow more when a schema that they refer to allows less.
_LEFT_OPEN = frozenset({"allOf", "not", "if", "dependentSchemas", "dependencies", "maxContains"})
# Branches are compared in pairs. This bounds the work for one schema, in characters of branches.
_MAX_COMPARED = 1 << 22
_MIN_BRANCH_CHARACTERS = 100


def prepared(schema: Schema) -> Schema:
    """A user's schema as it is enforced."""
    return closed(schemas.without_unknown_formats(schema))


def closed(schema: Schema) -> Schema:
    """The schema in which an object that lists its properties has no others, unless it says so.

    Few authors mean to allow more, and a model that may invent keys often never stops. Whatever
    fits the result fits the schema: where that is in doubt, the schema is left as it is.
    """
    for each in schemas.subschemas(schema):
        if each.keys() & _LEFT_OPEN or ("properties" in each and each.keys() & _COMBINE):
            return schema
    narrowed = copy.deepcopy(schema)
    for each in schemas.subschemas(narrowed):
        _close(each)
        _require_tag(each, narrowed)
    return narrowed if _unions_stay_exclusive(schema, narrowed) else schema


def _close(schema: Schema) -> None:
    properties = _properties(schema)
    needs_others = "minProperties" in schema or not properties.keys() >= set(_required(schema))
    if properties and not needs_others:
        schema.setdefault("additionalProperties", False)


def _require_tag(union: Schema, root: Schema) -> None:
    """pydantic does not require a tag that has a default, but cannot read a union without it."""
    match union:
        case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}}:
            for branch in schemas.alternatives({"oneOf": union["oneOf"]}, root, ("oneOf",)):
                if tag in _properties(branch) and tag not in _required(branch):
                    branch["required"] = [*_required(branch), tag]


def _unions_stay_exclusive(given: Schema, narrowed: Schema) -> bool:
    """Whether what fits a narrowed branch of a `oneOf` surely fits no other branch as given."""
    if "'oneOf'" not in str(given):
        return True
    if not _references_are_plain(given):
        return False
    budget = _MAX_COMPARED
    for union, twin in zip(schemas.subschemas(given), schemas.subschemas(narrowed), strict=True):
        if not isinstance(union.get("oneOf"), list):
            continue
        if not any(each.keys() & {"properties", "$ref"} for each in schemas.subschemas(union)):
            continue  # nothing in it was narrowed
        branches = _branches(union, given)
        budget -= len(branches) * sum(
            max(_MIN_BRANCH_CHARACTERS, len(str(branch))) for _, branch in branches
        )
        if budget < 0:
            return False
        for (index, own), (other_index, other) in itertools.product(
            _branches(twin, narrowed), branches
        ):
            if index != other_index and not _excludes(own, other):
                return False
    return True


def _references_are_plain(root: Schema) -> bool:
    """Whether each `$ref` is a path to one of `subschemas`, so that no union goes unseen."""
    inside = list(schemas.subschemas(root))
    known = set(map(id, inside))
    for each in inside:
        if "$id" in each and each is not root:
            return False
        if "$ref" in each and id(schemas.referred({"$ref": each["$ref"]}, root)) not in known:
            return False
    return True


def _branches(union: Schema, root: Schema) -> list[tuple[int, Schema]]:
    """Each branch's alternatives, with its index. One that is a boolean counts as any value."""
    inherited = {"type": union["type"]} if "type" in union else {}
    return [
        (index, inherited | (each if isinstance(each, dict) else {}))
        for index, branch in enumerate(union["oneOf"])
        for each in schemas.alternatives(branch, root, ("anyOf", "oneOf"))
    ]


def _excludes(own: Schema, other: Schema) -> bool:
    """Whether it is plain that no value fits both."""
    if _differ_in_kind_or_value(own, other):
        return True
    if "object" not in (own.get("type"), other.get("type")):
        return False
    for first, second in ((own, other), (other, own)):
        is_closed = second.get("additionalProperties") is False
        for key in _required(first):
            if key in _properties(second):
                if _differ_in_kind_or_value(_properties(first).get(key), _properties(second)[key]):
                    return True
            elif is_closed and "patternProperties" not in second:
                return True
    return False


def _differ_in_kind_or_value(first: Any, second: Any) -> bool:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return False
    return any(
        facet(first) and facet(second) and facet(first).isdisjoint(facet(second))
        for facet in (_kinds, _values)
    )


def _kinds(schema: Schema) -> set[Any]:
    """Its types, with integers among the numbers. Empty if it does not say."""
    declared = schema.get("type", [])
    kinds = declared if isinstance(declared, list) else [declared]
    return {"number" if kind == "integer" else str(kind) for kind in kinds}


def _values(schema: Schema) -> set[Any]:
    """The only values that it allows. Empty unless it lists them, and all are scalars."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or any(isinstance(each, dict | list) for each in values):
        return set()
    return set(values)


def _properties(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _required(schema: Schema) -> list[str]:
    required = schema.get("required")
    return list(map(str, required)) if isinstance(required, list) else []
