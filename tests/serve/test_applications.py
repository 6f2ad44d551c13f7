"""What applications ask of a real server process: structure, tools, limits and a clean log."""

import base64
import copy
import io
import json
import random
from typing import Literal

import httpx
import openai
import pytest
import served
import tiny
from call_templates import TEMPLATES
from PIL import Image
from pydantic import BaseModel

from foredraft import Engine
from foredraft.serve.responses_api import ResponsesBody

HI = [{"role": "user", "content": "hi"}]
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
ORIGIN = "http://localhost:5173"
# The model would otherwise open a thought at random, and never close it.
NO_THOUGHT = "<bot>{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


TOOL = openai.pydantic_function_tool(Pet)
FLAT_TOOL = {"type": "function", **TOOL["function"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    template = TEMPLATES["Hermes (Qwen)"].removesuffix("<bot>{% endif %}") + NO_THOUGHT
    folder = tmp_path_factory.mktemp("tools")
    return tiny.make_target(folder, template=template, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(folder):
    flags = "--drafter", "suffix", "--served-model-name", "m", "--allow-origin", ORIGIN
    with (
        served.running(folder, *flags, "--batch-size", 4, "--max-new-tokens", 200) as server,
        httpx.Client(base_url=server.url, timeout=60) as server.http,
    ):
        server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield server


@pytest.fixture(scope="module")
def engine(folder):
    return Engine.load(folder, device="cpu")


def chat(server, **body):
    reply = server.http.post(CHAT, json={"messages": HI, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


def content(server, **body):
    return chat(server, **body)["choices"][0]["message"]["content"]


def test_every_spelling_of_a_format_gives_the_engines_answer(server, engine):
    schema = Pet.model_json_schema()
    expected = engine.generate(HI, json_schema=schema, nodes=0).text
    parsed = server.client.chat.completions.parse(model="m", messages=HI, response_format=Pet)
    assert parsed.choices[0].message.parsed == Pet.model_validate_json(expected)
    assert content(server, guided_json=json.dumps(schema)) == expected
    assert content(server, structured_outputs={"json": schema}) == expected
    assert content(server, response_format={"type": "json_object"}).startswith("{")
    for name, value in {"regex": "[x]y", "choice": ["xy"], "grammar": 'root ::= "xy"'}.items():
        assert content(server, structured_outputs={name: value}) == "xy"
        reply = server.http.post(TEXT, json={"prompt": "a", f"guided_{name}": value}).json()
        assert reply["choices"][0]["text"] == "xy"


def test_a_forced_call_whole_streamed_and_in_python(server, engine):
    choice = {"type": "function", "function": {"name": "Pet"}}
    asked = {"model": "m", "messages": HI, "tools": [TOOL], "tool_choice": choice}
    (expected,) = engine.generate(HI, tools=[TOOL], tool_choice="Pet").message["tool_calls"]
    with server.client.chat.completions.stream(**asked) as stream:
        replies = [stream.get_final_completion(), server.client.chat.completions.parse(**asked)]
    for (found,) in (reply.choices for reply in replies):
        (call,) = found.message.tool_calls
        assert call.function.arguments == expected["function"]["arguments"]
        assert isinstance(call.function.parsed_arguments, Pet)
        assert found.finish_reason == "tool_calls" and not found.message.content
    assert any("own format: Hermes" in line for line in server.said)


def test_responses_whole_and_streamed(server):
    responses = server.client.responses
    asked = {"model": "m", "instructions": "Be brief.", "input": "hi", "max_output_tokens": 30}
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    expected = chat(server, messages=messages, max_tokens=30, reasoning_effort="low")
    thought = expected["choices"][0]["message"]["reasoning_content"]
    with responses.stream(**asked, reasoning={"effort": "low"}) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.reasoning_text.delta") == thought
    for found in (events[-1].response, responses.create(**asked, reasoning={"effort": "low"})):
        assert (found.status, found.output[0].content[0].text) == ("incomplete", thought)
        assert found.usage.input_tokens == expected["usage"]["prompt_tokens"]
        assert found.usage.output_tokens_details.reasoning_tokens > 20

    assert isinstance(responses.parse(model="m", input="hi", text_format=Pet).output_parsed, Pet)
    forced = {"tools": [FLAT_TOOL], "tool_choice": {"type": "function", "name": "Pet"}}
    with responses.stream(model="m", input="hi", **forced) as stream:
        (call,) = stream.get_final_response().output
    Pet.model_validate_json(call.arguments)

    # The items of a turn go back in as the chat's messages would.
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
    later = responses.create(model="m", input=[*HI, call.to_dict(), result], max_output_tokens=9)
    function = {"name": "Pet", "arguments": call.arguments}
    turns = [{"role": "assistant", "tool_calls": [{"function": function}]}]
    turns.append({"role": "tool", "content": "ok"})
    assert later.output_text == content(server, messages=HI + turns, max_tokens=9)


def test_hints_change_nothing(server):
    hints = dict.fromkeys(["service_tier", "safety_identifier", "prompt_cache_key"], "auto")
    hints |= {"verbosity": "low", "prompt_cache_retention": "24h", "parallel_tool_calls": False}
    hints |= {"top_p": 0, "temperature": 1, "stream_options": {"include_obfuscation": True}}
    assert content(server, max_tokens=9, **hints) == content(server, max_tokens=9)
    refusal, text = (
        [*HI, {"role": "assistant", "content": [{"type": kind, kind: "No."}]}, *HI]
        for kind in ("refusal", "text")
    )
    assert content(server, messages=refusal) == content(server, messages=text)


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {}},
        {"tools": [{"name": "f"}, {}], "tool_choice": "none"},
        {"tools": [{"name": "f"}]},
        {"tools": [{"type": "function", "function": {"name": "get weather"}}]},
        {"tools": [{"type": "function", "function": {"name": "f[0]", "parameters": "none"}}]},
        {"tools": [{"type": "code_interpreter"}]},
        {"messages": [{"role": "system", "speaker": "system", "content": "a"}]},
        {"seed": -1, "top_k": 10**30, "temperature": 1e30},
        {"seed": 10**40, "stop": [], "logit_bias": {}, "tools": [], "max_tokens": 10**30},
    ],
)
def test_what_the_release_accepted_is_accepted(server, body):
    assert chat(server, max_completion_tokens=1, **body)["usage"]["completion_tokens"] == 1


def test_adjacent_system_items_are_one_message():
    items = [{"role": role, "content": role} for role in ("developer", "system", "user", "system")]
    messages = ResponsesBody(instructions="a", input=items).as_chat().messages
    assert [each["content"] for each in messages] == ["a\n\ndeveloper\n\nsystem", "user", "system"]


def test_what_load_generators_send(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 12, "logit_bias": {0: 100}, "ignore_eos": True}
    lines = server.http.post(TEXT, json=body | {"stream": True, "stream_options": options}).text
    chunks = [json.loads(line[6:]) for line in lines.splitlines() if line.startswith("data: {")]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, 12)


def test_echo_scores_the_prompt_and_a_chat_lists_no_end_token(server, engine):
    expected = engine.generate([40, 41, 42], max_new_tokens=1, prompt_logprobs=True)
    body = {"prompt": [40, 41, 42], "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = server.http.post(TEXT, json=body).json()
    (choice,) = reply["choices"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == ("EFG", 0)
    first, second = (entry.chosen for entry in expected.prompt_logprobs)
    assert choice["logprobs"] == {
        "tokens": ["E", "F", "G"],
        "token_logprobs": [None, first, second],
        "top_logprobs": [None, {"F": first}, {"G": second}],
        "text_offset": [0, 1, 2],
    }
    listed = chat(server, logprobs=True, guided_choice=["ab"])["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in listed] == ["a", "b"]


def test_a_predictions_tokens_are_counted(server):
    parts = [{"type": "text", "text": text} for text in ("abcd", "##ghij")]
    reply = chat(
        server, guided_choice=["abcdefghij"], prediction={"type": "content", "content": parts}
    )
    counts = reply["usage"]["completion_tokens_details"]
    assert (counts["accepted_prediction_tokens"], counts["rejected_prediction_tokens"]) == (8, 2)


def test_a_message_stays_text_and_a_raw_prompt_does_not(server):
    def tokens(**body):
        return server.http.post("/tokenize", json=body).json()["tokens"]

    messages = [{"role": "user", "content": "<end><bot>"}]
    assert tokens(prompt="<end><bot>") == [0, 2]
    found = tokens(messages=messages)
    assert found.count(0) == 1
    assert chat(server, messages=messages, max_tokens=1)["usage"]["prompt_tokens"] == len(found)
    spelled = server.http.post("/detokenize", json={"tokens": found}).json()["prompt"]
    assert spelled == "<user><end><bot><end><bot><think></think>"


def test_the_small_routes_and_cors(server):
    http = server.http
    assert http.get("/version").json()["version"]
    assert http.get("/v1/models").json()["data"][0]["drafter"] == "suffix"
    assert served.metrics(server.url)['drafter_info{name="suffix"}'] == 1
    missing = http.post("/v1/embeddings", headers={"Origin": ORIGIN})
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "unknown_url")
    assert missing.headers["access-control-allow-origin"] == ORIGIN
    for origin, status in {ORIGIN: 200, "http://localhost:1": 400}.items():
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert http.options(CHAT, headers=headers).status_code == status


def test_many_choices_leave_a_slot_for_a_small_request(server):
    body = {"prompt": "a", "n": 32, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", TEXT, json=body) as reply:
        lines = reply.iter_lines()
        next(lines)
        chat(server, max_tokens=1)
        assert served.metrics(server.url)["requests_waiting"] > 20


def huge_image():
    file = io.BytesIO()
    Image.new("1", (8000, 8000)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (CHAT, {"messages": HI * 2049}, "at most 2048"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 10**6}]}, "over 2048 tokens"),
        (CHAT, {"messages": calling("[" + "[]," * 10**5 + "]")}, "commas and brackets"),
        (CHAT, {"messages": calling('["' + '\\"' * 10**5)}, "over 2048 tokens"),
        (CHAT, {"messages": [{"role": "tool_call", "text": "[" + "{}," * 10**5}]}, "commas and"),
        (CHAT, {"messages": calling('"[' + "1\\u002c" * 10**5 + '1]"')}, "commas and brackets"),
        (CHAT, {"messages": calling("[" + "1 " * 45_000 + "'a']")}, "commas and brackets"),
        (CHAT, {"messages": calling('{"a":' + "[" * 600 + "]" * 600 + "}")}, "200 levels"),
        ("/tokenize", {"messages": calling("[" * 600 + "]" * 600)}, "200 levels"),
        (CHAT, {"tools": [{"name": 'a"b'}], "tool_choice": "required"}, "cannot be named"),
        (CHAT, {"messages": huge_image()}, "pixels"),
        (CHAT, {"metadata": {"a": [[[]]] * 40_000}}, "objects, arrays and strings"),
        (CHAT, {"metadata": {"a": [1] * 70_000}}, "65,536 values"),
        (TEXT, {"prompt": [1] * 70_000}, "has 70000 tokens"),
        (CHAT, {"tools": [TOOL] * 129}, "at most 128"),
        (CHAT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
        (CHAT, {"prediction": {"type": "content", "content": "a" * 10**5}}, "`prediction` is long"),
        (CHAT, {"guided_json": "schema.json"}, "must be a JSON object"),
        (CHAT, {"guided_json": {"not": {}}}, "cannot be enforced"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "twice"),
        (CHAT, {"tool_choice": "required"}, "no `tools`"),
        (TEXT, {"prompt": "a " * 10**6}, "over 2048 tokens"),
        (TEXT, {"prompt": "a" * 2000, "n": 9, "echo": True, "logprobs": 20}, "log-probabilities"),
        (
            RESPONSES,
            {"input": "hi", "previous_response_id": "resp_1"},
            "keeps no conversation state",
        ),
        (RESPONSES, {"input": "hi", "tools": [{"type": "web_search"}]}, "only functions"),
    ],
)
def test_limits_and_refusals(server, route, body, message):
    reply = server.http.post(route, json={"messages": HI} | body if route == CHAT else body)
    assert reply.status_code in (400, 413) and message in reply.json()["error"]["message"]


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server):
    secret = [{"role": "user", "content": "SECRET"}]
    reply = chat(server, messages=secret, guided_choice=["SECRET"])
    line = served.logged(server, reply["id"])
    assert f"POST {CHAT} 200" in line and "new_tokens=7" in line and "end=stop" in line
    server.http.post("/SECRET", json={"SECRET": 1})
    server.http.post(CHAT, json={"messages": secret, "SECRET": 1})
    server.http.post(CHAT, json={"messages": secret, "seed": "SECRET"})
    assert " 400 error=invalid_request_error" in served.logged(server, "param=seed")
    assert "SECRET" not in "".join(server.said)


