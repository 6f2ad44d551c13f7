"""Files as programs and people save them: each gives its prompts, or names what is ambiguous."""

import json
import os
import random

import datasets
import pandas
import pytest

from foredraft import ForedraftError
from foredraft.data.readers import json_files
from foredraft.data.readers import records as reader
from foredraft.data.readers.examples import BadRecord, Columns, read_examples
from foredraft.data.readers.prompts import read_prompts

TEXTS = ["Where do swifts sleep?", "It's 5 o'clock, isn't it"]
RECORDS = [{"prompt": text, "answer": "a"} for text in TEXTS]
CHATS = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]


def prompts(tmp_path, name, text, field=None):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [record.prompt for record in read_prompts(tmp_path / name, field=field)]


@pytest.fixture(params=["held", "streamed"])
def either_parser(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(json_files, "HELD_WHOLE", 0)


@pytest.mark.parametrize("records", [RECORDS, CHATS])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_json_that_pandas_writes(tmp_path, either_parser, records, orient):
    text = pandas.DataFrame(records).to_json(orient=orient)
    assert prompts(tmp_path, "a.json", text) == TEXTS


@pytest.mark.parametrize("records", [RECORDS, CHATS, [{"turns": [text, "more"]} for text in TEXTS]])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_every_table_that_pandas_writes(tmp_path, records, separator):
    assert prompts(tmp_path, "a.csv", pandas.DataFrame(records).to_csv(sep=separator)) == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [
        {"version": 2, "tags": ["x"], "data": RECORDS, "note": {"by": "a script"}},
        {"name": "set", "instances": RECORDS},
        {"questions": TEXTS},
        {"data": {"prompt": TEXTS}},
        {"conversations": CHATS},
        {"question": TEXTS, "id": [1, 2]},
        {"messages": [record["messages"] for record in CHATS]},
        {"first": RECORDS[0], "second": RECORDS[1]},
        [["id", "Prompt"], [1, TEXTS[0]], [2, TEXTS[1]]],
        [record["messages"] for record in CHATS],
    ],
)
def test_records_are_found_in_a_document(tmp_path, either_parser, value, indent):
    assert prompts(tmp_path, "a.json", json.dumps(value, indent=indent)) == TEXTS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "record",
    [
        {"turns": TEXTS},
        {"examples": ["one", "two"], "prompt": TEXTS[0]},
        {"request": CHATS[0]},
        CHATS[0]["messages"],
    ],
)
def test_a_single_record_stays_one(tmp_path, name, record):
    assert prompts(tmp_path, name, json.dumps(record)) == TEXTS[:1]


@pytest.mark.parametrize(
    ("value", "message", "field"),
    [
        ({"prompt": TEXTS, "version": 1}, "pass --field prompt.*rename it turns", "prompt"),
        ({"dev": RECORDS[:1], "test": RECORDS}, "both dev and test.*--field dev", "test"),
        ({"dev": RECORDS[:1], "test": RECORDS}, "both dev and test", "test.prompt"),
        ({"prompt": "Be brief.", "data": RECORDS}, "--field prompt or --field data", "data"),
    ],
)
def test_two_readings_name_the_flag_that_settles_them(tmp_path, value, message, field):
    with pytest.raises(ForedraftError, match=message):
        prompts(tmp_path, "a.json", json.dumps(value))
    assert prompts(tmp_path, "a.json", json.dumps(value), field) == TEXTS


def test_a_broken_document_is_refused_with_its_place(tmp_path, either_parser):
    text = json.dumps(RECORDS, indent=1).replace('"a"\n }\n]', "'a'\n }\n]")
    with pytest.raises(ForedraftError, match="line 8 is not valid JSON"):
        prompts(tmp_path, "a.json", text)


@pytest.mark.parametrize("value", [float("nan"), 2**70])
def test_what_only_python_writes_is_read_up_to_a_limit(tmp_path, monkeypatch, value):
    monkeypatch.setattr(json_files, "HELD_WHOLE", 0)
    records = [RECORDS[0]] * 3000 + [RECORDS[1] | {"id": value}]
    assert prompts(tmp_path, "a.json", json.dumps(records)) == [
        record["prompt"] for record in records
    ]
    monkeypatch.setattr(json_files, "_HELD_AT_MOST", 1000)
    with pytest.raises(ForedraftError, match="not strict JSON after"):
        prompts(tmp_path, "a.json", json.dumps(records))


def test_what_stands_beside_the_records_reaches_each(tmp_path, either_parser):
    text = json.dumps({"system": "s", "items": ["red"], "set": RECORDS[:1]})
    system = {"role": "system", "content": "s"}
    assert prompts(tmp_path, "a.json", text) == [[system, *CHATS[0]["messages"]]]


def test_the_table_that_datasets_writes(tmp_path):
    turns = [{"role": "system", "content": "It's {'a'} ['b' 'c']"}, *CHATS[0]["messages"]]
    for column, value in (("messages", turns), ("prompt", turns), ("input_ids", [*range(40)])):
        datasets.Dataset.from_list([{column: value}]).to_csv(tmp_path / "a.csv")
        assert [record.prompt for record in read_prompts(tmp_path / "a.csv")] == [value]


