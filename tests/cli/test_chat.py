"""`chat` in a pipe and at a terminal, and what it shares with `generate`."""

import io
import json
import os
import re
import signal
import sys

import pytest
import tiny
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from foredraft import ForedraftError
from foredraft.cli import terminal
from foredraft.cli.main import main
from foredraft.data.chat.reply_parser import Part
from foredraft.engine.chat_session import ChatSession
from foredraft.engine.core import EngineCore

SPEED = r"(\d+) tokens, [\d.]+ tokens per second, acceptance length ([\d.]+)"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def piped(target_folder, monkeypatch, capsys):
    def chat(lines, *flags, target=target_folder):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines), "utf-8"))
        capsys.readouterr()
        status = main(["chat", str(target), "--depth", "3", *flags])
        return status, *capsys.readouterr()

    return chat


@pytest.fixture
def typed(target_folder, monkeypatch):
    """Sends keys to the prompt, and returns the conversation as each message left it."""

    def chat(keys):
        conversations = []
        answer = ChatSession.answer

        def watched(session, *arguments, **named):
            request = answer(session, *arguments, **named)
            conversations.append([message["content"] for message in session.messages])
            return request

        monkeypatch.setattr(ChatSession, "answer", watched)
        monkeypatch.setattr(sys, "stdin", Terminal())
        monkeypatch.setattr(terminal, "create_output", lambda **_: DummyOutput())
        with create_pipe_input() as keyboard, create_app_session(input=keyboard):
            keyboard.send_text(keys)
            flags = ["--drafter", "none", "--max-new-tokens", "8"]
            assert main(["chat", str(target_folder), *flags]) == 0
        return conversations

    return chat


def answers(engine, texts, **options):
    messages = []
    for text in texts:
        messages.append({"role": "user", "content": text})
        answer = engine.generate(messages, max_new_tokens=8, **options).text
        messages.append({"role": "assistant", "content": answer})
    return "".join(message["content"] + "\n" for message in messages[1::2])


def test_a_pipe_gives_a_turn_a_line_and_gets_only_answers(piped, plain):
    lines = b"hi\r\n\n/tmp is what?\n/clear\n[bold]x[/]\n/help\n/exit\nnever\n"
    status, out, err = piped(lines, "--max-new-tokens", "8", "--system", "Be brief.")
    chats = (["hi", "/tmp is what?"], ["[bold]x[/]"])
    assert status == 0
    assert out == "".join(answers(plain, texts, system="Be brief.") for texts in chats)
    assert "suffix automaton" in err and re.search(SPEED, err.splitlines()[-1])


def test_an_answer_may_be_longer_than_generates(piped, target_folder, copy_of):
    folder = copy_of(target_folder)
    tiny.remove_end_tokens(folder)
    _, _, err = piped(b"hi", target=folder)
    assert re.search(SPEED, err)[1] == "251" and "cut at the end of the context" in err


def test_a_refused_message_gets_a_line_and_the_chat_goes_on(piped, plain):
    status, out, err = piped(b"hi\n" + b"x" * 300 + b"\n\xff\nSo?", "--max-new-tokens", "8")
    assert status == 2 and out == answers(plain, ["hi", "So?"])
    too_long, not_text = [line for line in err.splitlines() if line.startswith("foredraft:")]
    assert "303 tokens" in too_long and "UTF-8" in not_text


@pytest.mark.parametrize(
    ("template", "flags", "cause"),
    [
        (None, [], "has no chat template"),
        ("{{ messages[-1].content }}", ["--system", "x"], "takes no system message"),
        (tiny.TEMPLATE, ["--system", "x" * 300], "a chat with this --system has 306 tokens"),
        (tiny.TEMPLATE, ["--drafter", "none"], "--depth was given but no drafter"),
    ],
)
def test_what_cannot_chat_is_refused_at_once(template, flags, cause, piped, tmp_path):
    status, out, err = piped(b"hi", *flags, target=tiny.make_target(tmp_path, template=template))
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_closed_pipe_ends_it_quietly(piped, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert piped(b"hi\nhi\n")[0] == 141


def test_editing_and_pasting(typed):
    left, ctrl_c, ctrl_d, alt_enter = "\x1b[D", "\x03", "\x04", "\x1b\r"
    paste = "\x1b[200~one\r\n/exit\x1b[201~"
    keys = f"ac{left}b\rgone{ctrl_c}{paste}{alt_enter}two\r{ctrl_d}"
    assert typed(keys)[-1][::2] == ["abc", "one\n/exit\ntwo"]


def test_ctrl_c_stops_the_answer_and_not_the_chat(typed, monkeypatch, capsys):
    step = EngineCore.step
    steps = []

    def interrupted(core):
        steps.append(core)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return step(core)

    monkeypatch.setattr(EngineCore, "step", interrupted)
    end = terminal.AnswerPrinter.end

    def pressed_again(printer):
        end(printer)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(terminal.AnswerPrinter, "end", pressed_again)
    first, second = typed("hi\rSo?\r\x04")
    assert second[:3] == [*first, "So?"]
    err = capsys.readouterr().err
    assert "Stopped." in err and [count for count, _ in re.findall(SPEED, err)] == ["4", "8", "12"]


def test_a_terminal_is_sent_no_control_character_of_the_models(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setattr(sys, "stderr", Terminal())
    printer = terminal.AnswerPrinter()
    printer.show(Part("reasoning_content", "\x1b[2J"))
    printer.show(Part("content", "[red]a\x1b]0;b\x07\r\n\tc\x9b"))
    assert sys.stdout.getvalue() == "[red]a\\x1b]0;b\\x07\n\tc\\x9b"
    assert re.sub("\x1b\\[[02]m", "", sys.stderr.getvalue()) == "\\x1b[2J\n"


def test_generate_ends_with_its_speed(target_folder, drafter_folder, prompts_file, capsys):
    flags = ["--drafter", drafter_folder, "--prompts", prompts_file, "--depth", 3, "--json"]
    assert main(["generate", str(target_folder), "--max-new-tokens", "16", *map(str, flags)]) == 0
    out, err = capsys.readouterr()
    results = [json.loads(line) for line in out.splitlines()]
    tokens = sum(len(result["token_ids"]) for result in results)
    length = (tokens - len(results)) / sum(result["target_passes"] for result in results)
    assert length > 1
    assert re.match(SPEED, err.splitlines()[-1]).groups() == (str(tokens), f"{length:.2f}")


def test_system_is_for_prompts_that_have_none(plain):
    def tokens(prompt, **options):
        return plain.generate(prompt, max_new_tokens=8, **options).token_ids

    own = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    assert tokens("hi", system="Be brief.") == tokens(own) != tokens("hi")
    assert tokens(own, system="Ramble.") == tokens(own)
    prefilled = plain.prefill("hi", system="Be brief.", max_new_tokens=8)
    assert plain.resume(prefilled).token_ids == tokens(own)
    with pytest.raises(ForedraftError, match="no place for `system`"):
        tokens([5, 6], system="Be brief.")
