import shutil

import pytest
import stored

from foredraft.train import metrics


@pytest.fixture
def workspace(target_folder, tmp_path, monkeypatch):
    """Enters a folder with `model` and `rows.jsonl`. Runs draw no plot, which takes most time."""
    folder = tmp_path / "here"
    shutil.copytree(target_folder, folder / "model")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(metrics, "_plot", lambda *_: None)
    stored.write_rows("apple")
    return folder
