import csv
import datetime
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from foredraft import ForedraftError
from foredraft.data.chat.images import image_sources
from foredraft.data.readers import records as reader
from foredraft.data.readers.examples import BadRecord, Columns, read_examples
from foredraft.data.readers.prompts import read_prompts

TEXTS = ["café\u2028au lait", 'two; "three", four']
RECORDS = [{"prompt": text, "id": 7} for text in TEXTS]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("prompt", "id")):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([header, *(record.values() for record in RECORDS)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", CLEAN.encode()),
        ("a.jsonl", CLEAN.encode("utf-8-sig")),
        ("a.jsonl", CLEAN.encode("utf-16")),
        ("a.jsonl", CLEAN.replace("\n", "\r\n\r\n").encode()),
        ("a.jsonl", CLEAN.replace('"prompt"', '" Prompt"').encode()),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode("utf-16"))),
        ("a", CLEAN.encode()),
        ("a.txt", CLEAN.encode()),
        ("a.txt", "\n\n".join(TEXTS).encode()),
        ("a.json", json.dumps([{"turns": [text, "later"]} for text in TEXTS], indent=2).encode()),
        ("a.json", json.dumps(TEXTS).encode()),
        ("a.json", json.dumps({"data": RECORDS}, indent=1).encode()),
        ("a.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode()),
        ("a.csv", table().encode("utf-8-sig")),
        ("a.CSV", ("Our prompts;\n;\n" + table(";", ("PROMPT ", "Id")) + ";\n\n").encode()),
        ("a.csv", ("prompt\n" + "\n".join(TEXTS)).encode()),
        ("a.tsv", table("\t").encode("utf-16")),
    ],
)
def test_the_same_prompts_however_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [record.prompt for record in read_prompts(tmp_path / name)] == TEXTS


def test_parquet_a_folder_and_data_sets(tmp_path, monkeypatch):
    (folder := tmp_path / "parts").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[:1]), folder / "0.parquet")
    (folder / "1.jsonl").write_text(json.dumps(RECORDS[1]))
    (folder / "README.txt").write_text("not a prompt")
    data, asked = datasets.Dataset.from_list(RECORDS), []
    data.save_to_disk(tmp_path / "saved")
    splits = {"train": data.select([0]), "dev": data.to_iterable_dataset()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: asked.append((a, k)) or splits)
    for source in (folder, tmp_path / "saved", "someone/chats:en:dev"):
        assert [record.prompt for record in read_prompts(source)] == TEXTS
    assert asked == [(("someone/chats", "en"), {"streaming": True})]
    with pytest.raises(ForedraftError, match="has the splits train, dev"):
        read_prompts("someone/chats:test")


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        (
            {"messages": [{"Role": "USER", "content": "q"}, {"role": "assistant", "content": "a"}]},
            {},
        ),
        ({"conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "a"}]}, {}),
        (
            [
                {"content": [{"type": "text", "text": "q"}], "role": "user"},
                {"from": "gpt", "value": "a"},
            ],
            {},
        ),
        ({"instruction": "q", "input": "", "output": "a"}, {}),
        ({"Question": "q", "Answer": "a"}, {}),
        ({"prompt": [{"role": "user", "content": "q"}], "completion": "a"}, {}),
        ({"x": "q", "y": "a", "prompt": "other"}, {"field": "X", "answer_field": "y"}),
    ],
)
def test_one_conversation_in_each_schema(tmp_path, record, columns):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    (found,) = read_examples(path, Columns(**columns))
    assert (found.prompt, found.answer) == ("q", ({"role": "assistant", "content": "a"},))


def test_instructions_keep_their_input_and_records_their_category(tmp_path):
    record = {"instruction": "Add.", "input": "1, 2", "category": "maths"}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert [(record.prompt, record.category) for record in read_prompts(path)] == [
        ("Add.\n\n1, 2", "maths")
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b"", "holds no prompts"),
        ("a.jsonl", b"[]\n \n", "holds no prompts"),
        ("a.jsonl", CLEAN.encode() + b'\n{"prompt": "cut', "line 4 does not start valid JSON"),
        (
            "a.jsonl",
            CLEAN.encode() + b'{"body": "x"}',
            r"line 3 has no text.*\(body\) with --field",
        ),
        ("a.jsonl", b'{"prompt": " "}', "line 1 has no text"),
        ("a.jsonl", b'{"prompt": 5}', "line 1 has no text"),
        ("a.jsonl", b'{"prompt": "caf\xe9"}', "save it as UTF-8"),
        ("a.jsonl", b'{"prompt": "a", "question": "b"}', "both prompt and question"),
        ("a.jsonl", b'[{"role": "narrator", "content": "a"}]', "role is 'narrator'"),
        ("a.json", b'[{"prompt": "a"},', "ends inside its array"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "cannot read"),
        ("a.csv", b"one,two\na,b", "no header that names a known column"),
        ("a.csv", b"prompt,Prompt\na,b", "two columns named prompt"),
        ("a.csv", b"id,prompt\n1,a, b", "line 2 has more cells"),
        ("a.parquet", b"PAR1", "cannot read"),
        ("a.xlsx", b"PK\x03\x04 sheet", "cannot tell the format"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ForedraftError, match=message):
        read_prompts(tmp_path / name)


def test_a_bad_record_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "RECORD_LIMIT", 300_000)
    bad = [b'{"messages": [', b'{"prompt": "\xff"}', b'{"prompt": "' + b"x" * 900_000 + b'"}']
    (path := tmp_path / "a.jsonl").write_bytes(b"".join(b + b'\n{"prompt": "ok"}\n' for b in bad))
    records = list(read_examples(path, Columns()))
    assert [record.prompt for record in records[1::2]] == ["ok"] * 3
    assert all(isinstance(record, BadRecord) for record in records[::2])
    for record, message in zip(
        records[::2], ["1 does not", "3 is not valid", "5 is longer"], strict=True
    ):
        assert f"line {message}" in str(record)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    record = {"prompt": "x" * 2000}
    texts = {"a.json": json.dumps([record] * 12000), "a.jsonl": (json.dumps(record) + "\n") * 12000}
    (tmp_path / name).write_text(texts.get(name) or "prompt\n" + (record["prompt"] + "\n") * 12000)
    tracemalloc.start()
    count = sum(1 for _ in read_examples(tmp_path / name, Columns()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 12000 and peak < 4e6


def test_a_column_that_json_lacks_does_no_harm(tmp_path):
    records = [record | {"when": datetime.date(2020, 1, 2), "raw": b"x"} for record in RECORDS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert [record.prompt for record in read_prompts(tmp_path / "a.parquet")] == TEXTS


def test_a_data_sets_images_stay_bytes(tmp_path):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    data = datasets.Dataset.from_list([{"prompt": "q", "images": [{"bytes": file.getvalue()}]}])
    data.cast_column("images", datasets.Sequence(datasets.Image())).save_to_disk(tmp_path / "a")
    (record,) = read_prompts(tmp_path / "a")
    assert image_sources(record.prompt) == [file.getvalue()]


def test_a_named_field_may_hold_a_prompt_that_reads_as_json(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"x": '{"a": 1}'}))
    assert [record.prompt for record in read_examples(path, Columns(field="x"))] == ['{"a": 1}']
