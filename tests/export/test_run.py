import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file

from foredraft import Engine, ForedraftError, export_drafter
from foredraft.cli.main import main
from foredraft.methods.checkpoint import fields
from foredraft.methods.eagle3.engines import sglang_aux_layers

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
PLAIN = {"fc_norm": False, "taps": (1, 2, 4)}
WHOLE = {"method": "dflash", "layers": 2, "taps": (1, 3), "draft_vocab_size": tiny.VOCABULARY}
ENGINES = ("vllm", "sglang", "trtllm", "speculators", "llamacpp")


@pytest.fixture
def saved(target, tmp_path):
    return lambda **o: tiny.save_trainable(tiny.make_trainable(target, **o), target, tmp_path / "d")


def config_of(result):
    return json.loads((result.folder / "config.json").read_text())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("options", [PLAIN, WHOLE], ids=["eagle3", "dflash"])
def test_an_export_decodes_as_its_original_trains(engine, options, target, target_folder, tmp_path):
    trainable = tiny.make_trainable(target, **options)
    folder = tiny.save_trainable(trainable, target, tmp_path / "d")
    result = export_drafter(folder, tmp_path / "out", to=engine)
    drafter = Engine.load(target_folder, result.folder, device="cpu")._runner.drafter
    tiny.assert_decodes_as_trained(trainable, drafter, target)
    assert str(result.folder) in result.command
    assert result.command in (result.folder / "README.md").read_text()


def test_each_engine_gets_taps_in_its_own_numbering(saved, tmp_path):
    folder = saved(**PLAIN)
    out = {engine: export_drafter(folder, tmp_path / engine, to=engine) for engine in ENGINES}
    for engine in ("vllm", "llamacpp", "speculators"):
        assert config_of(out[engine])[AUX_LAYERS] == [1, 2, 4]
    assert config_of(out["sglang"])["eagle_config"][AUX_LAYERS] == [0, 1, 3]
    assert yaml.safe_load((tmp_path / "trtllm" / "speculative_config.yaml").read_text()) == {
        "speculative_config": {
            "decoding_type": "Eagle3",
            "max_draft_len": 3,
            "eagle3_layers_to_capture": [0, 1, 3],
            "speculative_model": str(tmp_path / "trtllm"),
        }
    }
    served = json.loads(shlex.split(out["vllm"].command)[-1])
    assert served == {
        "method": "eagle3",
        "num_speculative_tokens": 3,
        "model": str(tmp_path / "vllm"),
    }


@pytest.mark.parametrize(
    ("options", "engine", "message"),
    [
        ({"norm_before_residual": True}, "sglang", "norm_before_residual"),
        ({"norm_before_residual": True}, "trtllm", "norm_before_residual"),
        ({"sliding_window": 8}, "sglang", "windows"),
        ({}, "llamacpp", "fc_norm"),
        (PLAIN | {"norm_output": True}, "llamacpp", "norm_output"),
        (PLAIN | {"layers": 2}, "llamacpp", "one layer"),
        ({"eh_proj_before_attn": True}, "vllm", "eh_proj_before_attn"),
        ({"decoder_type": "mla"}, "speculators", "latent"),
        ({"method": "dflash"}, "sglang", "whole vocabulary"),
        ({"method": "medusa"}, "vllm", "no current engine"),
        ({"method": "medusa"}, "torch-export", "only EAGLE-3 and DFlash"),
        ({"method": "mtp"}, "vllm", "a family comes with"),
    ],
)
def test_what_an_engine_would_ignore_is_refused(options, engine, message, saved, tmp_path):
    with pytest.raises(ForedraftError, match=message):
        export_drafter(saved(**options), tmp_path / "out", to=engine)
    assert [path.name for path in tmp_path.iterdir()] == ["d"]


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"layers": 2, "sliding_window": 8}, "vllm"),
        ({"layers": 2}, "trtllm"),
        ({"layers": 2, "norm_before_residual": True}, "speculators"),
        ({"decoder_type": "mla"}, "sglang"),
        ({"hidden_size": 40}, "sglang"),
        ({"eh_proj_before_attn": True}, "trtllm"),
        ({"method": "dflash", "markov_rank": 4, "confidence_head": True}, "speculators"),
    ],
)
def test_variants_go_to_the_engines_that_have_them(options, engine, saved, tmp_path):
    assert config_of(export_drafter(saved(**options), tmp_path / "out", to=engine))["foredraft"]


