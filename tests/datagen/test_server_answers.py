"""`--answers URL`, against a scripted server on loopback."""

import email.utils
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import tiny
from chats import chat_with

from foredraft import ForedraftError
from foredraft.data import remote
from foredraft.data.remote import Server
from foredraft.datagen.options import DataConfig
from foredraft.datagen.server_answers import ServerAnswers
from foredraft.datagen.tasks import Tasks
from foredraft.distributed.group import SINGLE_RANK

THINKING = tiny.TEMPLATE + "{{ '<think>\n' if add_generation_prompt }}"


def reply(message=None, finish_reason="stop", **more):
    choice = {"message": message or {"content": "yes"}, "finish_reason": finish_reason, **more}
    return 200, {}, {"choices": [choice]}


@contextmanager
def scripted_server():
    """`script(body)` gives the status, headers and body of a reply."""
    state = SimpleNamespace(models=[{"id": "org/Tiny"}], script=lambda _: reply(), asked=[])
    state.keys = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send(self, status, headers, body):
            data = json.dumps(body).encode()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(data)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            self.send(200, {}, {"data": state.models})

        def do_POST(self):
            state.keys.append(self.headers["Authorization"])
            state.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            answer = state.script(state.asked[-1])
            with suppress(ConnectionError):  # the client has timed out
                self.send(*answer)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        state.url = f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        listening.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0.0, 0.0))
    with scripted_server() as state:
        yield state


@pytest.fixture
def answers(server, target, tmp_path):
    """The scored tokens of each record."""

    def answers(records=({"prompt": "q"},), template=tiny.TEMPLATE, **options):
        (tmp_path / "a.json").write_text(json.dumps(records))
        data = DataConfig(answers=server.url, write_batch_size=1, **options)
        tasks = Tasks(
            str(tmp_path / "a.json"), chat_with(template), target.spec, data, SINGLE_RANK, True
        )
        asking = ServerAnswers(Server(server.url, "models/tiny"), tasks)
        found = [task.given[0] for task in asking.answered(tasks.pending(None))]
        return [each.tokens[each.mask.index(True) :] for each in found]

    return answers


def tokens(text):
    return tiny.byte_tokenizer().encode(text)


def test_nothing_is_left_to_the_servers_defaults(server, answers, caplog):
    records = [{"prompt": text, "chat_template_kwargs": {"a": 1}} for text in "pq"]
    answers(records, answer_temperature=0.5, chat_template_kwargs={"a": 0, "b": 2})
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    neutral |= {"presence_penalty": 0, "frequency_penalty": 0, "return_token_ids": True}
    assert [body["temperature"] for body in server.asked] == [0, 0.5]  # the first is held out
    for body in server.asked:
        assert {name: body[name] for name in neutral} == neutral
        assert body["chat_template_kwargs"] == {"a": 1, "b": 2}
    assert not caplog.records


@pytest.mark.parametrize("says", ["min_p is not supported", "unknown field"])
def test_a_field_that_the_server_refuses_is_left_out_and_named(server, answers, caplog, says):
    server.script = lambda body: (400, {}, {"error": says}) if "min_p" in body else reply()
    assert answers([{"prompt": "p"}, {"prompt": "q"}]) == [tokens("yes<end>")] * 2
    named = "min_p" in says  # otherwise all are left out, once a second refusal bears that out
    assert len(server.asked) == (3 if named else 4) and ("top_k" in server.asked[-1]) == named
    (warning,) = caplog.records
    assert "min_p" in warning.getMessage()


def test_a_passing_refusal_leaves_nothing_out(server, answers, caplog):
    server.script = lambda _: (400, {}, {}) if len(server.asked) == 1 else reply()
    assert len(answers([{"prompt": "p"}, {"prompt": "q"}])) == 2
    assert server.asked[-1]["return_token_ids"] and not caplog.records


def test_an_answer_that_the_server_broke_off_is_asked_for_again(server, answers):
    aborted = reply({"content": "y"}, "abort")
    server.script = lambda _: aborted if len(server.asked) == 1 else reply()
    assert answers() == [tokens("yes<end>")]


@pytest.mark.parametrize(
    ("template", "content", "expected"),
    [
        (THINKING, "<think>\nhmm</think>yes", "hmm</think>yes<end>"),
        (
            tiny.TEMPLATE.replace(
                "{{ m.content }}", "{{ '<final>' if loop.index == 2 }}{{ m.content }}"
            ),
            "yes",
            "<final>yes<end>",
        ),
    ],
)
def test_unparsed_text_gets_the_tags_that_follow_the_prompt(
    server, answers, template, content, expected
):
    server.script = lambda _: reply({"content": content})
    assert answers(template=template) == [tokens(expected)]


