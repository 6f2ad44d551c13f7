import json
import logging
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file

from foredraft import ForedraftError, export_drafter
from foredraft.cli.main import main
from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.eagle3.engines import sglang_aux_layers
from foredraft.targets.source import DeviceConfig, TargetSource

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
PLAIN = {"fc_norm": False, "taps": (1, 2, 4)}
WHOLE = {"method": "dflash", "layers": 2, "taps": (1, 3), "draft_vocab_size": tiny.VOCABULARY}
ENGINES = ("vllm", "sglang", "trtllm", "speculators", "llamacpp")


@pytest.fixture
def saved(target, tmp_path):
    """A function that saves an untrained drafter with the given options, and returns its folder."""

    def save(**options):
        return tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")

    return save


def load_drafter(folder, target):
    source = TargetSource(target.spec.name, DeviceConfig(device="cpu"))
    return open_drafter(folder, source, False).load(target)


def config_of(result):
    return json.loads((result.folder / "config.json").read_text())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("options", [PLAIN, WHOLE], ids=["eagle3", "dflash"])
def test_an_export_decodes_as_its_original_trains(engine, options, target, tmp_path):
    if engine == "llamacpp" and options is PLAIN:  # it cannot tap the last layer's output
        options = PLAIN | {"taps": (1, 2, 3)}
    trainable = tiny.make_trainable(target, **options)
    folder = tiny.save_trainable(trainable, target, tmp_path / "d")
    result = export_drafter(folder, tmp_path / "out", to=engine)
    tiny.assert_decodes_as_trained(trainable, load_drafter(result.folder, target), target)
    assert str(result.folder) in result.command
    anywhere = result.command.replace(str(result.folder), ".")
    anywhere = anywhere.replace(target.spec.name, Path(target.spec.name).name)
    assert anywhere in (result.folder / "README.md").read_text()


