"""8-bit weights: near the original, exact against themselves, and labelled."""

import json

import pytest
import tiny
import torch

from foredraft import Engine, ForedraftError
from foredraft.cli.main import main
from foredraft.core.draft_node import DraftNode
from foredraft.core.layout import causal_layout
from foredraft.core.span import Span
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.targets.source import DeviceConfig, TargetSource

TOKENS = list(range(5, 45))


def logits(folder, quantize, tier):
    target = TargetSource(folder, DeviceConfig(device="cpu", tier=tier), quantize).load()
    with torch.inference_mode():
        return target.logits(target.forward(TOKENS, causal_layout(0, 0, len(TOKENS)), ()).final)


@pytest.mark.parametrize("tier", ["dense", "hooked", "opaque"])
def test_the_target_is_rounded_only_if_all_is_asked(target_folder, tier):
    original = logits(target_folder, "none", tier)
    assert torch.equal(logits(target_folder, "drafter", tier), original)
    error = (logits(target_folder, "all", tier) - original).std() / original.std()
    assert 1e-3 < error < 0.1


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 1}])
@pytest.mark.parametrize("quantize", ["drafter", "all"])
def test_drafting_changes_no_token(target_folder, drafter_folder, quantize, sampling):
    engine = Engine.load(target_folder, drafter_folder, device="cpu", quantize=quantize)
    options = {"max_new_tokens": 24, "suffix": False, **sampling}
    plain = engine.generate_batch(tiny.PROMPTS, nodes=0, batch_size=1, **options)
    drafted = engine.generate_batch(tiny.PROMPTS, nodes=8, batch_size=3, **options)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert sum(each.target_passes for each in drafted) < sum(each.target_passes for each in plain)
    assert {each.lossy for each in drafted} == {quantize == "all"}


def test_a_rounded_drafter_drafts_almost_alike(target_folder, drafter_folder):
    def draft_logits(quantize):
        source = TargetSource(target_folder, DeviceConfig(device="cpu"), quantize)
        target = source.load()
        drafter = open_drafter(drafter_folder, source, False).load(target)
        states = tiny.features_of(target, TOKENS, drafter.aux_layers)
        drafter.observe({0: Span.cut(TOKENS, 0, states)})
        return drafter.expand([DraftNode(0, TOKENS[-1])])

    original = draft_logits("none")
    assert 1e-3 < (draft_logits("drafter") - original).std() / original.std() < 0.1


def test_bench_says_that_it_is_lossy(target_folder, drafter_folder, capfd):
    flags = ["--drafter", str(drafter_folder), "--quantize", "all", "--limit", "2", "--json"]
    main(["bench", str(target_folder), *flags, "--max-new-tokens", "8", "--device", "cpu"])
    out, err = capfd.readouterr()
    assert json.loads(out)["lossy"] and json.loads(out)["identical"] == 2 and "lossy" in err


def test_rounding_no_drafter_is_refused(target_folder):
    with pytest.raises(ForedraftError, match="needs a drafter with weights"):
        Engine.load(target_folder, "suffix", device="cpu", quantize="drafter")


def test_it_is_refused_without_the_native_kernels(target_folder):
    with pytest.raises(ForedraftError, match="`quantize` needs the native"):
        Engine.load(target_folder, device="cpu", kernels="torch", quantize="all")
