"""`train --dry-run` from a config alone, and `--plan-for`."""

import json
import shlex
import shutil
from pathlib import Path

import families
import hub_like
import pytest
import stored
import tiny
from transformers import AutoConfig

from foredraft import ForedraftError, train_drafter
from foredraft.cli.main import main
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train.dry_run import run
from foredraft.train.dry_run.target_size import TargetSize

LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
}


def config_only(config, folder="large"):
    AutoConfig.for_model(**config).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def plan(config=LLAMA_70B, **options):
    return train_drafter(config_only(config), steps=2000, **options).needs


def test_sizes_are_the_published_ones(workspace):
    dense = TargetSize.of(TargetSource(config_only(LLAMA_70B), DeviceConfig()))
    assert dense.parameters == dense.active_parameters == 70_553_706_496
    assert (dense.weight_bytes, dense.kv_bytes_per_token) == (2 * dense.parameters, 327_680)
    mixture = TargetSize.of(TargetSource(config_only(QWEN3_30B), DeviceConfig()))
    assert round(mixture.parameters / 1e9, 1) == 30.5
    assert round(mixture.active_parameters / 1e9, 1) == 3.4


def test_a_plan_for_gpus_that_are_not_here(workspace, user_cache, caplog):
    needs = plan(plan_for="8xH100", for_="vllm", chat_template_kwargs={"a": "b c"})
    words = shlex.split(needs.command)
    assert words[:7] == ["torchrun", "--nproc-per-node", "8", "-m", "foredraft", "train", "large"]
    assert words[7:] == [
        *("--steps", "2000", "--for", "vllm", "--chat-template-kwargs", '{"a": "b c"}'),
        *("--tensor-parallel", "4"),
    ]
    assert needs.memory["target"] == 2 * 70_553_706_496 // 4
    assert needs.memory["target"] < needs.peak_memory < 72e9 and "not fit" not in caplog.text
    assert needs.tokens["trained"] == 2000 * 2 * 8192  # two groups of four ranks
    # A layer, its wider input and fc have 1.14B weights. Each is used up to three times a token.
    flops_per_token = needs.seconds["training"] * 8 * 0.4 * 989e12 / needs.tokens["trained"]
    assert 6 * 1.14e9 < flops_per_token < 6 * 1.14e9 * 6
    assert needs.disk["features"] == pytest.approx(needs.tokens["written"] * 4 * 8192 * 2, rel=0.1)
    assert "This assumes:\n- 8 x H100, each with 80 GB" in str(needs)
    assert not user_cache.exists()


@pytest.mark.parametrize(
    ("config", "options", "start", "end", "fits"),
    [
        (LLAMA_70B, {"plan_for": "h100"}, "foredraft train", "2000", False),
        (LLAMA_70B, {"plan_for": "4xH100"}, "torchrun --nproc-per-node 4", "parallel 4", True),
        (LLAMA_70B, {"plan_for": "16xH200", "method": "dflash"}, "torchrun", "4 --fsdp", True),
        (QWEN3_30B, {"plan_for": "2xA100"}, "foredraft train", "--device all", True),
    ],
)
def test_the_layout_follows_what_fits(config, options, start, end, fits, workspace, caplog):
    command = plan(config, **options).command
    assert command.startswith(start) and command.endswith(end)
    assert ("--nnodes 2" in command) == options["plan_for"].startswith("16")
    assert ("would not fit" not in caplog.text) == fits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "dflash", "markov_rank": 4},
        {"method": "medusa"},
        {"hidden_size": 32, "decoder_type": "mla"},
        {"warm_start": "first"},
    ],
    ids=str,
)
def test_counted_memory_is_that_of_a_real_pass(options, workspace, monkeypatch):
    if "warm_start" in options:
        stored.train("first", steps=1)
    monkeypatch.setattr("foredraft.train.memory._EVALUATION_COPIES", 0)
    monkeypatch.setattr("foredraft.train.dry_run.made_up._LOSS_BYTES_PER_LOGIT", 0)
    options = options | {"dry_run": True, "batch_tokens": 256, "answer_tokens": 40}
    timed = stored.train(**options).needs
    monkeypatch.setattr(run, "_MAX_TIMED_BYTES", 0)
    counted = stored.train(**options).needs
    assert "timed just now" in str(timed) and "this machine" in str(counted)
    assert (counted.disk, counted.tokens) == (timed.disk, timed.tokens)
    assert counted.memory["drafter"] == timed.memory["drafter"]
    assert counted.memory["activations"] == pytest.approx(timed.memory["activations"], rel=0.5)


def test_its_command_runs_and_nothing_is_fetched_before(workspace, monkeypatch, capsys):
    with hub_like.serving(monkeypatch, workspace / "cache") as hub:
        hub.put("owner/model", workspace / "model")
        flags = "--data rows.jsonl --steps 2 --taps 1 2 --no-fc-norm --answer-tokens 4 --out out"
        assert main(f"train owner/model {flags} --dry-run".split()) == 0
        assert "config.json" in hub.downloaded and "model.safetensors" not in hub.downloaded
        stored.train("first", steps=1)
        planned = "train owner/model --warm-start first --for vllm --plan-for H100 --device cpu"
        said = capsys.readouterr().out
        assert main(planned.split()) == 0 and "--device" not in capsys.readouterr().out
        assert "model.safetensors" not in hub.downloaded
        command = said.split("Start it with: foredraft ")[1].splitlines()[0]
        assert main(shlex.split(command)) == 0
    config = json.loads(Path("out/config.json").read_text())
    assert config["foredraft"]["taps"] == [1, 2] and not config.get("fc_norm")


def test_a_hybrid_caches_only_its_attention_layers(workspace):
    folder = families.make("qwen3.5", workspace / "hybrid")
    shutil.move(folder / "model.safetensors", workspace)
    assert TargetSize.of(TargetSource(folder, DeviceConfig())).kv_bytes_per_token == 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan_for": "8xH1000"}, "write it as in 8xH100, with one of A10G"),
        ({"plan_for": "0xH100"}, "cannot lay out 0 GPUs"),
        ({"plan_for": "12xH100"}, "a multiple of 8"),
        ({"plan_for": "8xH100", "tensor_parallel": 3}, "does not fit 8 ranks"),
    ],
)
def test_hardware_that_cannot_be_planned_for(options, message, workspace):
    with pytest.raises(ForedraftError, match=message):
        stored.train(**options)
