"""A draft model's head, cut to the low ids and the tokens of the text."""

from contextlib import closing

import pytest
import tiny
import torch
from transformers import AutoTokenizer

from foredraft import Engine
from foredraft.core.draft_node import DraftNode
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.methods.assistant import cut_head
from foredraft.methods.assistant.cut_head import CutHead

LOW_IDS = 120  # these hold the special tokens and ASCII
WIDTH = 64


@pytest.fixture(autouse=True)
def small_cut(monkeypatch):
    monkeypatch.setattr(cut_head, "_MIN_LOW_IDS", LOW_IDS)
    monkeypatch.setattr(cut_head, "_MIN_CONFIDENCE", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.make_target(
        tmp_path_factory.mktemp("cut"), hidden_size=WIDTH, num_hidden_layers=2
    )
    tiny.remove_end_tokens(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tiny.load_target(folder)


@pytest.fixture
def head(model, folder):
    return CutHead(model, AutoTokenizer.from_pretrained(folder), tiny.VOCABULARY)


def high_ids(row):
    return [token for token in range(LOW_IDS, len(row)) if row[token].isfinite()]


def test_each_request_gets_the_low_ids_and_its_own_tokens(head, folder):
    torch.manual_seed(0)
    final = torch.randn(3, WIDTH)
    expected = tiny.reference(folder).lm_head(final).detach()
    head.extend(0, [5, 200, 6, 150, 200])
    head.extend(1, [7, 130])
    head(final, [0, 1, 0])
    head.extend(0, [140])
    logits = head(final, [0, 1, 0])
    assert [high_ids(row) for row in logits] == [[140, 150, 200], [130], [140, 150, 200]]
    assert logits[:, :LOW_IDS].isfinite().all()
    kept = logits.isfinite()
    assert (logits - expected)[kept].abs().max() < 0.25 * expected.std()
    assert torch.equal(head(final[[0, 2]], [0, 0]), logits[[0, 2]])
    head.reset(0)
    assert high_ids(head(final, [0, 1, 0])[0]) == []


def test_added_tokens_and_ascii_are_kept_wherever_they_are(model, folder, monkeypatch):
    monkeypatch.setattr(cut_head, "_MIN_LOW_IDS", 70)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": tokenizer.convert_ids_to_tokens(250)})
    final = torch.eye(WIDTH)[:1]
    (logits,) = CutHead(model, tokenizer, tiny.VOCABULARY)(final, [0])
    kept = [250, *tokenizer.convert_tokens_to_ids(["z", "~"])]
    assert min(kept) > 70 and not logits[249].isfinite()
    assert logits[kept].allclose(model.logits(final)[0, kept], atol=0.03)


def test_a_text_of_ever_new_rare_tokens_gets_the_whole_head_for_a_while(head, model):
    final = torch.eye(WIDTH)[:2]
    head.extend(0, range(200, 210))
    logits = head(final, [0, 1])
    assert torch.equal(logits[0], model.logits(final)[0]) and not high_ids(logits[1])
    head.extend(0, [5] * 50)
    assert high_ids(head(final, [0, 1])[0]) == list(range(200, 210))


def test_an_unsure_token_gets_the_whole_head(head, model, monkeypatch):
    monkeypatch.setattr(cut_head, "_MIN_CONFIDENCE", 0.35)
    row = model.head(torch.tensor([9])).weight
    final = torch.cat([10 * row, 0.1 * row])
    sure, unsure = head(final, [0, 1])
    assert not high_ids(sure) and torch.equal(unsure, model.logits(final)[1])


@pytest.mark.parametrize(
    ("options", "is_cut"),
    [
        ({"quantize": "drafter"}, True),
        ({"quantize": "drafter", "cut_head": False}, False),
        ({}, False),
    ],
)
def test_only_a_quantised_drafter_is_cut_and_a_shared_prefix_counts(folder, options, is_cut):
    engine = Engine.load(folder, folder, device="cpu", **options)
    config = DecodingConfig(depth=2, width=1, max_new_tokens=1)
    prefix = [201, *range(10, 30), 202, *range(30, 50)]
    examples = as_examples([[*prefix, 203, 5], [*prefix, 6, 204]])
    first, second = engine._runner.setup.requests(examples, config)
    with closing(engine._runner.new_core(config)) as core, torch.inference_mode():
        for request in (first, second):
            core.add_request(request)
            core.step()
        assert second.num_cached_tokens >= len(prefix) - 1
        (logits,) = engine._runner.drafter.expand([DraftNode(second.slot, 204)])
    assert high_ids(logits) == ([201, 202, 204] if is_cut else list(range(LOW_IDS, len(logits))))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
def test_a_cut_model_drafts_its_own_likely_tokens_in_any_batch(folder, sampling, monkeypatch):
    monkeypatch.setattr(cut_head, "_MAX_MISS_RATE", 1)
    engine = Engine.load(folder, folder, device="cpu", quantize="drafter")
    prompts = [list(range(start, start + 80)) for start in (110, 180)]
    options = {"max_new_tokens": 40, "suffix": False, **sampling}
    plain = engine.generate_batch(prompts, nodes=0, **options)
    alone, together = (
        engine.generate_batch(prompts, depth=1, width=1, batch_size=size, **options)
        for size in (1, 2)
    )
    assert [each.token_ids for each in together] == [each.token_ids for each in plain]
    assert [each.target_passes for each in together] == [each.target_passes for each in alone]
    for prompt, result in zip(prompts, together, strict=True):
        tokens = result.token_ids
        passes, index = 0, 1
        while index < len(tokens):  # as if every token that the head has were drafted
            is_kept = tokens[index] < LOW_IDS or tokens[index] in prompt + tokens[:index]
            passes, index = passes + 1, index + 1 + is_kept
        assert 20 < passes <= result.target_passes <= passes + 3
