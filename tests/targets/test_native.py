"""Our decoder against transformers."""

import pytest
import tiny
import torch

from foredraft import ForedraftError
from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.torch_ops import Kernels
from foredraft.targets import source
from foredraft.targets.source import DeviceConfig, TargetSource

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 2.0},
    "llama3": LLAMA3,
    "yarn": YARN,
    "yarn-tuned": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
    "yarn-mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn-amplitude": YARN | {"attention_factor": 0.8},
}
MODELS = {
    "llama": {},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama-tied-sharded-bf16": {
        "tie_word_embeddings": True,
        "shard": "20KB",
        "dtype": torch.bfloat16,
    },
    "mistral-fp16": {"sliding_window": 7, "dtype": torch.float16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    "qwen2-window-off": {"use_sliding_window": False, "sliding_window": 9, "max_window_layers": 0},
    "qwen3": {"attention_bias": True, "num_key_value_heads": 1},
}
TOKENS = torch.randint(tiny.VOCABULARY, (80,), generator=torch.Generator().manual_seed(0)).tolist()


def logits_of(target, tokens, layout):
    return target.logits(target.forward(tokens, layout, ()).final).float().cpu()


def assert_matches_transformers(folder, **device_config):
    target, model = tiny.load_target(folder, tier="dense", **device_config), tiny.reference(folder)

    def expected(tokens):
        return model(torch.tensor([tokens])).logits[0].detach()

    chunks = [(0, 45), (45, 20), (65, 1), (66, 14)]
    ours = [logits_of(target, TOKENS[at : at + n], causal_layout(2, at, n)) for at, n in chunks]
    torch.testing.assert_close(torch.cat(ours), expected(TOKENS), atol=2e-4, rtol=1e-4)

    # The accepted path overlaps the entries that it moves to.
    tree = Tree([5, 6, 7, 8, 9], [-1, 0, 0, 2, 3])
    nodes = logits_of(target, tree.tokens, tree.layout(2, 80))
    target.commit([(2, 80, [0, 2, 3, 4])])
    after = logits_of(target, [10], causal_layout(2, 84, 1))
    wanted = expected([*TOKENS, 5, 7, 8, 9, 10])[80:]
    torch.testing.assert_close(
        torch.cat([nodes[[0, 2, 3, 4]], after]), wanted, atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("device_config", [{}, {"kernels": "torch"}], ids=["native", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match(tmp_path, name, device_config):
    folder = tiny.make_target(tmp_path, name.split("-")[0], **MODELS[name])
    assert_matches_transformers(folder, **device_config)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_on_a_gpu(tmp_path, name, gpu):
    folder = tiny.make_target(tmp_path, name.split("-")[0], **MODELS[name])
    assert_matches_transformers(folder, device=gpu, dtype="float32")


@pytest.mark.parametrize("spelling", ["new", "old"])
@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling_matches(tmp_path, name, spelling):
    folder = tiny.make_target(tmp_path, rope_parameters=ROPES[name] | {"rope_theta": 321.0})
    if spelling == "old":
        scaling = {"type" if key == "rope_type" else key: v for key, v in ROPES[name].items()}
        old = {"rope_theta": 321.0, "rope_scaling": None if name == "default" else scaling}
        tiny.edit_json(folder / "config.json", drop=["rope_parameters"], **old)
    assert_matches_transformers(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_activations_as_on_a_gpu(target, target_folder, dtype, monkeypatch):
    monkeypatch.setattr(source, "choose_kernels", lambda device, *_: Kernels(device, dtype))
    half = tiny.load_target(target_folder, tier="dense", dtype=str(dtype).removeprefix("torch."))
    ours, exact = (logits_of(each, TOKENS, causal_layout(0, 0, 80)) for each in (half, target))
    assert 0 < (ours - exact).norm() / exact.norm() < 20 * torch.finfo(dtype).eps


@pytest.mark.parametrize("count", [9, 80])  # replayed from a tape, and run op by op
def test_aux_hidden_state_k_is_the_input_of_layer_k(target, target_folder, count):
    model, seen = tiny.reference(target_folder), []
    for module in (model.model.layers[0], model.model.layers[2], model.model.norm):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    final = model.model(torch.tensor([TOKENS[:count]])).last_hidden_state[0]
    hidden = target.forward(TOKENS[:count], causal_layout(0, 0, count), (0, 2, 4))
    target.forward(TOKENS[-count:], causal_layout(0, 0, count), (0, 2, 4))  # must not disturb them
    torch.testing.assert_close(hidden.aux_states, torch.cat(seen, dim=1), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(hidden.final, final, atol=1e-4, rtol=1e-4)


def test_the_fingerprint_follows_the_weights_and_not_their_precision(target_folder, tmp_path):
    same = tiny.make_target(tmp_path / "same", dtype=torch.float16, shard="20KB")
    other = tiny.make_target(tmp_path / "other", seed=1)
    a, b, c = (TargetSource(f, DeviceConfig()).fingerprint for f in (same, target_folder, other))
    assert a == b != c


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "no gpt2 layers"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"num_hidden_layers": 5}, "lacks the tensor layers.4"),
        ({"num_hidden_layers": 3}, "nothing uses, model.layers.3"),
        ({"intermediate_size": 64}, r"shape \[90, 56\], not \[64, 56\]"),
    ],
)
def test_what_is_not_understood_is_refused(target_folder, copy_of, change, message):
    folder = copy_of(target_folder)
    tiny.edit_json(folder / "config.json", **change)
    with pytest.raises(ForedraftError, match=message):
        tiny.load_target(folder, tier="dense")


def test_a_truncated_file_is_named(target_folder, copy_of):
    path = copy_of(target_folder) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ForedraftError, match=r"cannot read .*model\.safetensors"):
        tiny.load_target(path.parent)
