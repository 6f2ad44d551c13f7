from foredraft.core import progress


def test_without_a_terminal_there_is_a_line_a_minute(monkeypatch, caplog):
    caplog.set_level("INFO", "foredraft")
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with progress.progress_bar("Writing ") as show, progress.progress_bar("", False) as hidden:
        for now in range(0, 150, 10):
            show(now / 200, f"{now} rows")
            hidden(now / 200, "")
    assert caplog.messages == ["Writing: 30%, 60 rows", "Writing: 60%, 120 rows"]
