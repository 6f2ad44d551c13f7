"""The GGUF file for llama.cpp, read with `gguf` alone. tests/peers runs it in llama.cpp."""

import shlex

import gguf
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from foredraft import DrafterModel, export_drafter, train_drafter
from foredraft.methods.eagle3.checkpoint import Eagle3Checkpoint

PLAIN = {"fc_norm": False, "taps": (1, 2, 3)}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}


def export(target, folder, **options):
    drafter = tiny.save_trainable(tiny.make_trainable(target, **options), target, folder / "d")
    return export_drafter(drafter, folder / "out", to="llamacpp")


def read(folder):
    """The file's settings, without the architecture in their keys, and its tensors."""
    reader = gguf.GGUFReader(folder / "drafter.gguf")
    prefix = reader.fields["general.architecture"].contents() + "."
    settings = {key.removeprefix(prefix): each.contents() for key, each in reader.fields.items()}
    tensors = {}
    for each in reader.tensors:
        is_ids = each.name == "d2t"
        values = each.data if is_ids else gguf.dequantize(each.data, each.tensor_type)
        tensors[each.name] = torch.from_numpy(np.array(values))
    return settings, tensors


def eagle3_logits(settings, tensors, embeds, aux_states):
    """The first draft step at each position, by the meaning that llama.cpp gives each entry."""

    def norm(x, name):
        eps = settings["attention.layer_norm_rms_epsilon"]
        return F.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], eps)

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def heads(x):
        return x.unflatten(1, (-1, settings["attention.key_length"])).transpose(0, 1)

    def rotate(x):
        dim = settings["rope.dimension_count"]
        frequencies = settings["rope.freq_base"] ** (-torch.arange(0, dim, 2) / dim)
        frequencies /= tensors.get("rope_freqs.weight", 1)
        turns = torch.exp(1j * torch.arange(x.shape[1])[:, None] * frequencies)
        pairs = torch.complex(x[..., 0::2], x[..., 1::2]) * settings["rope.scaling.attn_factor"]
        return torch.view_as_real(pairs * turns).flatten(2)

    if settings["norm_before_fc"]:
        aux_states = norm(aux_states, "enc.output_norm")
    state = linear(aux_states, "fc")
    normed = norm(state, "blk.0.attn_norm_2")
    joined = torch.cat([norm(embeds, "blk.0.attn_norm"), normed], dim=1)
    q, k, v = (heads(linear(joined, f"blk.0.attn_{each}")) for each in "qkv")
    mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
    state = normed if settings["norm_before_residual"] else state
    state = state + linear(mixed.transpose(0, 1).flatten(1), "blk.0.attn_output")
    normed = norm(state, "blk.0.ffn_norm")
    gated = F.silu(linear(normed, "blk.0.ffn_gate")) * linear(normed, "blk.0.ffn_up")
    return linear(norm(state + linear(gated, "blk.0.ffn_down"), "output_norm"), "output")


@pytest.mark.parametrize(
    "options", [{}, {"norm_before_fc": True, "norm_before_residual": True, "rope_parameters": YARN}]
)
@torch.no_grad()
def test_eagle3_computes_our_logits(options, target, tmp_path):
    folder = export(target, tmp_path, **PLAIN | options).folder
    settings, tensors = read(folder)
    ids, states = torch.randint(tiny.VOCABULARY, (1, 30)), torch.randn(1, 30, 3 * 56)
    ours = DrafterModel.from_pretrained(folder)
    found = eagle3_logits(settings, tensors, target.embed(ids[0]), states[0])
    torch.testing.assert_close(found, ours(ids, states).logits[0], atol=1e-3, rtol=1e-3)
    assert tensors["d2t"].equal(ours.vocabulary.long()) and settings["target_layers"] == [1, 2, 3]


def test_dspark_for_a_bf16_target_with_spare_rows(tmp_path):
    folder = tiny.make_target(tmp_path / "target", dtype=torch.bfloat16, vocab_size=264)
    options = {"markov_rank": 4, "confidence_head": True, "sliding_window": 9, "taps": (1, 3)}
    result = export(tiny.load_target(folder), tmp_path, method="dflash", layers=2, **options)
    settings, tensors = read(result.folder)
    expected = {
        "general.architecture": "dflash",
        "target_layers": [1, 3],
        "block_size": 4,
        "sample_from_anchor": True,
        "attention.causal": False,
        "attention.sliding_window": 9,
        "attention.sliding_window_pattern": [True, True],
        "tokenizer.ggml.mask_token_id": 260,
    }
    assert {key: settings[key] for key in expected} == expected
    assert len(set(settings["tokenizer.ggml.tokens"])) == 264
    saved = load_file(result.folder / "model.safetensors")
    for ours, theirs in {
        "layers.1.self_attn.k_proj.weight": "blk.1.attn_k.weight",
        "hidden_norm.weight": "enc.output_norm.weight",
        "markov_head.markov_w2.weight": "markov_w2.weight",
        "confidence_head.proj.bias": "conf_proj.bias",
    }.items():
        assert tensors[theirs].equal(saved[ours].float())


def test_the_command_makes_every_file_that_it_names(target, tmp_path):
    convert, serve = map(shlex.split, export(target, tmp_path, **PLAIN).command.splitlines())
    assert convert[2:] == [target.spec.name, "--outfile", "target.gguf"]
    assert serve[:5] == ["llama-server", "-m", "target.gguf", "-md", f"{tmp_path}/out/drafter.gguf"]


def test_a_method_with_no_gguf_writer_gets_the_converter(target, tmp_path, monkeypatch):
    monkeypatch.delattr(Eagle3Checkpoint, "as_gguf")
    convert, _, serve = map(shlex.split, export(target, tmp_path, **PLAIN).command.splitlines())
    assert convert[-4:] == ["--target-model-dir", target.spec.name, "--outfile", serve[4]]


@pytest.mark.parametrize("is_ours", [True, False])
def test_replacing_the_drafter_deletes_only_our_own_file(is_ours, target, prompts_file, tmp_path):
    folder = export(target, tmp_path, **PLAIN).folder
    if not is_ours:
        (folder / "drafter.gguf").write_text("mine")
    options = {"data": prompts_file, "steps": 1, "answer_tokens": 4, "device": "cpu"}
    train_drafter(target.spec.name, folder, overwrite=True, **options)
    assert (folder / "drafter.gguf").exists() != is_ours
