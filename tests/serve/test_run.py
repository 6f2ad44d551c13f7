"""The official client against a real server process."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import served
import tiny
import torch

from foredraft import train_drafter
from foredraft.cli.main import main
from foredraft.engine.runner import Runner

KEY = {"Authorization": "Bearer secret"}
HI = [{"role": "user", "content": "hi"}]
# With the end token barred, a request runs for as long as it may.
ENDLESS = {"prompt": [9], "max_tokens": 10**6, "logit_bias": {0: -100}}


@pytest.fixture(scope="module")
def server(target_folder, drafter_folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "traffic.jsonl"
    flags = "--api-key", "secret", "--served-model-name", "m", "--max-body-mb", 0.01
    flags += "--log-conversations", log, "--drafter", drafter_folder, "--depth", 3
    with served.running(target_folder, *flags) as server:
        server.client, server.log = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret"),
            log,
        )
        yield server


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_chat_has_the_engines_answer_and_counts_guesses(server, plain):
    messages = [{"role": "user", "content": tiny.PROMPTS[1]}]
    reply = server.client.chat.completions.create(model="m", messages=messages, max_tokens=40)
    expected, usage = plain.generate(messages, max_new_tokens=40), reply.usage
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        expected.text,
        "length",
    )
    assert (usage.prompt_tokens, usage.completion_tokens) == (25, 40)
    guesses = usage.completion_tokens_details
    assert 5 < guesses.accepted_prediction_tokens < 40 and guesses.rejected_prediction_tokens > 0
    figures = served.metrics(server.url, **KEY)
    assert (
        0 < figures['draft_accepted_total{depth="2"}'] < figures['draft_accepted_total{depth="1"}']
    )
    assert [model.id for model in server.client.models.list()] == ["m"]


def test_streams_never_split_a_character(server, plain):
    """The bias leaves only the two bytes of é, each a token of its own."""
    pair = tiny.byte_tokenizer().encode("é")
    settings = {"logit_bias": dict.fromkeys(pair, 100), "frequency_penalty": 2, "max_tokens": 60}
    settings |= {"model": "m", "messages": HI, "logprobs": True}
    whole = server.client.chat.completions.create(**settings).choices[0]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.chat.completions.create(**settings, **options)
    data = bytes(byte for row in whole.logprobs.content for byte in row.bytes)
    assert (
        whole.message.content == data.decode(errors="replace")
        and whole.message.content.count("é") > 5
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    assert [
        row for chunk in chunks for row in chunk.choices[0].logprobs.content
    ] == whole.logprobs.content
    assert (len(chunks) > 5, last.choices, last.usage.completion_tokens) == (True, [], 60)


def test_completions_with_seeds_stops_and_logprobs(server, plain, target_folder):
    prompt, sampling = list(range(20, 30)), {"temperature": 0.9, "top_p": 0.9, "seed": 3}
    expected = plain.generate_batch([prompt] * 2, max_new_tokens=30, **sampling)
    reply = server.client.completions.create(
        model="m", prompt=prompt, max_tokens=30, n=2, logprobs=2, **sampling
    )
    assert [choice.text for choice in reply.choices] == [each.text for each in expected]
    ids = torch.tensor([prompt + expected[0].token_ids])
    scores = tiny.reference(target_folder)(ids).logits[0, 9:-1].log_softmax(-1)
    theirs = scores.gather(1, ids[0, 10:, None])[:, 0].tolist()
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(theirs, abs=1e-3)
    stop = next(each for each in expected[0].text[8:] if each.isascii())
    chunks = server.client.completions.create(
        model="m", prompt=prompt, max_tokens=30, stop=stop, stream=True, **sampling
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0].text.partition(stop)[0]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"best_guess": 1}, 400, "best_guess is not supported"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"tools": [{"type": "function"}]}, 400, "tool calls"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"content": "x"}]}, 400, "role"),
        ({"messages": IMAGE}, 400, "data: URL"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, 400, "context of 256"),
        ({"messages": [{"role": "user", "content": "x" * 20000}]}, 413, "10,000 bytes"),
        ({"model": "other"}, 404, "this server has m"),
        ("{", 400, "JSON"),
        ("[]", 400, "object"),
    ],
)
def test_errors_have_openais_shape(body, status, message, server):
    content = body if isinstance(body, str) else json.dumps({"messages": HI} | body)
    reply = httpx.post(f"{server.url}/v1/chat/completions", content=content, headers=KEY)
    assert reply.status_code == status and message in reply.json()["error"]["message"]
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_only_health_needs_no_key(server):
    codes = [
        httpx.get(server.url + path).status_code for path in ("/health", "/metrics", "/v1/models")
    ]
    assert codes == [200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="secreT").completions.create(model="m", prompt="a")


def test_concurrent_clients_get_solo_answers_and_their_log_trains(
    server, plain, target_folder, tmp_path
):
    def ask(seed):
        messages = [{"role": "user", "content": f"question {seed % 5}"}]
        settings = {"model": "m", "temperature": 0.7, "seed": seed, "max_tokens": 20 + seed}
        return server.client.chat.completions.create(messages=messages, **settings)

    with ThreadPoolExecutor(12) as pool:
        for seed, reply in enumerate(pool.map(ask, range(24))):
            solo = plain.generate(
                f"question {seed % 5}", temperature=0.7, seed=seed, max_new_tokens=20 + seed
            )
            assert reply.choices[0].message.content == solo.text
    result = train_drafter(target_folder, tmp_path, data=server.log, answers="data", epochs=1)
    assert result.conversations >= 20 and server.log.stat().st_mode & 0o077 == 0


def test_the_queue_dropped_clients_and_draining(tmp_path):
    target = tiny.make_target(tmp_path, max_position_embeddings=1 << 17)
    flags = "--batch-size", 2, "--max-queue", 1, "--no-share-prefixes"
    with served.running(target, *flags) as server, httpx.Client(base_url=server.url) as client:

        def opened(body):
            request = client.build_request("POST", "/v1/completions", json=body | {"stream": True})
            return client.send(request, stream=True)

        def state():
            figures = served.metrics(server.url)
            return [
                figures[name] for name in ("requests_running", "requests_waiting", "slots_taken")
            ]

        streams = [opened(ENDLESS) for _ in range(3)]
        until(lambda: state() == [2, 1, 2])
        assert client.post("/v1/completions", json=ENDLESS).status_code == 429
        streams.pop().close()  # one that has been sent nothing yet
        until(lambda: state() == [2, 0, 2])
        streams.pop().close()
        until(lambda: state() == [1, 0, 1])
        with pytest.raises(httpx.ReadTimeout):
            client.post("/v1/completions", json=ENDLESS, timeout=0.3)
        until(lambda: served.metrics(server.url).get('requests_total{outcome="cancelled"}') == 3)

        lasting = opened(ENDLESS | {"max_tokens": 1500})
        server.process.send_signal(signal.SIGTERM)
        until(lambda: client.get("/health").status_code == 503)
        assert client.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        *_, last, done = filter(None, lasting.iter_lines())
        assert '"finish_reason": "length"' in last and done == "data: [DONE]"
        streams.pop().close()
        assert server.process.wait(60) == 0
        server.reader.join()
        assert "Traceback" not in "".join(server.said)


def test_a_port_in_use_gets_one_line(server, target_folder, capsys):
    assert main(["serve", str(target_folder), "--port", server.url.rpartition(":")[2]]) == 2
    assert "cannot listen" in capsys.readouterr().err


def test_a_long_prompt_has_openais_code(server):
    with pytest.raises(openai.BadRequestError) as refused:
        server.client.completions.create(model="m", prompt="a" * 5000)
    assert refused.value.code == "context_length_exceeded"


def test_a_port_taken_while_the_model_loads_gets_one_line(target_folder, capsys, monkeypatch):
    load = Runner.__init__
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        rival.bind(("127.0.0.1", 0))
        monkeypatch.setattr(Runner, "__init__", lambda *given: rival.listen() or load(*given))
        assert main(["serve", str(target_folder), "--port", str(rival.getsockname()[1])]) == 2
    assert "cannot listen" in capsys.readouterr().err
