"""The trainer's process: it yields to the engine, and its failures cost no request."""

import sys
import time

import learning
import psutil
import pytest

from foredraft.learn import process, supervisor


def run_instead(monkeypatch, program):
    monkeypatch.setattr(process, "_COMMAND", (sys.executable, "-S", "-c", program))


@pytest.mark.parametrize("shares_device", [True, False])
def test_it_is_paused_while_the_engine_has_work(shares_device, tmp_path, monkeypatch):
    run_instead(monkeypatch, "import time; time.sleep(100)")
    monkeypatch.setattr(process, "_IDLE_SECONDS", 3600)
    trainer = process.TrainerProcess(shares_device)
    trainer.start(tmp_path)
    child = trainer._process

    def comes_to_be(paused):
        learning.until(
            lambda: not trainer.poll() and (child.status() == psutil.STATUS_STOPPED) == paused
        )

    try:
        comes_to_be(paused=shares_device)  # the engine has not been idle for long enough
        monkeypatch.setattr(process, "_IDLE_SECONDS", 0)
        comes_to_be(paused=False)
        trainer.set_busy(True)
        assert trainer._is_paused == shares_device  # with no poll between
        comes_to_be(paused=shares_device)
    finally:
        trainer.kill()
    assert not child.is_running()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("raise MemoryError('no room')", "MemoryError: no room"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9, perhaps for lack of memory"),
    ],
)
def test_a_trainer_that_dies_is_restarted_ever_later(
    program, cause, target_folder, tmp_path, monkeypatch, caplog
):
    run_instead(monkeypatch, program)
    monkeypatch.setattr(process, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(supervisor, "_FIRST_BACK_OFF_SECONDS", 0.2)
    with learning.engine(target_folder, tmp_path, decoding={"max_new_tokens": 3}) as engine:
        engine.ask(learning.prompts(0, 64))
        start = time.monotonic()
        engine.settle(lambda: engine.supervisor.rounds["failed"] >= 3)
        assert time.monotonic() - start > 0.2 + 0.4
        assert engine.ask(["hi"])[0].finish_reason
    assert cause in caplog.text and "Serving goes on" in caplog.text
