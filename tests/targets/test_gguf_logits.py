"""A GGUF model's logits, against transformers on the values that `gguf.dequantize` gives."""

import logging

import families
import gguf
import numpy as np
import pytest
import tiny
import tiny_gguf
import torch
from tiny_gguf import SMALL, Type
from transformers.pytorch_utils import Conv1D

from foredraft import ForedraftError
from foredraft.core.layout import causal_layout
from foredraft.kernels import choose, lazy, quantized
from foredraft.targets import source as source_module
from foredraft.targets.gguf import architectures, conversions
from foredraft.targets.source import DeviceConfig, TargetSource

TOKENS = list(range(5, 245, 6))
# Errors relative to the logits' spread: in fp32, and with activations that are rounded to 8 bits.
EXACT = 1e-4
ROUNDED = 0.04

ROPE = {"rope_theta": 500.0}
SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ROPE | SHORT | {"rope_type": "yarn", "factor": 8.0}
# name: (model type, config)
NATIVE = {
    "llama": ("llama", {"rope_parameters": ROPE | SHORT | LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-3}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 32}),
    "qwen2": ("qwen2", {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 2.0}}),
    "qwen3": ("qwen3", {"rope_parameters": YARN, "head_dim": 32}),
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 16}
SOFT_CAPS = {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0}
QWEN35 = families.QWEN35 | {
    "layer_types": families.HYBRID[:2],
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
LONGROPE = families.LONGROPE | SHORT | {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
OTHERS = {
    "bloom": ("bloom", families.NO_GQA),
    "falcon": ("falcon", families.NO_GQA | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gemma2": ("gemma2", GEMMA | SOFT_CAPS),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "gemma4": ("gemma4_text", families.GEMMA4 | {"num_hidden_layers": 4}),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 7}),
    "gpt2": ("gpt2", families.NO_GQA),
    "lfm2": (
        "lfm2",
        families.UNSET
        | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "mamba": ("mamba", families.NO_GQA | {"num_attention_heads": tiny.UNSET}),
    "minimax-m2": ("minimax_m2", LOCAL_EXPERTS),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "nemotron": ("nemotron", {}),
    "phi3": ("phi3", families.UNSET | SHORT | {"pad_token_id": 0, "rope_parameters": LONGROPE}),
    "qwen2moe": ("qwen2_moe", SHARED_EXPERT),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | SHARED_EXPERT | {"intermediate_size": tiny.UNSET}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "stablelm": ("stablelm", families.UNSET | {"use_qkv_bias": True}),
    "starcoder2": ("starcoder2", {"sliding_window": 7}),
}


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "foredraft")
    return caplog


@pytest.fixture(scope="module")
def wide_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return tiny_gguf.make_original(folder, num_hidden_layers=1, intermediate_size=256)


@pytest.fixture(scope="module")
def small_original(tmp_path_factory):
    return tiny_gguf.make_original(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture
def q8_file(small_original, tmp_path):
    return tiny_gguf.convert(small_original, tmp_path / "q8.gguf", "Q8_0")


@torch.no_grad()
def logits_of(target):
    return target.logits(target.forward(TOKENS, causal_layout(0, 0, len(TOKENS)), ()).final)


@torch.no_grad()
def reference_logits(model):
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0]


def relative_errors(logits, expected):
    return (logits - expected).std(dim=1) / expected.std()


def errors(target, folder):
    """Of each token, against transformers on that folder."""
    return relative_errors(logits_of(target), reference_logits(tiny.reference(folder)))


def round_activations(model):
    """Have transformers' model round its matrices' inputs to 8 bits, as llama.cpp does."""

    def round_input(_, inputs):
        if inputs[0].shape[-1] % 32:
            return inputs
        blocks = gguf.quantize(inputs[0].contiguous().numpy(), Type.Q8_0)
        return torch.from_numpy(gguf.dequantize(blocks, Type.Q8_0))

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            module.register_forward_pre_hook(round_input)
    return model


def file_errors(path, **options):
    return errors(tiny.load_target(path, **options), tiny_gguf.widened_twin(path))


@pytest.mark.parametrize("name", NATIVE)
def test_the_four_families_run_on_our_decoder(name, tmp_path, said):
    family, config = NATIVE[name]
    path = tiny_gguf.make_gguf(tmp_path, family, "Q8_0", **SMALL | config)
    assert EXACT < file_errors(path).max() < ROUNDED
    assert f"({family}, GGUF Q8_0 weights" in said.text and "): dense tier" in said.text
    assert file_errors(path, kernels="torch").max() < EXACT


def test_queries_and_keys_left_in_the_files_order_would_be_noticed(q8_file, monkeypatch):
    monkeypatch.delitem(conversions._BY_ARCHITECTURE, "llama")
    assert file_errors(q8_file).max() > 2 * ROUNDED


def test_every_architecture_that_is_read_is_tested():
    assert architectures.ARCHITECTURES.keys() <= NATIVE.keys() | OTHERS.keys()


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_run_on_transformers_with_our_matmul(name, tmp_path, monkeypatch):
    family, config = OTHERS[name]
    path = tiny_gguf.make_gguf(tmp_path, family, "Q8_0", **SMALL | config)
    model = tiny.reference(tiny_gguf.widened_twin(path))
    expected = reference_logits(model)
    widened = logits_of(tiny.load_target(path, kernels="torch"))
    assert relative_errors(widened, expected).max() < EXACT

    unpacked = []
    unpack = lazy._Matrix._unpack
    monkeypatch.setattr(lazy._Matrix, "_unpack", lambda self: unpacked.append(1) or unpack(self))
    # Families differ tenfold in how much rounding moves them, and it may change a token's experts.
    ours = relative_errors(logits_of(tiny.load_target(path)), expected)
    theirs = relative_errors(reference_logits(round_activations(model)), expected)
    assert EXACT < ours.median() < 2 * theirs.median()
    assert not unpacked


def test_an_early_gemma2_file_gets_the_models_window_and_soft_caps(tmp_path):
    original = tiny_gguf.make_original(tmp_path / "original", "gemma2", **SMALL)
    keys = ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    absent = {f"gemma2.{key}": None for key in keys}
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "F16", metadata=absent)
    ours, own = (TargetSource(name, DeviceConfig()).config.text for name in (path, original))
    for field in ("sliding_window", "layer_types", *SOFT_CAPS):
        assert getattr(ours, field) == getattr(own, field)


@pytest.mark.parametrize("kind", [*quantized.NATIVE_TYPES, "Q4_K_M"])
def test_a_type_with_a_kernel_is_not_widened(kind, wide_original, tmp_path, said):
    path = tiny_gguf.convert(wide_original, tmp_path / "m.gguf", kind)
    source = TargetSource(path, DeviceConfig(device="cpu"))
    assert EXACT < errors(source.load(), tiny_gguf.widened_twin(path)).max() < ROUNDED
    assert f"GGUF {kind} weights" in said.text and "widened" not in said.text
    assert 0.9 < source.weight_bytes / path.stat().st_size < 1


@pytest.mark.parametrize("tier", ["hooked", "opaque"])
def test_a_mix_of_types_runs_on_the_other_tiers(tier, wide_original, tmp_path):
    path = tiny_gguf.convert(wide_original, tmp_path / "m.gguf", "Q4_K_M")
    assert EXACT < file_errors(path, tier=tier).max() < ROUNDED


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_a_file_of_floats_is_exact(kind, small_original, tmp_path):
    assert file_errors(tiny_gguf.convert(small_original, tmp_path / "m.gguf", kind)).max() < EXACT


@pytest.mark.parametrize(("kind", "stored"), [("IQ4_NL", "296.1 kB"), ("Q2_K", "172.7 kB")])
def test_another_type_is_widened_at_a_stated_cost(kind, stored, wide_original, tmp_path, said):
    path = tiny_gguf.convert(wide_original, tmp_path / "m.gguf", kind)
    assert file_errors(path).max() < 5e-3  # the weights and the KV cache are in fp16
    assert f"m.gguf has 9 tensors in {kind}, for which there is no kernel" in said.text
    assert f"take 1.1 MB, not {stored}" in said.text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kernels": "torch"}, "--kernels torch was given"),
        ({"dtype": "float32"}, "--dtype was given"),
        ({}, "the native kernels were not built"),
    ],
)
def test_widening_the_whole_file_is_said(options, reason, q8_file, monkeypatch, said):
    if not options:
        for module in (choose, source_module):
            monkeypatch.setattr(module, "native_kernels_built", lambda: False)
    assert file_errors(q8_file, **options).max() < EXACT
    assert f"q8.gguf is widened to float32 at load, since {reason}." in said.text
    assert "take 380.2 kB, not 101.9 kB" in said.text


