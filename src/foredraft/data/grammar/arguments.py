"""The grammar of a function's arguments, in each format's own syntax.

Where a format writes a string bare, the grammar does too if the string is free or one of a list.
Any value whose schema says more is written as JSON, which llguidance enforces in full, and which
the parser of every format also reads.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.call_formats import GEMMA_QUOTE, ArgumentTags, CallFormat
from foredraft.data.chat.tool_use import Function
from foredraft.data.grammar import schemas
from foredraft.data.grammar.closing import prepared
from foredraft.data.grammar.lark import LarkWriter, quoted

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items"}
_BARE_KEY = r"[\w.-]+"


class ArgumentGrammar:
    """Writes the rules for one function."""

    def __init__(self, lark: LarkWriter, name: str, function: Function) -> None:
        self._lark = lark
        self._name = name
        self._strict = function.strict
        self._root = _as_object(name, function)
        if self._root.get("properties") == {}:  # a function that has no parameters
            self._root.setdefault("additionalProperties", False)
        self._gemma_rules: dict[int, str] = {}  # by the id of a schema, which may contain itself
        self._seen: list[Any] = []  # keeps those ids from being used again

    def expression(self, call_format: CallFormat) -> str:
        if isinstance(call_format.arguments, ArgumentTags):
            return self._tagged(call_format.arguments)
        if call_format.arguments == "gemma":
            return self._gemma(self._root)
        return self._json(self._root)

    def _json(self, schema: Any) -> str:
        """Without `strict`, keywords that llguidance cannot enforce are passed over."""
        options = {} if self._strict else {"lenient": True, "coerce_one_of": True}
        return self._lark.json(schemas.standalone(schema, self._root), **options)

    def _tagged(self, tags: ArgumentTags) -> str:
        lark = self._lark
        closing = tags.after_value.strip()
        after_closing = lark.markup(tags.after_value.partition(closing)[2])
        any_string = f"{lark.text_through(closing)} {after_closing}"

        def member(key: str, schema: Any) -> str:
            values = []
            for each in schemas.alternatives(schema, self._root):
                if schemas.is_any_string(each):
                    values = [any_string]  # any other value's spelling is among those
                    break
                listed = [quoted(text) for text in schemas.listed_strings(each)]
                value = lark.one_of(listed) if listed else self._json(each)
                values.append(f"{value} {lark.markup(tags.after_value)}")
            return f"{lark.markup(tags.before_key + key + tags.before_value)} {lark.one_of(values)}"

        options = schemas.alternatives(self._root, self._root)
        if len(options) == 1 and _lists_its_keys(options[0]):
            return self._members(options[0], member, separator="")
        if self._strict:
            raise ForedraftError(
                f"this model's calls can be strict only for a plain list of properties, which "
                f"{self._name} lacks; simplify its parameters, or drop strict"
            )
        key = f"{lark.markup(tags.before_key)} /{_BARE_KEY}/ {lark.markup(tags.before_value)}"
        return f"({key} {any_string})*"

    def _gemma(self, schema: Any) -> str:
        if id(schema) not in self._gemma_rules:
            name = self._gemma_rules[id(schema)] = self._lark.new_name()
            self._seen.append(schema)
            options = schemas.alternatives(schema, self._root)
            self._lark.define(name, " | ".join(map(self._gemma_value, options)))
        return self._gemma_rules[id(schema)]

    def _gemma_value(self, schema: Any) -> str:
        lark = self._lark
        quote = lark.markup(GEMMA_QUOTE)

        def member(key: str, value: Any) -> str:
            spelled = key if re.fullmatch(_BARE_KEY, key) else json.dumps(key)
            return f'{quoted(spelled)} ":" {self._gemma(value)}'

        if schemas.is_any_string(schema):
            return f"{quote} {lark.text_through(GEMMA_QUOTE)}"
        if listed := schemas.listed_strings(schema):
            return f"{quote} {lark.one_of(map(quoted, listed))} {quote}"
        if _lists_its_keys(schema):
            return '"{" ' + self._members(schema, member, separator='","') + ' "}"'
        is_array = isinstance(schema, dict) and schema.get("type") == "array"
        if is_array and schemas.keywords(schema) == _ARRAY_KEYWORDS:
            item = self._gemma(schema["items"])
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(schema)

    def _members(self, schema: Any, member: Callable[[str, Any], str], separator: str) -> str:
        """An object's members in the schema's order, each left out only if it is not required."""
        lark = self._lark
        required = set(schema.get("required", []))
        from_first = ""  # the members from here on, if none came before
        from_later = ""  # the same after another member, so each with a separator before it
        may_be_empty = True
        for key, value in reversed(schema["properties"].items()):
            this = lark.rule(member(key, value))
            if key in required:
                from_first = lark.rule(f"{this} {from_later}")
                from_later = lark.rule(f"{separator} {this} {from_later}")
                may_be_empty = False
            else:
                from_first = lark.one_of(filter(None, [f"{this} {from_later}", from_first]))
                from_later = lark.rule(f"({separator} {this})? {from_later}")
        return f"{from_first}?" if from_first and may_be_empty else from_first


def _as_object(name: str, function: Function) -> schemas.Schema:
    """The function's schema, narrowed to the objects that it allows. Arguments are always one."""
    root = prepared(function.parameters)
    options = schemas.alternatives(root, root)
    if not any(schemas.may_have_type(each, {}) for each in options):
        if function.strict:
            raise ForedraftError(
                f"the parameters of {name} allow no object; make them a property of one"
            )
        return {"type": "object"}
    all_objects = all(isinstance(each, dict) and each.get("type") == "object" for each in options)
    if "$ref" in root and all_objects:  # beside other keywords, a reference is not followed
        return root
    return {**root, "type": "object"}


def _lists_its_keys(schema: Any) -> bool:
    """Whether the schema is that of an object, and its properties are all that it needs."""
    if not isinstance(schema, dict) or not schemas.keywords(schema) <= _OBJECT_KEYWORDS:
        return False
    properties = schema.get("properties")
    required = schema.get("required", [])
    if schema.get("type", "object") != "object" or not isinstance(properties, dict):
        return False
    if not properties and schema.get("additionalProperties"):
        return False
    return isinstance(required, list) and all(str(name) in properties for name in required)