def test_a_refused_record_changes_no_later_request(server, answers):
    server.script = lambda body: (400, {}, {}) if len(server.asked) <= 2 else reply()
    assert len(answers([{"prompt": "p"}, {"prompt": "q"}])) == 1
    assert server.asked[-1]["return_token_ids"]


@pytest.mark.parametrize(
    ("given", "reason", "expected"),
    [
        ([200, 9, 0, 9], "stop", [200, 9, 0]),
        ([200, 9], "stop", [200, 9, 0]),
        ([200, 9], "length", [200, 9]),
    ],
)
def test_the_servers_own_tokens_are_taken(server, answers, given, reason, expected):
    server.script = lambda _: reply({"content": "\ufffd"}, reason, token_ids=given)
    assert answers() == [expected]


def test_tokens_show_another_model(server, answers, caplog):
    server.script = lambda _: reply(token_ids=[9, 9], prompt_token_ids=[9])
    answers()
    assert "other tokens of a prompt" in caplog.text
    server.script = lambda _: reply(token_ids=[9, 70_000])
    with pytest.raises(ForedraftError, match="runs another model"):
        answers()


@pytest.mark.parametrize(
    ("content", "reason", "expected"),
    [
        ("yes", "stop", "hmm\n</think>\n\nyes<end>"),
        ("ye", "length", "hmm\n</think>\n\nye"),
        (None, "length", "hmm"),
        ("\n\nend", "length", "hmm\n</think>\n\nend"),
        ("\n\nyes", "stop", "hmm\n</think>\n\nyes<end>"),
    ],
)
def test_a_parsed_thought_is_put_back(server, answers, content, reason, expected):
    server.script = lambda _: reply({"content": content, "reasoning": "hmm"}, reason)
    assert answers(template=THINKING) == [tokens(expected)]


@pytest.mark.parametrize(
    ("models", "chosen", "name", "warns"),
    [
        ([{"id": "big"}, {"id": "org/Tiny"}], None, "org/Tiny", False),
        ([{"id": "alias", "root": "/hub/models--org--tiny/snapshots/ab12"}], None, "alias", False),
        ([{"id": "org/tiny", "root": "org/big"}], None, "org/tiny", True),
        ([{"id": "org/big"}], None, "org/big", True),
        ([{"id": "org/big"}], "org/big", "org/big", False),
        ([{"id": "org/big"}], "typo", "typo", True),
    ],
)
def test_the_servers_model_is_checked(server, caplog, models, chosen, name, warns):
    server.models = models
    Server(server.url, "models/tiny", chosen).post("completions", {})
    assert server.asked[0]["model"] == name
    assert ("org/big" in caplog.text) == warns


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for(server, answers, as_date):
    opens = []

    def limited(_):
        if not opens:
            opens.append(int(time.time()) + 2 if as_date else time.time() + 1)
            when = email.utils.formatdate(opens[0], usegmt=True) if as_date else "1"
            return 429, {"Retry-After": when}, {}
        return reply() if time.time() >= opens[0] else (400, {}, {})

    server.script = limited
    assert answers() == [tokens("yes<end>")] and len(server.asked) == 2


def test_a_pause_of_hours_stops_the_run(server, answers):
    server.script = lambda _: (503, {"Retry-After": "7200"}, {})
    with pytest.raises(ForedraftError, match="pause of 7,200 seconds"):
        answers()


def test_the_key_does_not_follow_a_redirect_to_another_server(server, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "secret")
    with scripted_server() as other:
        server.script = lambda _: (307, {"Location": f"{other.url}/v1/completions"}, {})
        assert Server(server.url, "models/tiny").post("completions", {})["choices"]
    assert server.keys == ["Bearer secret"] and other.keys == [None]


def test_a_key_that_cannot_be_sent_is_not_shown(server, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "secret\n")
    with pytest.raises(ForedraftError, match="FOREDRAFT_API_KEY") as caught:
        Server(server.url, "models/tiny")
    assert "secret" not in str(caught.value)


def test_a_late_reply_is_a_transient_failure(server):
    given_up = threading.Event()

    def late(_):
        given_up.wait(30)
        return reply()

    server.script = late
    client = Server(server.url, "models/tiny", "org/Tiny", timeout=0.2)
    with pytest.raises(remote.Failure, match=r"did not answer \(.*timed out") as caught:
        client.post("completions", {})
    given_up.set()
    assert caught.value.transient