@pytest.mark.gpu
def test_on_a_gpu_the_file_is_widened(q8_file, said):
    target = tiny.load_target(q8_file, device="cuda")
    expected = logits_of(tiny.load_target(q8_file, kernels="torch"))
    assert (logits_of(target).cpu() - expected).std() / expected.std() < ROUNDED
    assert "widened to bfloat16 at load, since only the CPU has kernels" in said.text


def test_a_split_file_is_the_same_model_by_any_shard(small_original, q8_file, tmp_path):
    tiny_gguf.convert(small_original, tmp_path / "split.gguf", "Q8_0", max_tensors=8)
    shards = sorted(tmp_path.glob("split-*.gguf"))
    expected = logits_of(tiny.load_target(q8_file))
    assert len(shards) == 3
    for shard in (shards[0], shards[-1]):
        assert torch.equal(logits_of(tiny.load_target(shard)), expected)


def test_fused_queries_keys_and_values_are_taken_apart(tmp_path):
    def fuse(tensors):
        for pattern in [f"blk.{n}.attn_{{}}.{kind}" for n in (0, 1) for kind in ("weight", "bias")]:
            arrays, types = zip(*(tensors.pop(pattern.format(role)) for role in "qkv"), strict=True)
            tensors[pattern.format("qkv")] = (np.concatenate(arrays), types[0])

    original = tiny_gguf.make_original(tmp_path / "original", "qwen2", **SMALL)
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "Q8_0", edit=fuse)
    assert file_errors(path).max() < ROUNDED