def test_a_huge_item_is_refused_before_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "HELD_WHOLE", 0)
    monkeypatch.setattr(reader, "RECORD_LIMIT", 1000)
    with pytest.raises(ForedraftError, match="item 2 is longer than 1,000"):
        prompts(tmp_path, "a.json", json.dumps([RECORDS[0], {"prompt": "x" * 2_000_000}]))
    with pytest.raises(ForedraftError, match="item 1 is longer than 1,000"):
        prompts(tmp_path, "a.json", json.dumps({"prompt": "x" * 2_000_000}))


def test_json_lines_that_were_joined_and_a_pipe(tmp_path):
    first, second = map(json.dumps, RECORDS)
    assert prompts(tmp_path, "a.jsonl", f"{first}\ufeff{second},\n{first}\n") == [*TEXTS, TEXTS[0]]
    reading, writing = os.pipe()
    os.write(writing, json.dumps({"data": RECORDS}).encode())
    os.close(writing)
    assert [record.prompt for record in read_prompts(f"/dev/fd/{reading}")] == TEXTS
    os.close(reading)


def test_json_lines_across_the_look_ahead(tmp_path, monkeypatch):
    generator = random.Random(0)
    for look_ahead in range(30, 90):
        monkeypatch.setattr(json_files, "_LOOK_AHEAD", look_ahead)
        texts = ["x" * generator.randint(1, 60) for _ in range(5)]
        text = "\n".join(json.dumps({"prompt": text}) for text in texts)
        assert prompts(tmp_path, "a.jsonl", text) == texts


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "conversation,query\n17,Why?\n18,How?", ["Why?", "How?"]),
        ("a.csv", "messages;question\nmany;Why?", ["Why?"]),
        ("a.csv", "Prompt\n\nid;question\n1;Why?\n2;How?", ["Why?", "How?"]),
        ("a.csv", "Query,the second batch,\nid,prompt,answer\n1,Why?,x", ["Why?"]),
        ("a.csv", "Exported,2026-01-02\nprompt,level\nWhy?,1", ["Why?"]),
        ("a.csv", "prompt,Was it of use?\nWhy is it so?,yes", ["Why is it so?"]),
        ("a.csv", "prompt\nWhy?\nquestion, please\n", ["Why?", "question, please"]),
        ("a.csv", 'prompt\n"Eureka" was said by whom?\n', ['"Eureka" was said by whom?']),
        ("a.tsv", 'id\tprompt\n1\t"Unclosed\n2\tHow?\n3\t"a" b', ['"Unclosed', "How?", '"a" b']),
        ("a.tsv", 'id\tprompt\n1\t"Two\nlines, ""quoted"""\n', ['Two\nlines, "quoted"']),
        ("a.txt", "id\tQuestion\r\n1\tWhy?\r\n".encode("utf-16"), ["Why?"]),
        ("a.csv", "prompt,note\nhello,it is a greeting", ["hello"]),
        ("a.csv", "#,Prompt,GPT-4\n1,Why is it?,It is a long story", ["Why is it?"]),
        ("a.txt", "Fill in\ninput\toutput\nHow?", ["Fill in", "input\toutput", "How?"]),
        ("a.txt", '[{"a": 1}] is what?', ['[{"a": 1}] is what?']),
        ("a.txt", "prompt,answer\nWhy?,x\n", ["Why?"]),
        ("a.txt", "question, please\n[1, 2]\n", ["question, please", "[1, 2]"]),
        ("a.txt", json.dumps(RECORDS, indent=1), TEXTS),
    ],
)
def test_a_header_is_judged_as_a_whole(tmp_path, name, text, expected):
    assert prompts(tmp_path, name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "utterance,kind\nHello,query\nThanks,chat\n"),
        ("a.csv", "n,utterance,kind\n1,Why is that so?,problem\n2,Thanks,chat\n"),
        ("a.txt", "utterance\tkind\nHello\tchat\n"),
    ],
)
def test_a_record_is_never_taken_for_the_header(tmp_path, name, text):
    with pytest.raises(ForedraftError, match="--field"):
        prompts(tmp_path, name, text)
    assert prompts(tmp_path, name, text, "utterance")[0] in ("Hello", "Why is that so?")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Tell a joke,question\nWhy is ice slippery?,science"),
        ("a.csv", "Why is it?,science\nWrite a poem,text\nName a colour,art"),
        ("a.tsv", 'id\tprompt\n1\t"Hello means?\n2\tHe is 6 ft 2"'),
        ("a.jsonl", '{"title": "t", "data": ["a"]}\n' * 2),
        ("a.jsonl", '{"prompt": {"system": "s", "user": "q"}}'),
        ("a.jsonl", '{"body": {"prompt": ["a", "b"]}}'),
        ("a.jsonl", '{"messages": [{"role": "user", "said": "Why is it?"}]}'),
    ],
)
def test_no_text_is_guessed(tmp_path, name, text):
    with pytest.raises(ForedraftError):
        prompts(tmp_path, name, text)


@pytest.mark.parametrize("cell", ["[1 2 ... 9]", "[{'role': 'user', 'content': 'cut", "7"])
def test_a_list_field_with_no_list_is_a_bad_record(tmp_path, cell):
    (tmp_path / "a.tsv").write_text(f"id\tturns\n1\t{cell}\n")
    (record,) = read_examples(tmp_path / "a.tsv", Columns())
    assert isinstance(record, BadRecord) and "list" in str(record)
