"""Recurrent, latent and sparse layers in batches and trees, against transformers' logits."""

import random

import families
import pytest
import tiny
import torch
from transformers.models.bamba import modeling_bamba

from foredraft import ForedraftError
from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.operands import BLOCK
from foredraft.kernels.torch_ops import Kernels
from foredraft.targets import source

CASES = [
    ("qwen3.5", {"tier": "dense"}),
    ("qwen3.5", {"tier": "dense", "kernels": "torch"}),
    *(
        (name, {"tier": "hooked"})
        for name in ["qwen3.5", "lfm2", "deepseek-v3", *families.STATEFUL]
    ),
]


@torch.no_grad()
def assert_logits_are_transformers(target, model):
    """Two slots share each pass: in prefill chunks, and then with trees, on a random path each."""
    rng, texts = random.Random(0), [[], []]
    for chunks in ([70, 1], [9, 30], [0, 2], [0, 0], [0, 0], [0, 0]):
        tokens, layout, rows, paths = [], [], [], []
        for slot, size in enumerate(chunks):
            length = len(texts[slot])
            new = rng.choices(range(4, 200), k=size or 6)
            path = range(size)
            if size:
                layout += causal_layout(slot, length, size)
            else:
                layout += Tree(new, [-1, 0, 1, 0, 3, 4]).layout(slot, length)
                path = rng.choice([[0], [0, 1], [0, 3], [0, 3, 4, 5]])
                paths.append((slot, length, path))
            rows.append([len(tokens) + node for node in path])
            tokens += new
            texts[slot] += [new[node] for node in path]
        logits = target.logits(target.forward(tokens, layout, ()).final).cpu()
        target.commit(paths)
        for text, own in zip(texts, rows, strict=True):
            expected = model(torch.tensor([text]), use_cache=False).logits[0, -len(own) :]
            torch.testing.assert_close(logits[own], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "options"), CASES, ids=lambda each: str(each).strip("{}"))
def test_logits_are_transformers(name, options, tmp_path):
    folder = families.make(name, tmp_path)
    assert_logits_are_transformers(tiny.load_target(folder, **options), tiny.reference(folder))


@pytest.mark.parametrize("name", ["qwen3.5", "bamba", "glm-5"])
def test_on_a_gpu(name, gpu, tmp_path):
    folder = families.make(name, tmp_path)
    tier = (families.TEXT | families.STATEFUL)[name][1]
    if tier == "hooked" and not hasattr(modeling_bamba, "mamba2_scan_forward"):
        pytest.skip("this transformers is too old for these layers to run on the hf_paged tier")
    target = tiny.load_target(folder, device=gpu, tier=tier)
    assert_logits_are_transformers(target, tiny.reference(folder))


def test_a_published_qwen3_5_runs_on_our_decoder(tmp_path):
    """It is in bf16 with a few tensors in fp32, and has a vision tower and an MTP module."""
    text = tiny.SIZES | families.QWEN35 | {"attention_bias": True}
    text["layer_types"] = ["linear_attention"] * 2 + ["full_attention", "linear_attention"]
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 56}
    families.save_vision_model(
        tmp_path, "qwen3_5", text_config=text, vision_config=tower, tie_word_embeddings=True
    )

    def as_published(tensors):
        for key, tensor in tensors.items():
            if not key.endswith(("A_log", "linear_attn.norm.weight")):
                tensors[key] = tensor.bfloat16()
        tensors["mtp.fc.weight"] = torch.zeros(56, 112).bfloat16()

    tiny.edit_tensors(tmp_path, as_published)
    target = tiny.load_target(tmp_path, tier="dense")
    assert_logits_are_transformers(target, tiny.reference(tmp_path))


def test_a_qwen3_5_with_misshapen_queries_is_refused(tmp_path):
    key = "model.layers.3.self_attn.q_proj.weight"
    tiny.edit_tensors(families.make("qwen3.5", tmp_path), lambda t: t.update({key: t[key][:63]}))
    with pytest.raises(ForedraftError, match=rf"{key} of shape \[63, 56\], not \[128, 56\]"):
        tiny.load_target(tmp_path)


def test_a_qwen3_5_with_an_unknown_part_still_loads(tmp_path, caplog):
    caplog.set_level("INFO", "foredraft")
    tiny.edit_tensors(families.make("qwen3.5", tmp_path), lambda t: t.update(score=torch.ones(2)))
    assert tiny.load_target(tmp_path).branches
    assert "not dense, since" in caplog.text and "nothing uses, score" in caplog.text


@pytest.mark.parametrize(("name", "floats"), [("deepseek-v3", 4 * 20), ("glm-5", 4 * 20 + 2 * 16)])
def test_a_token_of_mla_takes_one_latent_in_each_layer(name, floats, tmp_path):
    """A latent has 16 + 4 floats. GLM-5 adds a key for each of its two indexers."""
    caches = tiny.load_target(families.make(name, tmp_path)).caches
    assert sum(cache.block_bytes for cache in caches) == BLOCK * floats * 4


@pytest.mark.parametrize("name", ["deepseek-v3", "bamba"])
def test_they_pass_the_probe_with_half_precision_activations(name, tmp_path, monkeypatch):
    folder = families.make(name, tmp_path, dtype=torch.bfloat16)
    monkeypatch.setattr(source, "choose_kernels", lambda device, dtype, _: Kernels(device, dtype))
    assert tiny.load_target(folder).branches
