import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read at import; no test may reach the network
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import json
import shutil
import uuid

import pytest
import tiny

import foredraft

pytest_plugins = ["gpu_plugin", "triton_plugin", "pytester"]


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own cache of drafters."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("FOREDRAFT_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    return tiny.make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def target(target_folder):
    return tiny.load_target(target_folder)


@pytest.fixture(scope="session")
def plain(target_folder):
    return foredraft.Engine.load(target_folder, device="cpu")


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": p}) for p in [*tiny.PROMPTS, "one more"]))
    return path


@pytest.fixture(scope="session")
def drafter_folder(target_folder, prompts_file, tmp_path_factory):
    """Half-trained on the test prompts, so that it is right often and wrong often."""
    out = tmp_path_factory.mktemp("drafter")
    options = {"steps": 60, "answer_tokens": 48, "learning_rate": 0.01, "draft_vocab_size": 200}
    foredraft.train_drafter(target_folder, out, data=prompts_file, device="cpu", **options)
    return out


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / f"copy-{folder.name}")


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time, as gzip's do, and every xdist worker must collect the same ids."""
    return argname if isinstance(val, bytes) else None
