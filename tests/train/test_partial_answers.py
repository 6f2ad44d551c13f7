"""Ctrl-C and SIGTERM while the target is writing."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import stored
import tiny
import torch

from foredraft.cli.main import main
from foredraft.datagen.answer_generator import AnswerGenerator
from foredraft.engine.request import Request

OPTIONS = {"answer_tokens": 12, "write_batch_size": 6, "answer_temperature": 0.7}
FLAGS = "model --data rows.jsonl --device cpu --answer-tokens 12"
PARTIAL = Path("set/partial-answers-0.json")


@pytest.fixture(autouse=True)
def endless(workspace):
    tiny.remove_end_tokens(workspace / "model")


@contextmanager
def signalled(step, number=signal.SIGINT):
    """Send this process a signal during that step of the writing."""
    original, steps = AnswerGenerator.step, []

    def counted(*arguments):
        steps.append(None)
        if len(steps) == step:
            os.kill(os.getpid(), number)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AnswerGenerator, "step", counted)
        yield


def stop_collecting(step, **options):
    with signalled(step), pytest.raises(KeyboardInterrupt) as stop:
        stored.collect(**OPTIONS | options)
    return str(stop.value)


@pytest.mark.parametrize("rows", ["one turn", "two turns", "written prompts"])
def test_no_token_is_lost_and_the_set_is_that_of_a_run_left_alone(rows):
    options = {"data": None, "limit": 3} if rows == "written prompts" else {}
    if rows == "two turns":
        turns = ({"turns": [f"apple {number}", "and then?"]} for number in range(6))
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, turns)))
    with stored.counting(Request, "sample_next") as straight:
        stored.collect("straight", **OPTIONS | options)
    with stored.counting(Request, "sample_next") as sampled:
        for step in {"one turn": (3, 4), "two turns": (3, 13), "written prompts": (3, 20)}[rows]:
            assert "answers under way" in stop_collecting(step, **options)
        stored.collect(**OPTIONS | options | {"write_batch_size": 2})
    # A request that had ended, in a record that had not, samples its last token again.
    assert len(straight) <= len(sampled) <= len(straight) + (0 if rows == "one turn" else 6)
    torch.testing.assert_close(
        stored.samples_in("set"), stored.samples_in("straight"), atol=1e-4, rtol=1e-4
    )
    assert not PARTIAL.exists()


@pytest.mark.parametrize(
    ("command", "number"), [("collect", signal.SIGTERM), ("train --steps 2", signal.SIGINT)]
)
def test_the_message_says_what_is_saved(command, number, capfd):
    words = f"{command} {FLAGS} --out out --write-batch-size 1".split()
    with signalled(2 * 12 + 5, number):
        assert main(words) == 128 + number
    assert "with 2 rows and 1 answer under way (5 tokens) saved; run" in capfd.readouterr().err
    with stored.counting(Request, "sample_next") as sampled:
        assert main(words) == 0
    assert len(sampled) == 4 * 12 - 5
    assert "Going on with 1 answer under way" in capfd.readouterr().err
    assert not Path("out/unfinished").exists()


def test_a_deadline_may_come_before_an_answer_is_read_in_again(monkeypatch):
    options = OPTIONS | {"steps": None, "minutes": 1, "write_batch_size": 2}
    with signalled(12 + 8), pytest.raises(KeyboardInterrupt):
        stored.train(**options)
    monkeypatch.setattr("foredraft.engine.scheduler._PREFILL_BUDGET_ON_CPU", 8)
    tiny.edit_json(Path("out/unfinished/data/manifest.json"), seconds=59)
    monkeypatch.setattr("foredraft.train.trainer.Trainer._share_done", lambda _: 1.0)
    result = stored.train(**options)
    assert result.conversations + result.held_out_conversations == 2


def test_answers_of_other_settings_are_not_continued():
    stop_collecting(6)
    stored.collect(**OPTIONS, seed=1)
    stored.collect("straight", **OPTIONS, seed=1)
    assert stored.tokens_in("set") == stored.tokens_in("straight")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": [1]}, "is damaged; delete it"),
        ({"answers": {"1": [10**6]}}, "has tokens that the target lacks; delete it"),
        ({"format_version": 2}, "has format version 2; upgrade"),
    ],
)
def test_a_bad_file_is_refused(changes, message):
    stop_collecting(3)
    tiny.edit_json(PARTIAL, **changes)
    with stored.refused(message, "set"):
        stored.collect(**OPTIONS)
