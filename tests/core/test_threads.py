import os

import pytest
import torch

import foredraft
from foredraft.cli.main import main
from foredraft.core import threads


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch, tmp_path):
    """PyTorch has counted six cores. Its real setting is left alone."""
    setting = [6]
    monkeypatch.setattr(torch, "get_num_threads", lambda: setting[-1])
    monkeypatch.setattr(torch, "set_num_threads", setting.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "command",
    [
        "generate {missing} --prompt hi",
        "chat {missing}",
        "bench {missing} --drafter suffix",
        "doctor {missing} --drafter native",
        "serve {missing}",
        "train {missing} --out {out}",
        "collect {missing} --out {out}",
        "export {missing} --to vllm --out {out}",
    ],
)
def test_every_command_sets_them_before_it_reads_a_model(command, tmp_path, capfd):
    words = command.format(missing=tmp_path / "missing", out=tmp_path / "out").split()
    main([*words, "--threads", "3"])
    assert torch.get_num_threads() == 3
    for bad in ("0", "-1", "many", "1.5", "100000"):
        capfd.readouterr()
        assert main([*words, "--threads", bad]) == 2
        (line,) = capfd.readouterr().err.splitlines()
        assert f"--threads cannot be '{bad}'" in line


def test_python_changes_them_only_when_asked(target_folder, tmp_path, caplog):
    (tmp_path / "cpu.max").write_text("200000 100000")
    foredraft.Engine.load(target_folder)
    assert torch.get_num_threads() == 6
    foredraft.Engine.load(target_folder, threads=3)
    assert torch.get_num_threads() == 3 and "may use 2 CPUs" in caplog.text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_the_default_keeps_to_a_containers_quota(files, expected, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    main(["generate", str(tmp_path / "missing"), "--prompt", "hi"])
    assert torch.get_num_threads() == expected


def test_the_default_keeps_to_the_affinity_unless_the_environment_says_otherwise(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    threads.limit_default_threads()
    assert torch.get_num_threads() == 6
    monkeypatch.delenv("OMP_NUM_THREADS")
    threads.limit_default_threads()
    assert torch.get_num_threads() == 2


def test_they_are_no_part_of_a_runs_identity(target_folder, prompts_file, tmp_path, caplog):
    caplog.set_level("INFO", "foredraft")
    options = {"data": prompts_file, "steps": 1, "answer_tokens": 8}
    for count in (1, 2):
        foredraft.train_drafter(target_folder, tmp_path / "out", threads=count, **options)
    assert "finished already" in caplog.text
