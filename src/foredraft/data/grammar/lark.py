"""Writing a grammar in llguidance's dialect of Lark, for one tokenizer."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from foredraft.core.errors import ForedraftError
from foredraft.data.chat.literal import any_of
from foredraft.data.grammar.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
MAX_CHARACTERS = 1 << 20  # of a whole grammar, in which a tool's schema may stand several times

# With one fixed spelling, a key and its punctuation are forced tokens, and no model can fill its
# answer with white space. A schema's own "x-guidance" overrides this.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance's lexer takes the longest match and never backs up. So fixed text is cut as JSON is,
# or a long piece of it would shut out a JSON answer that begins alike.
_LEXEME = re.compile(r'"[^"]*"|[:,] |\w+|.', re.DOTALL)


class LarkWriter:
    """Collects rules. Each method returns an expression for use in further rules."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those that no text matches in llguidance, by their spelling."""
        self._special_tokens = special_tokens
        self._special_spellings = any_of(special_tokens)
        self._lines: list[str] = []
        self._num_rules = 0
        self._num_characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._num_rules += 1
        return f"rule_{self._num_rules}"

    def define(self, name: str, expression: str) -> None:
        self._num_characters += len(expression)
        if self._num_characters > MAX_CHARACTERS:
            raise ForedraftError(
                f"the grammar would have over {MAX_CHARACTERS:,} characters; give smaller schemas"
            )
        self._lines.append(f"{name}: {expression or json.dumps('')}")

    def rule(self, expression: str) -> str:
        name = self.new_name()
        self.define(name, expression)
        return name

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def markup(self, text: str) -> str:
        """Fixed text, in which a special token's spelling stands for that token."""
        symbols = []
        for piece in self._special_spellings.split(text):
            if piece in self._special_tokens:
                symbols.append(f"<[{self._special_tokens[piece]}]>")
            else:
                symbols += map(quoted, _LEXEME.findall(piece))
        return " ".join(symbols)

    def is_special(self, text: str) -> bool:
        return text in self._special_tokens

    def text_through(self, tag: str) -> str:
        """Any text up to the first `tag`, and the tag, as a token or spelled out."""
        name = self.new_name()
        self.define(f"{name}[lazy]", f"{ANY_TEXT} {quoted(tag)}")
        if self.is_special(tag):
            return self.one_of([name, f"{ANY_TEXT} {self.markup(tag)}"])
        return name

    def json(self, schema: Schema, **options: Any) -> str:
        """`options` are llguidance's, for its compiler of schemas."""
        own = schema.get("x-guidance")
        style = {**_JSON_STYLE, **options, **(own if isinstance(own, dict) else {})}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": style}))

    def terminal(self, expression: str) -> str:
        """One lexeme, in which regular expressions may be joined by & and negated by ~."""
        name = self.new_name().upper()
        self.define(name, expression)
        return name


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """As in JSON Schema, \\d and \\w are ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"
