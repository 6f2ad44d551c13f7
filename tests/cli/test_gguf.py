"""Each command with a GGUF file as its target or its drafter."""

import io
import json
import logging
import shlex
import shutil

import httpx
import pytest
import served
import tiny
import tiny_gguf
import torch
from safetensors.torch import load_file
from tiny_gguf import SMALL

from foredraft import Engine, ForedraftError
from foredraft.cli.main import main
from foredraft.methods.checkpoint.cache import cached_drafter
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.targets.source import DeviceConfig, TargetSource

SHORT = "--max-new-tokens 16 --device cpu"
CHAIN = {"max_new_tokens": 16, "depth": 3, "width": 1, "suffix": False}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its files are written beside it."""
    return tiny_gguf.make_original(tmp_path_factory.mktemp("model") / "original", **SMALL)


@pytest.fixture(scope="module")
def q8(original):
    return tiny_gguf.convert(original, original.with_name("m-Q8_0.gguf"), "Q8_0")


@pytest.fixture(scope="module")
def q4(original):
    return tiny_gguf.convert(original, original.with_name("m-Q4_0.gguf"), "Q4_0")


@pytest.fixture(scope="module")
def drafter(original, prompts_file, tmp_path_factory):
    """Trained for the safetensors."""
    options = {"steps": 30, "answer_tokens": 16, "taps": (0, 1, 2), "fc_norm": False}
    return tiny.overfit(original, tmp_path_factory.mktemp("drafter"), data=prompts_file, **options)


@pytest.fixture(scope="module")
def expected(q8):
    return Engine.load(q8, device="cpu").generate_batch(tiny.PROMPTS, max_new_tokens=16)


@pytest.fixture
def run(original, q8, q4, drafter, prompts_file, tmp_path, capfd):
    names = {"T": original, "Q8": q8, "Q4": q4, "D": drafter, "P": prompts_file, "tmp": tmp_path}

    def run(command, status=0):
        capfd.readouterr()
        found = main([word.format(**names) for word in shlex.split(command)])
        out, err = capfd.readouterr()
        assert found == status, err
        return out, err

    return run


def source_of(name):
    return TargetSource(name, DeviceConfig(device="cpu"))


@pytest.mark.parametrize("name", ["D", "Q4", "T"])
def test_generate_with_any_drafter_gives_plain_tokens(name, run, expected):
    flags = f"--drafter {{{name}}} --prompts {{P}} --depth 3 --no-suffix --json {SHORT}"
    out, _ = run(f"generate {{Q8}} {flags}")
    lines = [json.loads(line) for line in out.splitlines()[:5]]
    assert [line["token_ids"] for line in lines] == [each.token_ids for each in expected]
    passes = sum(line["target_passes"] for line in lines)
    assert passes < 0.7 * sum(each.target_passes for each in expected)


def test_a_gguf_file_drafts_for_its_safetensors_when_sampling(original, q4):
    engine = Engine.load(original, q4, device="cpu")
    sampling = {"temperature": 0.8, "seed": 1}
    plain = engine.generate("hi", max_new_tokens=16, nodes=0, **sampling)
    drafted = engine.generate("hi", **CHAIN, **sampling)
    assert drafted.token_ids == plain.token_ids and drafted.target_passes < plain.target_passes


def test_chat(run, expected, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(tiny.PROMPTS[1] + "\n"))
    out, _ = run(f"chat {{Q8}} --drafter {{Q4}} {SHORT}")
    assert out.strip() == expected[1].text.strip()


@pytest.mark.parametrize(
    ("target", "lossy"), [("{Q8}", False), ("{T} --quantize all --bits 4", True)]
)
def test_bench(target, lossy, run):
    out, _ = run(f"bench {target} --drafter {{Q4}} --prompts {{P}} --depth 3 --json {SHORT}")
    report = json.loads(out)
    assert report["identical"] == 6 and report["acceptance_length"] > 1.5
    assert bool(report.get("lossy")) == lossy


def test_serve(q8, q4, expected):
    with served.running(q8, "--drafter", q4, "--device", "cpu", "--cache-gb", 0.01) as server:
        (model,) = httpx.get(f"{server.url}/v1/models").json()["data"]
        messages = [{"role": "user", "content": tiny.PROMPTS[1]}]
        body = {"model": model["id"], "messages": messages, "max_tokens": 16}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).json()
    assert reply["choices"][0]["message"]["content"] == expected[1].text


def test_features_of_one_quantisation_train_a_drafter_for_another(run):
    run("collect {Q8} --out {tmp}/set --data {P} --answer-tokens 16 --device cpu")
    run("train {Q8} --data {tmp}/set --out {tmp}/d --steps 1 --device cpu")
    for target in ("{Q4}", "{T}"):
        _, err = run(f"generate {target} --drafter {{tmp}}/d --prompt hi {SHORT}")
        assert "is for this model in another precision" in err


def test_doctor_finds_nothing_wrong_with_a_drafter_for_the_safetensors(run):
    out, _ = run(f"doctor {{Q8}} --drafter {{D}} --prompts {{P}} --json {SHORT}")
    report = json.loads(out)
    assert report["findings"] == [] and report["acceptance_length"] > 1.5


def test_export_gives_llama_cpp_the_file(run, q8, original, prompts_file, tmp_path):
    options = {"method": "dflash", "taps": (0, 1), "for_": "llamacpp", "answer_tokens": 4}
    drafter = tiny.overfit(original, tmp_path / "d", data=prompts_file, steps=1, **options)
    out, err = run(f"export {drafter} --to llamacpp --target {q8.parent}:Q8_0 --out {{tmp}}/out")
    assert out.startswith(f"llama-server -m {q8} -md {tmp_path}/out/drafter.gguf --spec-type ")
    assert (tmp_path / "out/drafter.gguf").exists() and "weights differ" not in err
    assert "base_model" not in (tmp_path / "out/README.md").read_text()
    exported = load_file(tmp_path / "out/model.safetensors")
    trained = load_file(drafter / "model.safetensors")
    assert torch.equal(exported["fc.weight"], trained["fc.weight"])


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "speculators"])
def test_other_engines_need_the_safetensors(engine, run):
    _, err = run(f"export {{D}} --to {engine} --target {{Q8}} --out {{tmp}}/out", status=2)
    assert "is a GGUF file; name those with --target" in err and err.count("\n") == 1


def test_auto_takes_the_drafter_of_another_precision(run, original, drafter, tmp_path):
    folder = shutil.copytree(drafter, cached_drafter(source_of(original), "eagle3"))
    _, err = run(f"generate {{Q4}} --drafter auto --prompt hi {SHORT}")
    assert f"trained here for this model, in {folder}" in err

    other = tiny_gguf.make_gguf(tmp_path, kind="Q4_0", seed=1, **SMALL)
    _, err = run(f"generate {other} --drafter auto --prompt hi {SHORT}")
    assert "Drafter: the suffix automaton" in err and "Passing over" not in err


@pytest.mark.parametrize("changed", ["norm", "proj"])
def test_a_fine_tunes_file_is_another_target(changed, original, drafter, copy_of, caplog):
    def fine_tune(tensors):
        torch.manual_seed(0)
        for name, tensor in tensors.items():
            if changed in name:
                tensor += 0.02 * torch.randn_like(tensor)

    tuned = copy_of(original)
    tiny.edit_tensors(tuned, fine_tune)
    source = source_of(tiny_gguf.convert(tuned, tuned.with_name("tuned.gguf"), "Q4_0"))
    with pytest.raises(ForedraftError, match="whose weights differ from these"):
        open_drafter(drafter, source, allow_other_target=False)
    with caplog.at_level(logging.WARNING, "foredraft"):
        open_drafter(drafter, source, allow_other_target=True)
    assert "fewer draft tokens may be accepted" in caplog.text


def test_a_drafter_with_no_sample_needs_its_target_on_disk(drafter, q4, copy_of):
    config = copy_of(drafter) / "config.json"
    section = json.loads(config.read_text())["foredraft"]
    del section["target_sample"]
    tiny.edit_json(config, foredraft=section)
    open_drafter(config.parent, source_of(q4), allow_other_target=False)

    tiny.edit_json(config, foredraft=section | {"target": "owner/elsewhere"})
    with pytest.raises(ForedraftError, match="does not hold enough of it to recognise it"):
        open_drafter(config.parent, source_of(q4), allow_other_target=False)
