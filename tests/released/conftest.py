import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

FILES = Path(__file__).parent / "files"
WRITTEN_IN = "/tmp/example"


@pytest.fixture(scope="session")
def values():
    return json.loads((FILES / "values.json").read_text())


@pytest.fixture(scope="session")
def interface():
    return json.loads((FILES / "interface.json").read_text())


@pytest.fixture
def moved(tmp_path, monkeypatch):
    """Enters a copy of the files. The absolute paths that they record lead nowhere."""
    folder = shutil.copytree(FILES, tmp_path / "copy")
    monkeypatch.chdir(folder)
    return folder.resolve()


@pytest.fixture
def in_place(moved):
    """Enters a copy whose recorded paths are its own, as if the release had written it there."""
    for path in [*moved.rglob("manifest.json"), *moved.rglob("run.json")]:
        path.write_text(path.read_text().replace(WRITTEN_IN, str(moved)))
    for path in moved.rglob("checkpoint.safetensors"):
        with safe_open(path, "pt") as file:
            progress = file.metadata()["foredraft"].replace(WRITTEN_IN, str(moved))
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, metadata={"foredraft": progress})
    return moved


@pytest.fixture(params=["in_place", "moved"])
def anywhere(request):
    return request.getfixturevalue(request.param)