def test_each_engine_gets_aux_layers_in_its_own_numbering(saved, tmp_path):
    folder = saved(**PLAIN)
    out = {engine: export_drafter(folder, tmp_path / engine, to=engine) for engine in ENGINES[:4]}
    inner = export_drafter(saved(**PLAIN | {"taps": (0, 2, 3)}), tmp_path / "l", to="llamacpp")
    assert config_of(inner)[AUX_LAYERS] == [0, 2, 3]
    for engine in ("vllm", "speculators"):
        assert config_of(out[engine])[AUX_LAYERS] == [1, 2, 4]
    assert config_of(out["sglang"])["eagle_config"][AUX_LAYERS] == [0, 1, 3]
    assert yaml.safe_load((tmp_path / "trtllm" / "speculative_config.yaml").read_text()) == {
        "speculative_config": {
            "decoding_type": "Eagle3",
            "max_draft_len": 3,
            "eagle3_layers_to_capture": [0, 1, 3],
            "speculative_model": ".",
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
        (PLAIN, "llamacpp", "the last layer's output"),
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


# Each case: training options, the engine, the config entries by which that engine knows the variant
# (a dot leads into a section), and whether each tensor must be in the file.
VARIANTS = {
    "windows in vllm": (
        {"layers": 2, "sliding_window": 8},
        "vllm",
        {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2, "sliding_window": 8},
        {"layers.1.input_layernorm.weight": True, "layers.1.hidden_norm.weight": False},
    ),
    "two layers in trtllm": (
        {"layers": 2},
        "trtllm",
        {"num_hidden_layers": 2},
        {"layers.1.input_layernorm.weight": False, "layers.1.hidden_norm.weight": True},
    ),
    "norm_before_residual in speculators": (
        {"layers": 2, "norm_before_residual": True},
        "speculators",
        {
            "architectures": ["Eagle3DraftModel"],
            "norm_before_residual": True,
            "transformer_layer_config.num_hidden_layers": 2,
        },
        {"embed_tokens.weight": True, "layers.1.hidden_norm.weight": False},
    ),
    "mla in sglang": (
        {"decoder_type": "mla"},
        "sglang",
        {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "deepseek_v3"},
        {"midlayer.self_attn.kv_a_proj_with_mqa.weight": True},
    ),
    "narrow in sglang": (
        {"hidden_size": 40},
        "sglang",
        {"hidden_size": 40, "target_hidden_size": 56},
        {"embed_tokens.weight": True},
    ),
    "eh_proj in trtllm": (
        {"eh_proj_before_attn": True},
        "trtllm",
        {"eagle_config.eh_proj_before_attn": True},
        {"eh_proj.weight": True, "enorm.weight": True, "midlayer.input_layernorm.weight": False},
    ),
    "dspark in speculators": (
        {"method": "dflash", "markov_rank": 4, "confidence_head": True},
        "speculators",
        {
            "architectures": ["DSparkDraftModel"],
            "speculators_model_type": "dspark",
            "markov_rank": 4,
            "enable_confidence_head": True,
            "sample_from_anchor": True,
        },
        {"markov_head.markov_w2.weight": True, "confidence_head.proj.weight": True},
    ),
}


@pytest.mark.parametrize(
    ("options", "engine", "entries", "has_tensor"), VARIANTS.values(), ids=VARIANTS
)
def test_variants_go_to_the_engines_that_have_them(
    options, engine, entries, has_tensor, target, tmp_path
):
    """Our reader takes several spellings where an engine takes one, so the files are checked."""
    trainable = tiny.make_trainable(target, **options)
    folder = tiny.save_trainable(trainable, target, tmp_path / "d")
    result = export_drafter(folder, tmp_path / "out", to=engine)

    config = config_of(result)
    assert {key: reduce(dict.get, key.split("."), config) for key in entries} == entries
    tensors = load_file(result.folder / "model.safetensors")
    assert {name: name in tensors for name in has_tensor} == has_tensor
    assert config["foredraft"]["taps"] == list(trainable.aux_layers)
    tiny.assert_decodes_as_trained(trainable, load_drafter(result.folder, target), target)


def test_a_shuffled_vocabulary_is_sorted(saved, tmp_path):
    folder = saved(draft_vocab_size=tiny.VOCABULARY)
    head = load_file(folder / "model.safetensors")["lm_head.weight"].clone()
    order = torch.randperm(tiny.VOCABULARY)

    def shuffle(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"][order]
        tensors["d2t"] = order - torch.arange(tiny.VOCABULARY)

    tiny.edit_tensors(folder, shuffle)
    result = export_drafter(folder, tmp_path / "out", to="vllm")
    written = load_file(result.folder / "model.safetensors")
    assert "d2t" not in written
    assert written["lm_head.weight"].equal(head)


def test_sglang_takes_a_deepseek_targets_list_as_it_stands(target):
    spec = replace(target.spec, family="glm4_moe_lite")
    assert [sglang_aux_layers(each, spec) for each in ([1, 5], [2, 5])] == [[2, 6], [2, 5]]


def test_a_writer_that_loses_something_is_caught(saved, tmp_path, monkeypatch):
    folder = saved(rope_parameters={"rope_theta": 50})
    write = fields.write_sizes
    lost = {"rope_theta": 1e4, "rope_parameters": None}
    monkeypatch.setattr(
        fields, "write_sizes", lambda *args, **kwargs: write(*args, **kwargs) | lost
    )
    with pytest.raises(ForedraftError, match="gives other logits"):
        export_drafter(folder, tmp_path / "out", to="vllm")
    assert not (tmp_path / "out").exists()


def test_logs_name_the_output_folder(saved, tmp_path, caplog):
    folder = saved()
    with caplog.at_level(logging.INFO, logger="foredraft"):
        export_drafter(folder, tmp_path / "out", to="vllm")
    assert f"Drafter {tmp_path / 'out'}: it has no embedding" in caplog.text
    assert ".partial" not in caplog.text
    assert not caplog.handler.filters


def test_errors_name_the_output_folder(saved, tmp_path, monkeypatch):
    folder = saved()
    write = fields.write_sizes
    wrong = {"hidden_act": "gelu"}
    monkeypatch.setattr(
        fields, "write_sizes", lambda *args, **kwargs: write(*args, **kwargs) | wrong
    )
    with pytest.raises(ForedraftError) as refusal:
        export_drafter(folder, tmp_path / "out", to="vllm")
    assert f"drafter {tmp_path / 'out'} has an unsupported config" in str(refusal.value)


def test_yarn_is_added_only_on_request(drafter_folder, tmp_path):
    plain = config_of(export_drafter(drafter_folder, tmp_path / "a", to="vllm"))
    assert "rope_scaling" not in plain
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
    printed = capsys.readouterr()
    assert printed.out.startswith("sglang serve --model-path")
    assert f"Drafter {tmp_path}: " in printed.err
    assert ".partial" not in printed.err
    trained = json.loads((drafter_folder / "run.json").read_text())["result"]["acceptance_length"]
    card = (tmp_path / "README.md").read_text()
    assert f"{trained:.3f} for a chain of 3" in card and "on 6 prompts; 6 gave" in card
    assert main(command) == 2
    assert "not empty" in capsys.readouterr().err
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
    tokens, prompt_length = tiny.conversations()[0]
    ids = torch.tensor([tokens[1 : prompt_length + 1]]).repeat(3, 1)
    variants = [{}, {"layers": 2, "sliding_window": 5}, {"method": "dflash", "taps": (1, 3)}]
    expected = {}
    for number, options in enumerate(variants):
        trainable = tiny.make_trainable(target, **options)
        folder = tiny.save_trainable(trainable, target, tmp_path / f"d{number}")
        out = export_drafter(folder, tmp_path / f"p{number}", to="torch-export").folder

        # Only the batch's second text has the true hidden states.
        states = tiny.features_of(target, tokens, trainable.aux_layers).aux_states[:prompt_length]
        torch.save((ids, torch.stack([0 * states, states, -states])), out / "inputs.pt")
        batch = tiny.packed(target, trainable.aux_layers)
        logits = next(trainable.logits(trainable.model, batch, 3))[:, 0]
        if trainable.method == "eagle3":  # one call drafts one token, where DFlash's drafts a block
            logits = logits[:1]
        expected[out] = (logits, trainable.vocabulary)

    subprocess.run([sys.executable, "-c", RUN, *expected], check=True)
    for out, (logits, vocabulary) in expected.items():
        found, ids = torch.load(out / "outputs.pt")
        torch.testing.assert_close(found[1, -len(logits) :], logits, atol=5e-4, rtol=1e-4)
        assert ids.equal(vocabulary)


def test_speculators_is_refused_a_scaled_embedding(saved, tmp_path):
    folder = saved(method="dflash")
    with pytest.raises(ForedraftError, match="has no input_embedding_scale"):
        export_drafter(folder, tmp_path / "b", to="speculators", set={"input_embedding_scale": 2})
