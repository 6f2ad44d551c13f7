import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from foredraft.cli.main import main
from foredraft.targets.native.decoder import NativeTarget
from foredraft.targets.probe import Probe
from foredraft.targets.source import TargetSource


@pytest.fixture
def run(target_folder, drafter_folder, prompts_file, tmp_path, capfd):
    (tmp_path / "empty.jsonl").touch()
    names = {"T": target_folder, "D": drafter_folder, "P": prompts_file, "tmp": tmp_path}

    def run(command):
        capfd.readouterr()
        status = main([word.format(**names) for word in shlex.split(command)])
        return status, *capfd.readouterr()

    return run


def test_generate_prints_a_json_line_for_each_prompt_in_order(run, plain):
    status, out, _ = run("generate {T} --drafter {D} --prompts {P} --batch-size 4 --json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and len(lines) == 6
    assert list(lines[0]) == ["text", "token_ids", "finish_reason", "target_passes"]
    expected = [each.token_ids for each in plain.generate_batch(tiny.PROMPTS)]
    assert [line["token_ids"] for line in lines[:5]] == expected


def test_the_installed_command_streams_text(target_folder, plain):
    command = [Path(sys.executable).with_name("foredraft"), "generate", target_folder]
    options = ["--prompt", "hi", "--drafter", "suffix", "--temperature", "0.7", "--seed", "5"]
    done = subprocess.run(command + options, capture_output=True, check=True)
    assert done.stdout.decode() == plain.generate("hi", temperature=0.7, seed=5).text + "\n"


def test_text_that_the_locale_cannot_encode_is_escaped(run, plain, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    text = plain.generate("hi").text + "\n"
    assert run("generate {T} --prompt hi")[0] == 0 and not text.isascii()
    assert sys.stdout.buffer.getvalue() == text.encode("ascii", "backslashreplace")


def test_help_needs_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; from foredraft.cli.main import main; main()"
    assert b"doctor" in subprocess.check_output([sys.executable, "-c", code, "--help"])


@pytest.mark.parametrize("command", ["train", "collect", "export", "doctor", "serve"])
def test_each_command_has_its_help(command, run):
    with pytest.raises(SystemExit, match="0"):
        run(f"{command} --help")


def test_trains_help_leads_with_ten_options(run, capfd):
    with pytest.raises(SystemExit):
        run("train --help")
    main_options = capfd.readouterr().out.partition("main options:")[2].partition("the run:")[0]
    flags = re.findall(r"^  (--[\w-]+)", main_options, re.MULTILINE)
    assert len(flags) == 10 and flags[:4] == ["--out", "--method", "--data", "--minutes"]


def test_bench_compares_several_drafters(run, drafter_folder, tmp_path):
    flags = "--max-new-tokens 12 --limit 2 --depth 2"
    both = f"bench {{T}} --drafter {{D}} --drafter suffix {flags}"
    status, out, _ = run(f"{both} --json --report {{tmp}}/page.html")
    reports = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and [each["drafter"] for each in reports] == [str(drafter_folder), "suffix"]
    assert sorted(page.name for page in tmp_path.glob("*.html")) == ["page-1.html", "page-2.html"]
    for report in reports:
        alone = json.loads(run(f"bench {{T}} --drafter {report['drafter']} {flags} --json")[1])
        assert alone["by_depth"] == report["by_depth"] and "drafter" not in alone
    assert reports[0]["by_depth"] != reports[1]["by_depth"]
    status, out, _ = run(both)
    assert status == 0 and out.count("Speed-up") == 1 and out.count("2/2") == 2 and "suffix" in out


def test_bench_checks_every_drafter_before_it_measures_any(run):
    status, out, err = run("bench {T} --drafter suffix --drafter {tmp}/missing --json")
    assert status == 2 and not out and "missing" in err


def test_train_then_bench(run):
    status, out, _ = run("train {T} --out {tmp}/d --steps 2 --taps 1 2 --layers 2 --no-fc-norm")
    assert status == 0 and "acceptance length" in out
    status, out, _ = run("bench {T} --drafter {tmp}/d --max-new-tokens 8 --limit 4 --json")
    report = json.loads(out)
    assert (status, report["prompts"], report["identical"]) == (0, 4, 4)
    assert report.keys() >= {"acceptance_length", "tokens_per_second", "plain_tokens_per_second"}
    counts = {name: row["prompts"] for name, row in report["by_category"].items()}
    assert counts == {"chat": 2, "math": 1, "code": 1}
    status, out, _ = run("bench {T} --drafter {tmp}/d --max-new-tokens 8 --limit 4 --nodes 2")
    assert status == 0 and "4/4" in out and "Depth" in out


def test_bench_fails_when_drafting_changes_the_output(run, monkeypatch):
    monkeypatch.setattr(NativeTarget, "commit", lambda *_: None)
    monkeypatch.setattr(Probe, "check", lambda *_: None)  # which would drop the broken tier
    status, out, err = run("bench {T} --drafter {D} --prompts {P} --depth 3 --width 4 --json")
    assert status == 2 and json.loads(out)["identical"] < 6 and "other tokens" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("generate nobody/no-such-model --prompt hi", "nobody/no-such-model is not a folder"),
        ("generate {tmp}/a/b --prompt hi", "check the path"),
        ("generate {tmp} --prompt hi", "no config.json"),
        ("generate {D} --prompt hi", "is a drafter"),
        ("generate {T} --prompt hi --drafter native", "has no MTP weights"),
        ("generate {T} --prompt hi --drafter {D} --mtp-mode eagle", "does not apply"),
        ("train {T} --out {tmp}/d --decoder-type gpt", "'llama', 'mla'"),
        ("train {T} --out {tmp}/d --method medusa --ttt-steps 2", "is for --method eagle3"),
        ("generate {T} --prompt hi --drafter suffix --no-suffix", "drop one"),
        ("generate {T} --prompt hi --drafter suffix --width 3", "only a chain"),
        ("generate {T} --prompt hi --top-p 1.5", "--top-p cannot be '1.5'"),
        ("generate {T} --prompt hi --depth x", "--depth cannot be 'x'"),
        ("generate {T} --prompt hi --device nowhere", "--device cpu"),
        ("generate {T} --prompt hi --chat-template-kwargs yes", "give JSON"),
        ("generate {T} --prompt " + "x" * 300, "context of 256"),
        ("generate {T} --prompts {tmp}/empty.jsonl", "holds no prompts"),
        ("generate {T} --prompts {tmp}/absent.jsonl", "cannot read"),
        ("bench {T} --drafter {D} --limit 0", "--limit"),
        ("train {T} --out {tmp}", "holds something else"),
        ("train {T} --out {T} --overwrite", "holds something else"),
        ("train {T} --out {P}", "is a file"),
        ("train {T} --out {P}/below", "cannot write"),
        ("train {T} --out {tmp}/d --data {tmp}/empty.jsonl", "has 0 usable prompts"),
        ("train {T} --out {tmp}/d --ttt-steps 0", "--ttt-steps"),
        ("train {T} --out {tmp}/d --minutes 1 --steps 5", "exclude each other"),
        ("train {T} --out {tmp}/d --taps 2 9", "from 0 to 4"),
        ("train {T} --out {tmp}/d --draft-vocab-size 999", "at most 260"),
        ("train {T} --out {tmp}/d --num-key-value-heads 3", "a divisor"),
        ("train {T} --out {tmp}/d --rope-parameters '{{\"theta\": 1}}'", "--rope-parameters"),
        ("generate {T} --prompts {P} --image a.png", "--image goes with --prompt"),
        ("generate {T} --prompt hi --adapter {tmp}", "no adapter_config.json"),
        ("train {T} --out {tmp}/d --method hydra", "eagle3"),
    ],
)
def test_bad_input_gets_one_line_before_the_target_is_loaded(run, monkeypatch, command, message):
    monkeypatch.setattr(TargetSource, "load", lambda *_: pytest.fail("the target was loaded"))
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
