"""A tokenizer's own response template, on dictated replies, since a random model writes none."""

import json

import pytest
import tiny

from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.serve.intake import make_requests
from foredraft.serve.protocol import ChatBody
from foredraft.serve.replies import ChatChoice
from foredraft.serve.worker import ChoiceUpdate

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
FIELDS = {
    "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
    "tool_calls": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
    },
    "content": {"close": "<end>", "content": "text"},
}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tiny.make_target(tmp_path_factory.mktemp("parsed"))
    template = {"start_anchor": "<bot>", "fields": FIELDS}
    tiny.edit_json(folder / "tokenizer_config.json", response_template=template)
    return Setup(folder, None, EngineConfig())


def answer(setup, reply, streams, **settings):
    body = ChatBody(messages=[{"role": "user", "content": "hi"}], tools=TOOLS, **settings)
    (request,) = make_requests(body, setup, DecodingConfig()).requests
    choice, pieces = ChatChoice(request, setup.chat), []
    for token in setup.chat.tokenize(reply + "<end>", special=False):
        request.emit(token, False)
        if streams or request.finish_reason:
            pieces.append(
                choice.piece(
                    ChoiceUpdate(0, request.text.take(), slice(0, 0), request.finish_reason)
                )
            )
    deltas = [piece["delta"] for piece in pieces]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    texts = (
        "".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")
    )
    return (
        *texts,
        [(c["name"], json.loads(c["arguments"])) for c in calls],
        pieces[-1]["finish_reason"],
    )


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" plain é", ("", " plain é", [], "stop")),
        ("<think>\nhm</think>\n\nSo.", ("hm", "So.", [], "stop")),
        (f"Wait.{CALL}{CALL}", ("", "Wait.", [("add", {"a": 1})] * 2, "tool_calls")),
        ("A<tool_call>{oops</tool_call>B", ("", "A<tool_call>{oops</tool_call>B", [], "stop")),
    ],
)
def test_replies_are_parsed_alike_whole_and_streamed(reply, expected, streams, setup):
    assert answer(setup, reply, streams) == expected


def test_a_thought_that_the_template_opens(setup):
    found = answer(setup, "hm</think>So.", True, chat_template_kwargs={"enable_thinking": True})
    assert found == ("hm", "So.", [], "stop")
