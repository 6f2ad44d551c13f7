"""A smaller model as the drafter."""

import json
from contextlib import nullcontext
from unittest import mock

import families
import pytest
import steered
import tiny
import tiny_gguf
import torch

from foredraft import Engine, ForedraftError
from foredraft.core.draft_node import DraftNode
from foredraft.core.span import HiddenStates, Span
from foredraft.engine import proposer_factory
from foredraft.engine.spec import adaptive_tree
from foredraft.engine.spec.cost_model import PassCosts
from foredraft.methods.assistant.drafter import AssistantDrafter

CHAIN = {"depth": 4, "width": 1, "suffix": False, "max_new_tokens": 21}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_as_its_own_drafter_has_every_token_accepted(name, sampling, tmp_path):
    folder, prompts = families.make(name, tmp_path), [[9], list(range(10, 50))]
    tiny.remove_end_tokens(folder)
    engine, options = Engine.load(folder, folder), CHAIN | sampling | {"batch_size": 2}
    expected = Engine.load(folder).generate_batch(prompts, max_new_tokens=21, **sampling)
    for shape in (
        {},
        {
            "tree": [[1], [0], [1, 0], [0, 1], [0, 0], [0, 0, 0], [0, 0, 0, 0]],
            "depth": None,
            "width": None,
        },
    ):
        results = engine.generate_batch(prompts, **options | shape)
        assert [(r.token_ids, r.target_passes) for r in results] == [
            (e.token_ids, 4) for e in expected
        ]


def test_another_family_with_padding_and_a_short_context(plain, target_folder, tmp_path):
    small = families.make("gpt2", tmp_path, vocab_size=288, max_position_embeddings=16)
    result = Engine.load(target_folder, small).generate("hello", **CHAIN)
    assert result.token_ids == plain.generate("hello", max_new_tokens=21).token_ids


@torch.inference_mode()
def test_one_pass_takes_the_new_tokens_and_a_chain_below_the_root(target_folder):
    drafter = AssistantDrafter(tiny.load_target(target_folder), tiny.VOCABULARY)
    texts, chain = [list(range(10, 20)), list(range(30, 35))], [50, 51, 52]
    roots = [DraftNode(slot, text[-1]) for slot, text in enumerate(texts)]
    nodes = [roots[0]]
    for token in chain:
        nodes.append(DraftNode(0, token, depth=len(nodes)))
        nodes[-2].children[token] = nodes[-1]
    spans = {
        slot: Span(0, text, HiddenStates(*torch.empty(2, len(text) - 1, 0)))
        for slot, text in enumerate(texts)
    }
    first = drafter.observe_and_expand(spans, [*roots, *nodes[1:3]])
    second = drafter.expand(nodes[3:])

    reference = tiny.reference(target_folder)
    chained = reference(torch.tensor([texts[0] + chain])).logits[0, -4:]
    other = reference(torch.tensor([texts[1]])).logits[0, -1:]
    expected = torch.cat([chained[:1], other, chained[1:]])
    assert torch.cat([first, second]).allclose(expected, atol=1e-3)


def test_the_lookups_chain_takes_fewer_drafter_passes(target_folder, monkeypatch):
    monkeypatch.setattr(proposer_factory, "measure_costs", lambda *_: PassCosts({1: 1, 64: 1}))
    monkeypatch.setattr(adaptive_tree, "perf_counter", lambda: 0.0)

    def drafter_passes(expands_chains):
        engine = Engine.load(target_folder, target_folder, device="cpu")
        options = {"max_new_tokens": 40, "suffix_pool": 1000}
        engine.generate("hello", depth=1, **options)  # the lookup now knows the answer
        drafter = engine._runner.drafter
        drafter.expands_chains = expands_chains
        with mock.patch.object(drafter, "_forward", wraps=drafter._forward) as forward:
            assert engine.generate("hello", **options).target_passes < 8
        return forward.call_count

    assert drafter_passes(expands_chains=True) < 0.6 * drafter_passes(expands_chains=False)


def test_beside_a_quantised_file_a_drafter_is_rounded_unless_told_not_to(tmp_path):
    file = tiny_gguf.make_gguf(tmp_path, kind="Q8_0", num_hidden_layers=1)
    twin = tiny_gguf.widened_twin(file)
    expected = tiny.reference(twin)(torch.arange(10, 30)[None]).logits[0, -1].detach()

    @torch.inference_mode()
    def error(target, **options):
        drafter = Engine.load(target, twin, device="cpu", **options)._runner.drafter
        drafter.observe({0: Span(0, list(range(10, 30)), HiddenStates(*torch.empty(2, 19, 0)))})
        return (drafter.expand([DraftNode(0, 29)]) - expected).std() / expected.std()

    assert max(error(file, quantize="none"), error(twin), error(file, kernels="torch")) < 2e-3
    at_8_bits, at_4_bits = (error(file, quantize="drafter", bits=bits) for bits in (8, 4))
    assert 2 * at_8_bits < error(file) < 0.7 * at_4_bits < 0.3


def test_another_vocabulary_is_refused(target_folder, copy_of):
    path = copy_of(target_folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ForedraftError, match=r"another vocabulary .* is 'b', not 'a'"):
        Engine.load(target_folder, path.parent)


def test_special_tokens_may_have_other_names(plain, target_folder, copy_of, caplog):
    caplog.set_level("INFO", "foredraft")
    path = copy_of(target_folder) / "tokenizer.json"
    path.write_text(path.read_text().replace("<bot>", "<|Assistant|>"))
    result = Engine.load(target_folder, path.parent).generate("hello", **CHAIN)
    assert result.token_ids == plain.generate("hello", max_new_tokens=21).token_ids
    assert result.target_passes == 4 and "such as '<|Assistant|>' for '<bot>'" in caplog.text


def test_with_renamed_special_tokens_it_decodes_exactly_with_transformers_logits(tmp_path):
    folder = tiny.make_target(tmp_path / "target")
    tiny.remove_end_tokens(folder)
    small = tiny.make_target(tmp_path / "small", num_hidden_layers=1)
    path = small / "tokenizer.json"
    assert "<bot>" in path.read_text()
    path.write_text(path.read_text().replace("<bot>", "<|Assistant|>"))
    model = tiny.reference(small)

    def reference(text, path):
        return model(torch.tensor([text + path])).logits[0, -1]

    steered.assert_decodes_exactly(folder, small, reference, forks=True, batches=True)


@pytest.mark.parametrize(("name", "is_reserved"), [("<unused7>", True), ("<div>", False)])
def test_a_special_token_may_take_only_a_reserved_ones_place(
    name, is_reserved, target_folder, copy_of
):
    path = copy_of(target_folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text().replace("<think>", name))
    tokenizer["added_tokens"] = [t for t in tokenizer["added_tokens"] if t["content"] != name]
    path.write_text(json.dumps(tokenizer))
    refused = pytest.raises(ForedraftError, match="is '<div>', not '<think>'")
    with nullcontext() if is_reserved else refused:
        assert Engine.load(target_folder, path.parent).generate("hello", **CHAIN).target_passes == 4
