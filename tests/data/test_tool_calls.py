"""Each spelling of a tool call becomes the model's own, or its record is skipped and counted."""

import json

import pytest
from chats import chat_with, scored

from foredraft.datagen.options import DataConfig
from foredraft.datagen.tasks import Tasks
from foredraft.distributed.group import SINGLE_RANK

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ARGUMENTS = {"x": 2}
TEXT = json.dumps(ARGUMENTS)
CALL = {"name": "f", "arguments": ARGUMENTS}
RESULT = {"role": "tool", "content": "ok"}


def says(**fields):
    return {"role": "assistant", **fields}


def shows(role, **part):
    return {"role": role, "content": [part]}


SPELLINGS = {
    "OpenAI": [says(tool_calls=[{"function": CALL | {"arguments": TEXT}}]), RESULT],
    "encoded twice": [says(tool_calls=[CALL | {"arguments": json.dumps(TEXT)}]), RESULT],
    "as Python prints": [says(tool_calls=[CALL | {"arguments": repr(ARGUMENTS)}]), RESULT],
    "a table's cell": [says(tool_calls=json.dumps([CALL])), RESULT],
    "no list": [says(tool_calls=CALL), RESULT],
    "OpenAI's old": [says(function_call=CALL), {"role": "function", "content": "ok"}],
    "LangChain": [{"type": "ai", "tool_calls": [{"name": "f", "args": ARGUMENTS}]}, RESULT],
    "Llama": [says(tool_calls=[{"name": "f", "parameters": ARGUMENTS}]), RESULT],
    "ShareGPT": [
        {"from": "function_call", "value": json.dumps([CALL])},
        {"from": "observation", "value": "ok"},
    ],
    "Swift": [
        {"role": "tool_call", "content": json.dumps(CALL)},
        {"role": "tool_response", "content": "ok"},
    ],
    "Anthropic": [
        shows("assistant", type="tool_use", id="1", name="f", input=ARGUMENTS),
        shows("user", type="tool_result", content=[{"type": "text", "text": "ok"}]),
    ],
    "Gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": "ok"}}]},
    ],
    "Bedrock": [
        shows("assistant", toolUse={"name": "f", "input": ARGUMENTS}),
        shows("user", toolResult={"content": [{"text": "ok"}]}),
    ],
    "Responses": [
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": TEXT},
        {"type": "function_call_output", "call_id": "1", "output": "ok"},
    ],
    "LlamaIndex": [says(tool_calls=[{"tool_name": "f", "tool_kwargs": ARGUMENTS}]), RESULT],
    "Mistral's text": [says(content=f"[TOOL_CALLS] {json.dumps([CALL])}"), RESULT],
    "Llama's text": [says(content=f"<function=f>{TEXT}</function>"), RESULT],
    "Hermes": [says(content=f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"), RESULT],
    "Glaive": [says(content=f"""<functioncall> {{"name": "f", "arguments": '{TEXT}'}}"""), RESULT],
}


@pytest.fixture
def tasks_of(target, tmp_path):
    def tasks_of(conversations, template=TEMPLATE, answers="data"):
        records = [[{"role": "user", "content": "q"}, *c, says(content="a")] for c in conversations]
        (tmp_path / "a.json").write_text(json.dumps([{"messages": record} for record in records]))
        chat, options = chat_with(template), DataConfig(answers=answers)
        tasks = Tasks(
            str(tmp_path / "a.json"), chat, target.spec, options, SINGLE_RANK, can_answer=False
        )
        return tasks, list(tasks.pending(None))

    return tasks_of


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_text(tasks_of, name):
    tasks, (task,) = tasks_of([SPELLINGS[name]])
    (found,) = task.given
    text = '<|user|>q<end><|assistant|>f({"x": 2})<end><|tool|>ok<end><|assistant|>a<end>'
    assert tasks.chat.spell(found.tokens) == text
    assert scored(tasks.chat, (found.tokens, found.mask)) == ['f({"x": 2})<end>', "a<end>"]


@pytest.mark.parametrize(
    "broken",
    [
        says(tool_calls=[CALL, CALL | {"arguments": '{"x": '}]),
        says(tool_calls=[CALL | {"arguments": "[2]"}]),
        says(tool_calls=[{"arguments": TEXT}]),
        says(tool_calls=[{"name": "f", "with": ARGUMENTS}]),
        says(toolInvocations=[CALL]),
        says(content='<tool_call>{"name": "f", "argum'),
        {"from": "function_call", "value": "f(x=2)"},
    ],
)
def test_a_broken_call_costs_its_own_record_and_is_counted(tasks_of, broken, caplog):
    tasks, found = tasks_of([[broken, RESULT], SPELLINGS["OpenAI"]])
    assert len(found) == 1 and tasks.skipped.total() == 1
    assert "item 1" in caplog.text


def test_a_broken_call_in_a_prompt_leaves_the_others_as_objects(tasks_of):
    turn = says(tool_calls=[CALL | {"arguments": TEXT}, CALL | {"arguments": '{"x'}])
    tasks, (task,) = tasks_of([[turn, RESULT]], answers="target")
    assert r'f({"x": 2})f("{\"x")' in tasks.chat.spell(task.prompt.tokens)


def test_calls_that_the_template_drops_are_not_trained_as_silence(tasks_of):
    deaf = TEMPLATE.replace("m.tool_calls or []", "[]")
    tasks, (task,) = tasks_of([SPELLINGS["OpenAI"], SPELLINGS["Hermes"]], deaf)
    assert tasks.skipped["with an unusable tool call"] == 1
    assert "<tool_call>" in tasks.chat.spell(task.given[0].tokens)  # where this model has them


def test_a_template_may_print_a_calls_id_in_place_of_its_name(tasks_of):
    by_id = TEMPLATE.replace("c.function.name", "c.id")
    tasks, (task,) = tasks_of([SPELLINGS["Responses"]], by_id)
    assert '1({"x": 2})' in tasks.chat.spell(task.given[0].tokens)