def test_a_shuffled_vocabulary_is_sorted(saved, tmp_path):
    def shuffle(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"][order]
        tensors["d2t"] = order - torch.arange(tiny.VOCABULARY)

    folder, order = saved(draft_vocab_size=tiny.VOCABULARY), torch.randperm(tiny.VOCABULARY)
    head = load_file(folder / "model.safetensors")["lm_head.weight"].clone()
    tiny.edit_tensors(folder, shuffle)
    written = load_file(
        export_drafter(folder, tmp_path / "out", to="vllm").folder / "model.safetensors"
    )
    assert "d2t" not in written and written["lm_head.weight"].equal(head)


def test_sglang_takes_a_deepseek_targets_list_as_it_stands(target):
    spec = replace(target.spec, family="glm4_moe_lite")
    assert [sglang_aux_layers(each, spec) for each in ([1, 5], [2, 5])] == [[2, 6], [2, 5]]


def test_a_writer_that_loses_something_is_caught(saved, tmp_path, monkeypatch):
    folder, write = saved(rope_parameters={"rope_theta": 50}), fields.write_sizes
    lost = {"rope_theta": 1e4, "rope_parameters": None}
    monkeypatch.setattr(fields, "write_sizes", lambda *given: write(*given) | lost)
    with pytest.raises(ForedraftError, match="gives other logits"):
        export_drafter(folder, tmp_path / "out", to="vllm")
    assert not (tmp_path / "out").exists()


def test_yarn_is_added_only_on_request(drafter_folder, tmp_path):
    assert "rope_scaling" not in config_of(
        export_drafter(drafter_folder, tmp_path / "a", to="vllm")
    )
    config = config_of(export_drafter(drafter_folder, tmp_path / "b", to="vllm", yarn_factor=4))
    length = config["foredraft"]["max_trained_length"]
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": length}
    assert config["rope_scaling"] == config["rope_parameters"] == yarn | {"rope_theta": 1e4}
    assert "before its config was changed" in (tmp_path / "b" / "README.md").read_text()


def test_the_command_measures_for_the_card_and_keeps_a_full_folder(
    drafter_folder, prompts_file, tmp_path, capsys
):
    command = ["export", str(drafter_folder), "--to", "sglang", "--out", str(tmp_path)]
    assert main([*command, "--prompts", str(prompts_file)]) == 0
    assert capsys.readouterr().out.startswith("python -m sglang.launch_server")
    trained = json.loads((drafter_folder / "run.json").read_text())["result"]["acceptance_length"]
    card = (tmp_path / "README.md").read_text()
    assert f"{trained:.3f} for a chain of 3" in card and "on 6 prompts; 6 gave" in card
    assert main(command) == 2 and "not empty" in capsys.readouterr().err
    assert "d2t" in load_file(tmp_path / "model.safetensors")


RUN = """
import sys, torch
sys.modules["foredraft"] = sys.modules["transformers"] = None
for folder in sys.argv[1:]:
    drafter = torch.export.load(f"{folder}/drafter.pt2").module()
    torch.save(drafter(*torch.load(f"{folder}/inputs.pt")), f"{folder}/outputs.pt")
"""


@torch.no_grad()
def test_programs_run_without_foredraft(target, tmp_path):
    expected, (tokens, prompt) = {}, tiny.conversations()[0]
    variants = [{}, {"layers": 2, "sliding_window": 5}, {"method": "dflash", "taps": (1, 3)}]
    for number, options in enumerate(variants):
        trainable = tiny.make_trainable(target, **options)
        folder = tiny.save_trainable(trainable, target, tmp_path / f"d{number}")
        out = export_drafter(folder, tmp_path / f"p{number}", to="torch-export").folder
        aux_layers = tiny.features_of(target, tokens, trainable.aux_layers).aux_layers[
            None, :prompt
        ]
        ids = torch.tensor([tokens[1 : prompt + 1]])
        torch.save(
            (torch.cat([ids] * 3), torch.cat([0 * aux_layers, aux_layers, -aux_layers])),
            out / "inputs.pt",
        )
        logits = next(
            trainable.logits(trainable.model, tiny.packed(target, trainable.aux_layers), 3)
        )[:, 0]
        expected[out] = logits if "method" in options else logits[:1], trainable.vocabulary
    subprocess.run([sys.executable, "-c", RUN, *expected], check=True)
    for out, (logits, vocabulary) in expected.items():
        found, ids = torch.load(out / "outputs.pt")
        torch.testing.assert_close(found[1, -len(logits) :], logits, atol=5e-4, rtol=1e-4)
        assert ids.equal(vocabulary)


def test_speculators_is_refused_a_scaled_embedding(target, tmp_path):
    folder = tiny.save_trainable(
        tiny.make_trainable(target, method="dflash"), target, tmp_path / "a"
    )
    with pytest.raises(ForedraftError, match="has no input_embedding_scale"):
        export_drafter(folder, tmp_path / "b", to="speculators", set={"input_embedding_scale": 2})
