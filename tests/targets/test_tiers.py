"""Choosing a tier, and each way that the hf_sequential one takes tokens back."""

import logging
import random

import families
import pytest
import tiny
import torch

from foredraft import Engine, ForedraftError
from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.rope import Rope
from foredraft.targets import source, tiers
from foredraft.targets.hf.paged import HFPagedTarget
from foredraft.targets.hf.sequential import HFSequentialTarget, Rollback
from foredraft.targets.native.decoder import NativeTarget

PROMPT = list(range(10, 31))


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "foredraft")
    return caplog


FAULTS = {
    "rope": (Rope, "_amplitude", lambda _: 1.01, "hooked", "on a prompt"),
    "commit": (PagedKVCache, "commit", lambda *_: None, "opaque", "after a rejected draft token"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_tier_whose_logits_differ_is_dropped(target_folder, monkeypatch, said, fault):
    *planted, tier, stage = FAULTS[fault]
    monkeypatch.setattr(*planted)
    result = Engine.load(target_folder, device="cpu").generate(PROMPT, max_new_tokens=12)
    assert f"): {tier} tier" in said.text and f"not dense, since its logits {stage}" in said.text
    assert result.token_ids == tiny.greedy(target_folder, PROMPT, 12)
    with pytest.raises(ForedraftError, match=f"--tier dense cannot run .* {stage}"):
        tiny.load_target(target_folder, tier="dense")


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3.5"])
def test_the_check_works_with_half_precision_activations(name, tmp_path, monkeypatch, said):
    """As on a GPU. Rounding must drop no tier, and must hide no fault."""
    folder = families.make(name, tmp_path, dtype=torch.bfloat16)
    monkeypatch.setattr(source, "choose_kernels", lambda device, dtype, _: Kernels(device, dtype))
    tiny.load_target(folder)
    assert f"): {families.tier_of(name)} tier" in said.text and "differ" not in said.text
    monkeypatch.setattr(PagedKVCache, "commit", lambda *_: None)
    monkeypatch.setattr(HFSequentialTarget, "_rewind", lambda *_: None)
    said.clear()
    tiny.load_target(folder)
    assert "whole text" in said.text


def test_a_forced_tier_runs_or_is_refused(target_folder, drafter_folder, plain, tmp_path, said):
    expected = plain.generate("hi").token_ids
    for tier in ("hooked", "opaque"):
        result = Engine.load(target_folder, drafter_folder, tier=tier).generate("hi")
        assert result.token_ids == expected and f"): {tier} tier" in said.text
    with pytest.raises(ForedraftError, match=r"--tier hooked cannot run .* its recurrence is not"):
        tiny.load_target(families.make("jamba", tmp_path), tier="hooked")


@pytest.mark.parametrize(
    ("spellings", "target_class"),
    [
        (("native", "dense"), NativeTarget),
        (("hf_paged", "hooked"), HFPagedTarget),
        (("hf_sequential", "opaque"), HFSequentialTarget),
    ],
)
def test_each_tier_has_two_spellings(target_folder, spellings, target_class):
    for spelling in spellings:
        assert type(tiny.load_target(target_folder, tier=spelling)) is target_class


@pytest.mark.parametrize("rollback", Rollback)
@pytest.mark.parametrize("name", ["mistral", "lfm2"])
@torch.no_grad()
def test_every_rollback_gives_the_models_logits(name, rollback, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "Rollback", [rollback])
    folder = families.make(name, tmp_path)
    walk(tiny.load_target(folder, tier="opaque"), tiny.reference(folder))


@torch.no_grad()
def test_a_window_that_no_mask_applies_is_ignored(tmp_path):
    folder = tiny.make_target(tmp_path, sliding_window=24)
    walk(tiny.load_target(folder, tier="opaque"), tiny.reference(folder))


@torch.no_grad()
def test_longrope_switches_where_transformers_does(tmp_path, said):
    switch = {"original_max_position_embeddings": 24}
    folder = families.make("phi3", tmp_path, rope_parameters=families.LONGROPE | switch, **switch)
    walk(tiny.load_target(folder), tiny.reference(folder))
    assert "not hooked, since its RoPE changes" in said.text


def walk(target, model):
    """Two slots take turns at random chains, prompt chunks and long steps back."""
    rng, texts = random.Random(0), [[], []]
    for step in range(40):
        text, slot = texts[step % 2], step % 2
        if step == 30:
            del text[5:]  # as when a new request takes over a slot's start
        chunk = not text or step in (3, 30) or rng.random() < 0.15
        new = rng.choices(range(4, 200), k=rng.choice([1, 12]) if chunk else rng.randint(1, 5))
        chain = Tree(new, [*range(-1, len(new) - 1)]).layout(slot, len(text))
        layout = causal_layout(slot, len(text), len(new)) if chunk else chain
        logits = target.logits(target.forward(new, layout, ()).final)
        kept = len(new) if chunk else rng.randint(1, len(new))
        target.commit([(slot, len(text), range(kept))])
        text += new[:kept]
        expected = model(torch.tensor([text]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits[kept - 1], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "message"),
    [("bert", "of type bert, .* not causal"), ("xlm", "of type xlm, .* rewrites its input")],
)
def test_what_cannot_be_decoded_exactly_is_refused_by_name(family, message, tmp_path):
    folder = tiny.make_target(tmp_path, family, **families.NO_GQA)
    with pytest.raises(ForedraftError, match=message):
        tiny.load_target(folder)