@pytest.mark.parametrize("tier", ["dense", "hooked"])
def test_four_bits_on_safetensors_is_q4_0_with_8_bit_ends(tier, small_original, tmp_path):
    mix = {"": "Q4_0", "token_embd": "Q8_0", "output": "Q8_0"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny_gguf.MIXES, "Q4_0", mix)
        twin = tiny_gguf.widened_twin(
            tiny_gguf.convert(small_original, tmp_path / "m.gguf", "Q4_0")
        )
    config = DeviceConfig(device="cpu", tier=tier)
    rounded = TargetSource(small_original, config, "all", bits=4).load()
    error = errors(rounded, small_original).mean()
    assert 0.6 < error / errors(tiny.load_target(twin), small_original).mean() < 1.1


def test_only_a_file_of_floats_can_be_quantised(small_original, q8_file, tmp_path):
    config = DeviceConfig(device="cpu")
    floats = tiny_gguf.convert(small_original, tmp_path / "m.gguf", "F32")
    from_file = TargetSource(floats, config, "all", bits=4).load()
    from_folder = TargetSource(small_original, config, "all", bits=4).load()
    assert torch.equal(logits_of(from_file), logits_of(from_folder))
    with pytest.raises(ForedraftError, match="is quantised already"):
        TargetSource(q8_file, config, "all", bits=4)