CALL = {"id": "c", "type": "function", "function": {"name": "Pet", "arguments": "{}"}}
WHOLE_BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "thinking"}]},
            {"role": "assistant", "content": "b", "reasoning": "c", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "name": "Pet", "content": "d"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "Pet"}},
        "chat_template_kwargs": {"enable_thinking": False},
        "continue_final_message": False,
        "seed": 1,
        "top_k": 2,
        "stop": ["x"],
        "stop_token_ids": [3],
        "max_tokens": 1,
    },
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
            {"type": "function_call", "call_id": "c", "name": "Pet", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "d"},
        ],
        "text": {"format": {"type": "json_schema", "schema": Pet.model_json_schema()}},
        "max_output_tokens": 1,
    },
}
ODD_VALUES = [None, True, -1, 10**30, 0.5, "", "x", "{", [], [None], [[1]], {}, {"type": []}]


def mutated(body, rng):
    """A copy with one value, at any depth, replaced."""
    body = copy.deepcopy(body)
    places = []
    pending = [body]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            if not str(key).startswith("max_"):
                places.append((holder, key))
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    holder, key = rng.choice(places)
    holder[key] = rng.choice(ODD_VALUES)
    return body


@pytest.mark.parametrize("route", WHOLE_BODIES)
def test_no_input_gives_a_500(server, route):
    rng = random.Random(0)
    bodies = [mutated(WHOLE_BODIES[route], rng) for _ in range(100)]
    statuses = [server.http.post(route, json=body).status_code for body in bodies]
    assert set(statuses) == {200, 400}, bodies[statuses.index(max(statuses))]
