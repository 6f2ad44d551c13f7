"""The manual's commands and programs, on tiny models and with budgets of a few steps."""

import argparse
import ast
import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import families
import httpx
import pytest
import ranks
import served
import tiny
import tiny_gguf
from PIL import Image

import foredraft
from foredraft.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLER = {
    r"--minutes \d+|--steps \d+": "--steps 2 --limit 4",
    r"minutes=\d+": "steps=2, limit=4",
    r"(foredraft bench \S+)": r"\1 --max-new-tokens 8",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def eagle3(target_folder, prompts_file, tmp_path_factory):
    """With taps inside the target, as the defaults are for any but a tiny one."""
    options = {"data": prompts_file, "steps": 20, "answer_tokens": 24, "taps": (1, 2, 3)}
    return foredraft.train_drafter(target_folder, tmp_path_factory.mktemp("docs"), **options).folder


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    return tiny_gguf.make_gguf(tmp_path_factory.mktemp("gguf"), kind="Q4_0", **tiny_gguf.SMALL)


@pytest.fixture
def adapted(target_folder, gguf_file, eagle3, tmp_path, monkeypatch):
    """Enters a folder with the files that the pages name, and rewrites a text for tiny models."""
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(16)))
    shutil.copytree(eagle3, "out/eagle3")
    Image.new("RGB", (20, 20)).save("cat.png")
    chats = ([("user", prompt), ("assistant", "Indeed so.")] for prompt in tiny.PROMPTS)
    rows = ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats)
    Path("traffic.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def adapt(text):
        if "$VISION_MODEL" in text:
            text = text.replace("$VISION_MODEL", str(families.make_llava(tmp_path / "llava")))
        text = text.replace("$GGUF", str(gguf_file))
        for pattern, smaller in SMALLER.items():
            text = re.sub(pattern, smaller, text)
        return text.replace("$MODEL", MODEL).replace(MODEL, str(target_folder))

    return adapt


def as_a_rank(_, *words):
    def stop_once_it_serves():
        while True:
            with contextlib.suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{words[-1]}/health").raise_for_status()
                return os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)

    if words[0] == "serve" and os.environ["TEST_RANK"] == "0":
        threading.Thread(target=stop_once_it_serves, daemon=True).start()
    assert main(words) == 0


class Parsed(Exception):
    pass


def parse_as_the_benchmark_does(script, *arguments):
    """A benchmark needs real models and peers, so it runs only until it has read its arguments."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        parse(parser, arguments)
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setitem(sys.modules, "llama_cpp", mock.MagicMock())
        patch.syspath_prepend(ROOT / "benchmarks")
        runpy.run_path(str(ROOT / script), run_name="__main__")


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_a_benchmarks_imports_exist(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("foredraft"):
            exec(ast.unparse(node), {})


def run_command(words):
    if words[0] == "torchrun":  # whose own rendezvous would listen beyond loopback
        words = words[words.index("foredraft") + 1 :]
        with socket.create_server(("127.0.0.1", 0)) as spare:
            words += ["--port", spare.getsockname()[1]] * (words[0] == "serve")
        ranks.launch(as_a_rank, 2, Path.cwd(), *words)
    elif words[:2] == ["foredraft", "serve"]:
        with served.running(*words[2:]) as server:
            assert "requests_running" in served.metrics(server.url)
    elif words[:2] == ["foredraft", "chat"]:
        with mock.patch("sys.stdin", io.StringIO("Hello\n")):
            assert main([*words[1:], "--max-new-tokens", "8"]) == 0, words
    elif words[0] == "foredraft":
        assert main(words[1:]) == 0, words
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[0] == "python":
        parse_as_the_benchmark_does(*words[1:])
    else:
        assert words[0] == "pip" or words[0].startswith(("MODEL=", "GGUF=")), words


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_commands(page, adapted):
    if page == "README.md":  # it trains the drafter that the others use
        shutil.rmtree("out/eagle3")
    for line in "".join(blocks(page, "sh")).splitlines():
        if words := shlex.split(adapted(line), comments=True):
            run_command(words)


# test_registry.py runs the contributing page's.
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and "contrib" not in p])
def test_programs(page, adapted):
    for program in map(adapted, blocks(page, "python")):
        if "OpenAI(" in program:
            with served.running(adapted(MODEL)) as server:
                exec(program.replace("http://127.0.0.1:8000", server.url), {})
        else:
            exec(program, {})


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        text = (PAGES[page].parent / (file or page)).read_text()
        titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_whole_public_api_is_documented():
    text = PAGES["decoding.md"].read_text()
    assert [name for name in foredraft.__all__ if f"`{name}`" not in text] == []
