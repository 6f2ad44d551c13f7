"""Against the real tools, each in an environment of its own. docs/contributing.md says how."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import tiny
import torch

import foredraft
from foredraft.data.readers.prompts import read_prompts

HERE = Path(__file__).parent
DFLASH = {"method": "dflash", "layers": 2, "taps": (1, 3)}


def given(name):
    """The value of an environment variable. The test is skipped if it is not set."""
    if not os.environ.get(name):
        pytest.skip(f"set {name} to run this")
    return os.environ[name]


def compare(job, target, folder, aux_layers):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, tiny.VOCABULARY, (1, 16), generator=generator)
    states = torch.randn(1, 16, 56 * len(aux_layers), generator=generator)
    torch.save((ids, states), folder / "inputs.pt")
    command = [given("FOREDRAFT_PEERS_PYTHON"), HERE / "in_trainers.py", job, target, folder]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    model = foredraft.DrafterModel.from_pretrained(folder / "drafter", target=target)
    assert model.taps == aux_layers
    theirs = torch.load(folder / "logits.pt")
    torch.testing.assert_close(model(ids, states).logits, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("job", "aux_layers"),
    [
        ("modelopt_eagle3", (1, 2, 3)),
        ("modelopt_dflash", (1, 3)),
        ("modelopt_dflash2", (1, 3)),
        ("speculators_eagle3", (1, 2, 3)),
    ],
)
def test_their_drafter_gives_their_logits_here(job, aux_layers, target_folder, tmp_path):
    compare(job, target_folder, tmp_path, aux_layers)


@pytest.mark.parametrize(
    ("job", "engine", "options"),
    [
        ("load_in_speculators", "speculators", {"taps": (1, 2, 3), "layers": 2}),
        ("load_in_speculators", "speculators", DFLASH),
        (
            "load_in_speculators",
            "speculators",
            DFLASH | {"method": "dflash2", "draft_vocab_size": None},
        ),
        ("load_in_dflash", "vllm", DFLASH | {"draft_vocab_size": tiny.VOCABULARY}),
    ],
)
def test_our_drafter_gives_our_logits_there(job, engine, options, target, tmp_path):
    given("FOREDRAFT_PEERS_PYTHON")
    ours = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "ours")
    foredraft.export_drafter(ours, tmp_path / "drafter", to=engine)
    compare(job, target.spec.name, tmp_path, options["taps"])


@pytest.mark.parametrize("engine", ["vllm", "speculators"])
@pytest.mark.parametrize("method", ["EAGLE3", "DFLASH"])
def test_vllm_accepts_as_much_as_we_do(method, engine, tmp_path):
    python = given("FOREDRAFT_VLLM_PYTHON")
    target = given("FOREDRAFT_TARGET")
    drafter = given(f"FOREDRAFT_{method}")
    prompts = [example.prompt for example in read_prompts(given("FOREDRAFT_PROMPTS"), 12)]
    result = foredraft.export_drafter(drafter, tmp_path / "out", to=engine, target=target)
    speculation = {
        "method": method.lower(),
        "model": str(result.folder),
        "num_speculative_tokens": 3,
    }
    if engine == "vllm":
        assert json.loads(shlex.split(result.command)[-1]) == speculation
    command = [python, HERE / "vllm_acceptance.py", tmp_path / "length", target]
    subprocess.run([*command, json.dumps(speculation), json.dumps(prompts)], check=True)
    theirs = float((tmp_path / "length").read_text())
    chain = {"depth": 3, "width": 1, "suffix": False, "batch_size": 4}
    done = foredraft.Engine.load(target, drafter).generate_batch(prompts, **chain)
    ours = sum(len(each.token_ids) - 1 for each in done) / sum(each.target_passes for each in done)
    print(f"{method} in the {engine} layout: {theirs:.3f} in vLLM, {ours:.3f} here")
    assert ours > 1.1 and theirs == pytest.approx(ours, rel=0.03)
