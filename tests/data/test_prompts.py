import json

import pytest

from foredraft import ForedraftError
from foredraft.data.prompts import read_prompts

TEXTS = ["café\u2028au lait", "two"]
CLEAN = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", CLEAN.encode()),
        ("a.jsonl", CLEAN.encode("utf-8-sig")),
        ("a.jsonl", CLEAN.encode("utf-16")),
        ("a.jsonl", CLEAN.replace("\n", "\r\n\r\n").encode()),
        ("a.jsonl", CLEAN.replace('"prompt"', '" Prompt"').encode()),
        ("a.txt", CLEAN.encode()),
        ("a.txt", "\n\n".join(TEXTS).encode()),
        ("a.json", json.dumps([{"turns": [text, "later"]} for text in TEXTS], indent=2).encode()),
        ("a.json", json.dumps(TEXTS).encode()),
    ],
)
def test_the_same_prompts_however_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [row.prompt for row in read_prompts(tmp_path / name)] == TEXTS


def test_conversations_lose_their_answer_and_instructions_keep_their_input(tmp_path):
    turns = [{"Role": "USER", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    rows = [{"messages": turns, "category": "chat"}, {"instruction": "Add.", "input": "1, 2"}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [(row.prompt, row.category) for row in read_prompts(path)] == [
        ([{"role": "user", "content": "hi"}], "chat"),
        ("Add.\n\n1, 2", "uncategorized"),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no prompts"),
        (b"[]\n \n", "holds no prompts"),
        (CLEAN.encode() + b'\n{"prompt": "cut', "line 4 does not start valid JSON"),
        (CLEAN.encode() + b'{"text": "x"}', "line 3 has none of the fields"),
        (b'{"prompt": " "}', "line 1 has no text"),
        (b'{"prompt": 5}', "line 1 has no text"),
        (b'{"prompt": "caf\xe9"}', "save it as UTF-8"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ForedraftError, match=message):
        read_prompts(tmp_path / "a.jsonl")
