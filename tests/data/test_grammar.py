"""Schemas, regular expressions and grammars: what they allow, and which are refused."""

import json
import socket
from typing import Literal

import jsonschema
import pytest
import tiny
from call_templates import model_with, request_for, write_randomly
from pydantic import BaseModel, Field

from foredraft import ForedraftError
from foredraft.data.chat.template import PromptTooLong
from foredraft.data.grammar import constraint
from foredraft.data.grammar.closing import closed

NODE = {"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}}}
PET = {
    "oneOf": [
        {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}
        for kind in ("cat", "dog")
    ]
}
PARTS = {
    "allOf": [
        {"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"
    ]
}
NAMED_LIKE_KEYWORDS = {
    "type": "object",
    "properties": {
        "format": {"type": "string", "format": "path"},
        "properties": {"const": {"format": 1}},
    },
    "required": ["format", "properties"],
}


@pytest.fixture(scope="module")
def model():
    return model_with(tiny.TEMPLATE)


def random_answers(model, count=6, **options):
    for seed in range(count):
        request = request_for(model, **options)
        write_randomly(request, model.chat, seed)
        assert request.finish_reason == "stop"
        yield request.text.text


@pytest.mark.parametrize("schema", [NODE, PET, PARTS, NAMED_LIKE_KEYWORDS])
def test_any_answer_validates(model, schema):
    for text in random_answers(model, json_schema=schema):
        value = json.loads(text)
        jsonschema.validate(value, schema)
        assert "properties" not in schema or value.keys() <= schema["properties"].keys()


@pytest.mark.parametrize(
    "options",
    [
        {"regex": r"^a/?$"},
        {"choice": ["a", "a/"]},
        {"grammar": 'start: "a" "/"?'},
        {"grammar": 'root ::= "a" slash?\nslash ::= [/]'},
    ],
)
def test_every_kind_of_format(model, options):
    assert set(random_answers(model, 12, **options)) == {"a", "a/"}


def test_min_tokens_bars_the_end_unless_the_grammar_has_nothing_else(model):
    assert {len(text) for text in random_answers(model, regex="a{1,6}", min_tokens=5)} == {5, 6}
    assert set(random_answers(model, 1, regex="a{1,2}", min_tokens=5)) == {"aa"}


CHAIN = "start: r0\n" + "".join(f'r{n}: r{n + 1} "a"?\n' for n in range(9000)) + 'r9000: "a"'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "text"}}, "text"),
        ({"json_schema": {"$ref": "#"}}, "no text fits it"),
        ({"json_schema": {"description": "x" * 300_000}}, "262,144 characters"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "no grammar"}, "neither Lark"),
        ({"grammar": CHAIN}, "nests too deeply"),  # it overflows llguidance's stack
        ({"regex": "a", "ignore_eos": True}, "ignore-eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_and_harms_no_later_grammar(model, options, message):
    with pytest.raises(ForedraftError, match=message) as refused:
        request_for(model, **options)
    assert "\n" not in str(refused.value)
    assert set(random_answers(model, 1, regex="ok")) == {"ok"}


def test_a_reference_fetches_nothing(model, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for reference in (address, (tmp_path / "schema.json").as_uri()):
            with pytest.raises(ForedraftError, match="does not fetch"):
                request_for(model, json_schema={"$ref": reference})
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_grammar_that_is_slow_to_follow_fails_its_request(model, monkeypatch):
    request = request_for(model, regex="a*")
    clock = iter(range(10**6))
    monkeypatch.setattr(constraint.time, "thread_time", lambda: 0.05 * next(clock))
    while not request.finish_reason:
        request.emit(model.chat.token_id("a"), from_draft=False)
    assert "10 ms a token" in request.failure and request.num_new_tokens == 6


def test_a_text_far_past_the_limit_is_not_tokenized_whole(model, monkeypatch):
    lengths = []
    tokenize = model.chat.tokenize

    def counting(text, special):
        lengths.append(len(text))
        return tokenize(text, special)

    monkeypatch.setattr(model.chat, "tokenize", counting)
    with pytest.raises(PromptTooLong):
        request_for(model, "word " * 1_000_000)
    assert 100_000 < sum(lengths) < 120_000  # the context, in tokens of one byte


def having(key, required=True):
    return {"type": "object", "properties": {key: {"const": 1}}, "required": [key] * required}


DEFINED = {"$defs": {"a": having("a"), "b": having("b", required=False)}}
REFERENCES = [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}]


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": list(DEFINED["$defs"].values())},
        {"oneOf": REFERENCES, **DEFINED},
        {"$ref": "#/other", "other": {"oneOf": REFERENCES}, **DEFINED},
        {"not": REFERENCES[1], **DEFINED},
        {"if": REFERENCES[1], "then": False, **DEFINED},
    ],
)
def test_closing_objects_lets_no_invalid_answer_through(model, schema):
    for each in (schema, closed(schema)):
        assert not jsonschema.Draft202012Validator(each).is_valid({"a": 1})
    with pytest.raises(ForedraftError, match="cannot be enforced"):
        request_for(model, json_schema=schema)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    tame: bool = True


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


def test_unions_whose_branches_can_be_told_apart_stay_closed(model):
    texts = set(random_answers(model, 12, json_schema={"oneOf": [having("a"), having("b")]}))
    assert texts == {'{"a": 1}', '{"b": 1}'}
    texts = set(random_answers(model, 12, json_schema=Home))
    assert {type(Home.model_validate_json(text).pet) for text in texts} == {Cat, Dog}
    assert all(json.loads(text)["pet"].keys() <= {"kind", "tame"} for text in texts)
