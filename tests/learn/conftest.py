import pytest

from foredraft.learn import process
from foredraft.learn.round import run_round
from foredraft.train import metrics


@pytest.fixture
def inline_rounds(monkeypatch):
    """Rounds run on the supervisor's thread, which saves the seconds that a process takes."""
    ended = []

    def start(_, folder):
        run_round(folder)
        ended.append(process.Exit(None))

    monkeypatch.setattr(process.TrainerProcess, "start", start)
    monkeypatch.setattr(process.TrainerProcess, "poll", lambda _: ended.pop() if ended else None)
    monkeypatch.setattr(process, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(metrics, "_plot", lambda *_: None)
