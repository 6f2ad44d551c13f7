"""Naming a GGUF model: by its file, its folder, or OWNER/REPO:TYPE."""

import fnmatch

import huggingface_hub
import pytest
import tiny_gguf
from tiny_gguf import SMALL

from foredraft import Engine, ForedraftError
from foredraft.targets.gguf.find import find_gguf

REPO = "owner/model-GGUF"
SHARDS = [f"Q8_0/model-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = [
    "README.md",
    "config.json",
    "mmproj-F16.gguf",
    "model-F16.gguf",
    "model-BF16.gguf",
    "model-Q4_K_M.gguf",
    "model.q4_k.gguf",
    "model-UD-Q4_K_XL.gguf",
    *SHARDS,
]


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """Stands in for a hub that has `FILES`. It lists those that were fetched."""
    fetched = []

    def snapshot_download(repo, allow_patterns, **_):
        assert repo == REPO
        for pattern in allow_patterns:
            fetched.extend(fnmatch.filter(FILES, pattern))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, **_: {REPO: FILES}[repo])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return fetched


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["model-Q4_K_M.gguf"]),
        ("q4_k_m", ["model-Q4_K_M.gguf"]),
        ("Q4_K", ["model.q4_k.gguf"]),
        ("F16", ["model-F16.gguf"]),
        ("Q4_K_XL", ["model-UD-Q4_K_XL.gguf"]),
        ("model-BF16.gguf", ["model-BF16.gguf"]),
        ("Q8_0", SHARDS),
    ],
)
def test_only_the_named_type_is_downloaded(tag, files, downloaded, tmp_path):
    assert find_gguf(f"{REPO}:{tag}", "target") == tmp_path / files[0]
    assert downloaded == files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (REPO, f"has 6 GGUF models; name one as in {REPO}:Q8_0, from Q8_0, BF16, F16, Q4_K_M"),
        (f"{REPO}:Q5_K_M", "has no GGUF file of the type 'Q5_K_M'; name one"),
        ("owner/absent:Q4_K_M", "owner/absent is not a folder, and the hub did not serve it"),
        ("models/absent.gguf", "models/absent.gguf does not exist"),
    ],
)
def test_a_name_that_picks_no_file_downloads_nothing(name, message, downloaded):
    with pytest.raises(ForedraftError, match=message):
        find_gguf(name, "target")
    assert not downloaded


def test_a_folder_stands_for_its_file_unless_it_has_other_weights(tmp_path):
    file = tmp_path / "model-Q4_0.gguf"
    file.touch()
    assert find_gguf(tmp_path, "target") == file
    (tmp_path / "model.safetensors").touch()
    assert find_gguf(tmp_path, "target") is None
    assert find_gguf(f"{tmp_path}:Q4_0", "target") == file


def test_a_file_with_no_suffix_is_known_by_its_first_bytes(tmp_path):
    blob = tmp_path / "sha256-0123"
    blob.write_bytes(b"GGUF")
    assert find_gguf(blob, "target") == blob
    blob.write_bytes(b"{}")
    assert find_gguf(blob, "target") is None


def test_a_split_file_in_the_hubs_cache_loads_with_no_network(tmp_path, monkeypatch):
    original = tiny_gguf.make_original(tmp_path / "original", **SMALL)
    whole = tiny_gguf.convert(original, tmp_path / "whole.gguf", "Q8_0")
    tiny_gguf.convert(original, tmp_path / "model-Q8_0.gguf", "Q8_0", max_tensors=12)
    repo = tmp_path / "hub/models--owner--model-GGUF"
    snapshot = repo / "snapshots" / ("a" * 40)
    for folder in (snapshot, repo / "refs", repo / "blobs"):
        folder.mkdir(parents=True)
    (repo / "refs/main").write_text(snapshot.name)
    for index, shard in enumerate(sorted(tmp_path.glob("model-*.gguf"))):
        (snapshot / shard.name).symlink_to(shard.rename(repo / "blobs" / str(index)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    expected = Engine.load(whole, device="cpu").generate("hi", max_new_tokens=8)
    engine = Engine.load(f"{REPO}:Q8_0", f"{REPO}:Q8_0", device="cpu")
    result = engine.generate("hi", max_new_tokens=8, depth=3, width=1, suffix=False)
    assert result.token_ids == expected.token_ids and result.target_passes == 2
