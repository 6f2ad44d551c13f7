"""Each part of a record's prompt reaches the model, or is named in a warning."""

import json

import pytest
import tiny
from chats import chat_with

from foredraft import ForedraftError
from foredraft.data.readers.examples import BadRecord, Columns, read_examples
from foredraft.data.readers.prompts import encode_prompt

QUESTION = [{"role": "user", "content": "q"}]
ANSWER = {"role": "assistant", "content": "a"}
SYSTEM = {"role": "system", "content": "s"}


@pytest.fixture
def read(tmp_path):
    def read(record, times=1, **columns):
        (tmp_path / "a.jsonl").write_text((json.dumps(record) + "\n") * times)
        first, *_ = read_examples(tmp_path / "a.jsonl", Columns(**columns))
        return first

    return read


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"query": "q", "context": "doc"}, "doc\n\nq"),
        ({"input": "q", "context": ["one", "two"]}, "one\n\ntwo\n\nq"),
        ({"prompt": "Read doc. q", "context": "doc"}, "Read doc. q"),
        ({"instruction": "q", "input": "in", "context": "doc"}, "q\n\nin\n\ndoc"),
        ({"instruction": "q", "input": float("nan")}, "q"),
        ({"question": "q", "System Prompt": "s"}, [SYSTEM, *QUESTION]),
        ({"messages": QUESTION, "system": [{"type": "text", "text": "s"}]}, [SYSTEM, *QUESTION]),
        ({"input": "q", "instructions": "s"}, [SYSTEM, *QUESTION]),
        ({"body": {"system": "s", "messages": QUESTION}}, [SYSTEM, *QUESTION]),
        (
            {"instruction": "q", "history": [["q", "a"]], "system": "s"},
            [SYSTEM, *QUESTION, ANSWER, *QUESTION],
        ),
        ({"prompt": "q", "chat_history": [*QUESTION, ANSWER]}, [*QUESTION, ANSWER, *QUESTION]),
        ({"messages": [{"role": "user", "parts": [{"text": "q"}]}]}, "q"),
        ({"prompt": "q", "id": 3, "source": "web", "reference": "r" * 500}, "q"),
    ],
)
def test_what_belongs_to_the_prompt_is_used(read, caplog, record, prompt):
    assert read(record).prompt == prompt
    assert not caplog.records


@pytest.mark.parametrize(
    ("record", "columns", "name"),
    [
        ({"question": "q", "choices": ["x", "y"]}, {}, "choices"),
        ({"question": "q", "story": "Once. " * 50}, {}, "story"),
        ({"question": "q", "context": "doc"}, {"field": "question"}, "context"),
        ({"messages": QUESTION, "context": "doc"}, {}, "context"),
        ({"messages": [SYSTEM, *QUESTION], "system": "other"}, {}, "system"),
        ({"prompt": "q", "history": [{"me": "x", "you": "y"}]}, {}, "history"),
        ({"prompt": "q", "context": [5, 6]}, {}, "context"),
        ({"prompt": "q", "input": "42"}, {}, "input"),
        ({"text": "q", "input": "doc"}, {}, "input"),
        ({"prompt": "q", "weight": 0}, {}, "weight"),
    ],
)
def test_what_is_not_used_is_named_once(read, caplog, record, columns, name):
    assert not isinstance(read(record, times=3, **columns), BadRecord)
    (logged,) = caplog.records
    assert f"'{name}' is not used" in logged.getMessage() and "line 1" in logged.getMessage()


REPLY = {"choices": [{"message": ANSWER}]}


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"custom_id": "1", "body": {"messages": QUESTION}, "response": {"body": REPLY}}, {}),
        ({"body": {"prompt": "q"}, "response": {"choices": [{"text": "a"}]}}, {}),
        ({"request": json.dumps({"messages": QUESTION}), "response": json.dumps(REPLY)}, {}),
        ({"request.messages": QUESTION, "response.choices": REPLY["choices"]}, {}),
        ({"params": {"messages": QUESTION}, "response": ANSWER}, {}),
        ({"query": "v=2", "request": {"messages": QUESTION}, "response": REPLY}, {}),
        ({"prompt": "q", "chosen": [*QUESTION, ANSWER]}, {"answer_field": "chosen"}),
        ({"messages": [{"type": "human", "data": {"content": "q"}}, ANSWER]}, {}),
        ({"prompt": [{"speaker": "user", "text": "q"}, {"speaker": "bot", "text": "a"}]}, {}),
        ({"turns": [{"content": "q"}], "answer": "a"}, {}),
        (
            {"in": {"Ask": ["x", "q"]}, "out": [{"t": "a"}]},
            {"field": "in.ask.-1", "answer_field": "out[0].t"},
        ),
        ({"job": {"messages": QUESTION, "answer": "a"}}, {"field": "job"}),
        (
            {"a.b": "q", "a": {"b": "other"}, "c": REPLY},
            {"field": "a.b", "answer_field": "c.choices.0.message"},
        ),
    ],
)
def test_nested_fields(read, record, columns):
    found = read(record, **columns)
    assert (found.prompt, found.answer) == ("q", (ANSWER,))


@pytest.mark.parametrize(
    "text",
    ['{"name": "Bo", "role": "user"}', '[{"type": "user", "id": 3}]', json.dumps([SYSTEM, ANSWER])],
)
def test_an_answer_that_is_json_is_text(read, text):
    found = read({"prompt": "q", "response": text})
    assert (found.prompt, found.answer) == ("q", (ANSWER | {"content": text},))


def test_arena_turns_follow_one_another(read):
    assert read({"turns": [{"content": "q"}, {"content": "more"}]}).followups == ("more",)


@pytest.mark.parametrize("text", ["[1, 2]", '["a", "b"]', "[{'a': 1}]", "{}", "[]"])
@pytest.mark.parametrize("field", [None, "prompt"])
def test_a_prompt_that_reads_as_a_list_is_text(read, text, field):
    assert read({"prompt": text}, field=field).prompt == text


def test_a_records_template_options_override_the_flags_but_never_the_template(read):
    chat = chat_with("{{ mood }} {{ tone }}" + tiny.TEMPLATE)
    record = read({"prompt": "q", "chat_template_kwargs": {"mood": "own"}})
    tokens = encode_prompt(record, chat, {"mood": "flag", "tone": "flag"}).tokens
    assert chat.spell(tokens) == "own flag<user>q<end><bot>"
    record = read({"prompt": "q", "chat_template_kwargs": {"chat_template": "x"}})
    with pytest.raises(ForedraftError, match="line 1: its chat_template_kwargs cannot set"):
        encode_prompt(record, chat, {})
