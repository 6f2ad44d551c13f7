"""Revisions, subfolders and --push, against a stand-in hub."""

import json
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import families
import hub_like
import pytest
import tiny
import tiny_gguf
import yaml

import foredraft
from foredraft import DrafterModel, Engine, ForedraftError, export_drafter, train_drafter
from foredraft.cli.main import main
from foredraft.core.hub import HubName

ENGINES = ["vllm", "sglang", "trtllm", "speculators", "llamacpp", "torch-export"]
PLAIN = {"fc_norm": False, "taps": (1, 2, 3)}
CARD = "---\nlicense: other\nlicense_name: tiny-1.0\nlicense_link: LICENSE\n---\nA model."


@pytest.fixture
def hub(target_folder, copy_of, tmp_path, monkeypatch):
    """It has the target as owner/model."""
    folder = copy_of(target_folder)
    (folder / "README.md").write_text(CARD)
    monkeypatch.chdir(tmp_path)
    with hub_like.serving(monkeypatch, tmp_path / "hub-cache") as hub:
        hub.commit = hub.put("owner/model", folder)
        yield hub


@pytest.fixture(scope="module")
def drafter(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return tiny.save_trainable(tiny.make_trainable(target, **PLAIN), target, folder)


def answer(target, drafter=None):
    return Engine.load(target, drafter, device="cpu").generate("hi", max_new_tokens=6).token_ids


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt2", ("gpt2", None, None)),
        ("owner/model@v1.0", ("owner/model", None, "v1.0")),
        ("owner/model/a/b/@refs/pr/3", ("owner/model", "a/b", "refs/pr/3")),
        ("owner/model/../other", None),
        ("/owner/model", None),
        ("./model", None),
        ("tests/export/missing", None),  # a mistyped path, since its start exists
        ("tests/model/small", ("tests/model", "small", None)),
    ],
)
def test_names(name, parts, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert HubName.parse(name) == (parts and HubName(*parts))


def test_revisions_and_subfolders_of_targets_and_drafters(hub, target_folder, drafter, tmp_path):
    other = tiny.make_target(tmp_path / "other", seed=1)
    hub.put("owner/model", other, "v2")
    hub.put("owner/model", other, "nested", subfolder="small")
    hub.put("owner/drafters", drafter, "v1", subfolder="eagle3")
    assert answer(target_folder) != answer(other)
    assert answer("owner/model@v2") == answer("owner/model/small@nested") == answer(other)
    assert answer(f"owner/model@{hub.commit}", "owner/drafters/eagle3@v1") == answer(target_folder)
    loaded = DrafterModel.from_pretrained("owner/drafters", subfolder="eagle3", revision="v1")
    assert loaded.taps == PLAIN["taps"]
    with pytest.raises(ForedraftError, match="owner/model has no revision v3; give a branch"):
        answer("owner/model@v3")
    with pytest.raises(ForedraftError, match="owner/model on the hub has no model in large;"):
        answer("owner/model/large")


def test_a_gguf_file_at_a_revision(hub, tmp_path):
    file = tiny_gguf.make_gguf(tmp_path / "made", kind="Q8_0", **tiny_gguf.SMALL)
    Path("repo").mkdir()
    hub.put("owner/model-GGUF", Path(shutil.copy(file, "repo")).parent, "v2")
    assert answer("owner/model-GGUF:Q8_0@v2") == answer("owner/model-GGUF@v2:Q8_0") == answer(file)


def test_a_run_records_its_commits_and_stays_on_them(hub, drafter, prompts_file, monkeypatch):
    warm = hub.put("owner/drafter", drafter)
    other = tiny.make_target(Path("other"), seed=1)
    moved = []

    def move_main(name, *arguments, open_weights=foredraft.targets.source.open_weights):
        moved.append(hub.put("owner/model", other))  # after the config is read
        return open_weights(name, *arguments)

    monkeypatch.setattr(foredraft.targets.source, "open_weights", move_main)
    options = {"data": prompts_file, "steps": 1, "answer_tokens": 4, "device": "cpu"}
    train_drafter("owner/model", "out", warm_start="owner/drafter", **options)
    assert moved
    assert json.loads(Path("out/run.json").read_text())["commits"] == {
        "target": f"owner/model@{hub.commit}",
        "warm_start": f"owner/drafter@{warm}",
    }
    section = json.loads(Path("out/config.json").read_text())["foredraft"]
    before = json.loads((drafter / "config.json").read_text())["foredraft"]
    assert section["target_commit"] == hub.commit
    assert section["target_fingerprint"] == before["target_fingerprint"]
    command = export_drafter("out", "exported", to="vllm").command
    assert command.startswith(f"vllm serve owner/model --revision {hub.commit} ")


def test_a_pushed_drafter_has_a_card_and_loads_by_its_name(hub, drafter, target_folder, capsys):
    rows = [{"prompt": "hi", "category": "chat"}, {"prompt": "1 + 1", "category": "<b>|sums"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = f"export {drafter} --to vllm --out out --target owner/model --push me/drafter"
    assert main([*command.split(), "--prompts", "rows.jsonl"]) == 0
    assert f"Pushed to {hub.url}/me/drafter" in capsys.readouterr().err

    repo = hub.repos["me/drafter"]
    assert repo.private
    assert repo.files.keys() == {".gitattributes", "README.md", "config.json", "model.safetensors"}
    assert repo.card == {
        "license": "other",
        "license_name": "tiny-1.0",
        "base_model": "owner/model",
        "library_name": "foredraft",
        "pipeline_tag": "text-generation",
        "tags": ["speculative-decoding", "eagle3", "foredraft"],
    }
    card = repo.files["README.md"].decode()
    served = shlex.split(card.split("```sh\n")[1].split("\n```")[0])
    assert served[:3] == ["vllm", "serve", "owner/model"]
    assert json.loads(served[-1])["model"] == "me/drafter"
    assert "| chat | 1 | 1." in card and r"| \<b\>\|sums | 1 | 1." in card
    assert answer("owner/model", "me/drafter") == answer(target_folder)
    assert DrafterModel.from_pretrained("me/drafter").taps == PLAIN["taps"]


def test_a_second_push_leaves_nothing_of_the_first(hub, drafter, monkeypatch):
    monkeypatch.setattr("foredraft.export.run._MAX_BYTES_MEASURED_UNASKED", 0)
    options = {"push": "me/drafter", "base_model": "owner/model", "public": True}
    export_drafter(drafter, "first", to="llamacpp", **options)
    repo = hub.repos["me/drafter"]
    assert "drafter.gguf" in repo.files and not repo.private
    assert (repo.card["license"], repo.card["library_name"]) == ("other", "gguf")
    export_drafter(drafter, "second", to="trtllm", license="mit", **options)
    assert "drafter.gguf" not in repo.files and repo.card["license"] == "mit"

    hub.refuses_commits = True
    with pytest.raises(ForedraftError, match=r"is kept, and `hf upload me/drafter third \.`"):
        export_drafter(drafter, "third", to="vllm", **options)
    assert Path("third/model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "token", "message"),
    [
        ("--push owner/model", hub_like.TOKEN, "holds something else"),
        ("--push drafter", hub_like.TOKEN, "write it as OWNER/REPO"),
        ("--push me/drafter@v2", hub_like.TOKEN, "write it as OWNER/REPO"),
        ("--push me/drafter", "", "run `hf auth login`"),
        ("--push me/drafter", "hf_wrong", "check your login"),
        ("--public", "", "needs --push"),
        ("--base-model /models/mine", "", "is no hub id"),
    ],
)
def test_a_push_that_cannot_work_is_refused_first(
    flags, token, message, hub, drafter, monkeypatch, capsys
):
    monkeypatch.setenv("HF_TOKEN", token)
    assert main(f"export {drafter} --to vllm --out out {flags}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists() and hub.repos.keys() == {"owner/model"}


@pytest.mark.parametrize("engine", ENGINES)
def test_no_export_holds_a_path(engine, drafter, tmp_path, tmp_path_factory):
    out = export_drafter(drafter, tmp_path / "out", to=engine).folder
    contents = [path.read_bytes() for path in out.iterdir()]
    if engine == "torch-export":
        with zipfile.ZipFile(out / "drafter.pt2") as archive:
            contents += map(archive.read, archive.namelist())
    for path in (tmp_path_factory.getbasetemp(), Path(foredraft.__file__).parent, sys.prefix):
        assert not any(str(path).encode() in content for content in contents), path


def test_an_export_finds_a_local_target_only_on_its_own_machine(drafter, tmp_path, user_cache):
    out = export_drafter(drafter, tmp_path / "out", to="vllm").folder
    again = export_drafter(out, tmp_path / "again", to="sglang").folder
    assert DrafterModel.from_pretrained(again).taps == PLAIN["taps"]
    shutil.rmtree(user_cache)
    with pytest.raises(ForedraftError, match=r"names the target target\d+, which is not there"):
        DrafterModel.from_pretrained(again)


@pytest.mark.parametrize(
    ("engine", "name", "lines"),
    [
        ("vllm", "owner/model@v2", ["vllm serve owner/model --revision v2 --speculative-config"]),
        ("speculators", "owner/model", ["vllm serve OUT"]),
        ("speculators", "owner/model@v2", ["vllm serve owner/model --revision v2 --speculative"]),
        (
            "sglang",
            "owner/model/small@nested",
            [
                "hf download owner/model --revision nested --include 'small/*' --local-dir "
                "owner--model",
                "sglang serve --model-path owner--model/small --speculative-algorithm EAGLE3",
            ],
        ),
        (
            "trtllm",
            "owner/model",
            ["env -C OUT trtllm-serve owner/model --config speculative_config.yaml"],
        ),
        (
            "llamacpp",
            "owner/model",
            [
                "hf download owner/model --local-dir owner--model",
                "python convert_hf_to_gguf.py owner--model --outfile target.gguf",
                "llama-server -m target.gguf -md OUT/drafter.gguf --spec-type draft-eagle3",
            ],
        ),
    ],
)
def test_commands_for_a_target_on_the_hub(engine, name, lines, hub, drafter, target_folder):
    hub.put("owner/model", target_folder, "v2")
    hub.put("owner/model", target_folder, "nested", subfolder="small")
    result = export_drafter(drafter, "out", to=engine, target=name)
    printed = result.command.replace(str(Path("out").resolve()), "OUT").splitlines()
    for line, start in zip(printed, lines, strict=True):
        assert line.startswith(start)
    if engine == "trtllm":
        settings = yaml.safe_load(Path("out/speculative_config.yaml").read_text())
        assert settings["speculative_config"]["speculative_model"] == "."
    if engine == "speculators":
        config = json.loads(Path("out/config.json").read_text())
        assert config["speculators_config"]["verifier"]["name_or_path"] == "owner/model"


def test_a_whole_target_goes_without_its_paths_and_private_files(tmp_path):
    model = families.make_with_mtp(tmp_path / "model", 1)
    tiny.edit_json(model / "config.json", _name_or_path=str(model))
    tiny.edit_json(model / "tokenizer_config.json", vocab_file=str(model / "vocab.json"))
    for name in (".env", "trainer_state.json", "train.py", "LICENSE"):
        (model / name).write_text("{}")
    options = {"method": "mtp", "steps": 1, "limit": 3, "answer_tokens": 4, "device": "cpu"}
    trained = train_drafter(model, tmp_path / "trained", **options).folder
    out = export_drafter(trained, tmp_path / "out", to="vllm").folder
    assert {path.name for path in model.iterdir()} - {path.name for path in out.iterdir()} == {
        *(".env", "trainer_state.json", "train.py")
    }
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())
    assert "your copy" not in (out / "README.md").read_text()


def test_a_base_model_that_lacks_the_gguf_file_is_not_said_to_have_it(hub, tmp_path):
    file = tiny_gguf.make_gguf(
        tmp_path / "made", kind="Q8_0", **tiny_gguf.SMALL | {"num_hidden_layers": 4}
    )
    target = tiny.load_target(tmp_path / "made/original")
    folder = tiny.save_trainable(tiny.make_trainable(target, **PLAIN), target, tmp_path / "d")
    export_drafter(folder, "out", to="llamacpp", target=file, base_model="owner/model")
    card = Path("out/README.md").read_text()
    assert "base_model: owner/model" in card and "license: other" in card
    assert "```sh\nllama-server -m tiny-Q8_0.gguf " in card
