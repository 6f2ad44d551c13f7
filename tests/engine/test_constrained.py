"""Decoding under a grammar, against transformers' logits and llguidance's masks used directly."""

import json
from contextlib import closing
from unittest import mock

import families
import numpy as np
import pytest
import tiny
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from pydantic import BaseModel

from foredraft import Engine, ForedraftError
from foredraft.cli.main import main
from foredraft.core.sampling import Sampler, SamplingOps, derive_seed
from foredraft.core.tree import Tree
from foredraft.data.grammar import constraint
from foredraft.data.grammar.compiler import GrammarCompiler
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import run_to_completion
from foredraft.engine.data_parallel import Replica, _picklable_copy
from foredraft.engine.request import Choice

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "kind": {"enum": ["cat", "cow", "dog"]},
        "ages": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["name", "kind", "ages"],
    "additionalProperties": False,
}
STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PROMPTS = [[5, 9, 40 + n] for n in range(3)]
SAMPLERS = [{}, {"temperature": 1.5}, {"temperature": 2, "top_k": 4, "top_p": 0.8, "min_p": 0.3}]
TREE = {"depth": 4, "width": 2, "nodes": 7}
IN_GRAPHS = {"kernels": "torch", "graphs": "on"}


def new_matcher():
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, defaults=STYLE)
    return LLMatcher(from_tokenizer(tiny.byte_tokenizer()), grammar)


def allowed_by(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return torch.from_numpy(bits[: tiny.VOCABULARY]).bool()


@pytest.fixture(scope="module")
def expected(target_folder):
    """For each sampler, each prompt's answer, one token at a time."""
    model = tiny.reference(target_folder)

    @torch.no_grad()
    def answer(index, prompt, options):
        sampler = Sampler(**options, seed=derive_seed(0, index))
        matcher = new_matcher()
        tokens = list(prompt)
        while tokens[-1] != 0:
            allowed = allowed_by(matcher)
            logits = torch.zeros(tiny.VOCABULARY)
            if allowed.sum() > 1:
                logits = model(torch.tensor([tokens])).logits[0, -1]
            tokens.append(sampler.sample(logits.masked_fill(~allowed, -torch.inf), len(tokens)))
            matcher.consume_token(tokens[-1])
        return tokens[len(prompt) :]

    return [[answer(*each, options) for each in enumerate(PROMPTS)] for options in SAMPLERS]


@pytest.fixture(scope="module")
def drafting(target_folder, drafter_folder):
    return Engine.load(target_folder, drafter_folder, device="cpu")


def answers(engine, **options):
    return engine.generate_batch(PROMPTS, json_schema=SCHEMA, batch_size=2, **options)


@pytest.mark.parametrize(
    ("has_drafter", "tree"),
    [
        (False, {"nodes": 0}),
        (False, {}),
        (True, {}),
        (True, TREE),
        (True, {"tree": [[0], [1], [0, 0]]}),
    ],
)
def test_the_text_is_that_of_constrained_plain_decoding(
    has_drafter, tree, plain, drafting, expected
):
    for options, tokens in zip(SAMPLERS, expected, strict=True):
        found = answers(drafting if has_drafter else plain, **tree, **options)
        assert [each.token_ids for each in found] == tokens
        for each in found:
            assert list(json.loads(each.text)) == SCHEMA["required"]
            # Over half of the tokens are forced, and those are drafted even with no drafter.
            if tree == {"nodes": 0}:
                assert each.target_passes == len(each.token_ids) - 1
            else:
                assert each.target_passes < 0.7 * len(each.token_ids)


def test_graphs_give_the_eager_executors_tokens_and_acceptance(
    each_device, target_folder, drafter_folder, drafting, expected
):
    engine = Engine.load(target_folder, drafter_folder, device=each_device, **IN_GRAPHS)
    for options, tokens in zip(SAMPLERS, expected, strict=True):
        assert answers(engine, **TREE, **options) == answers(drafting, **TREE, **options)
        for tree in ({}, {"nodes": 0}):
            assert [each.token_ids for each in answers(engine, **tree, **options)] == tokens
    assert all(graph._inputs.masks.shape[1] for graph in engine._runner._graphs._captured.values())


def test_a_batch_may_mix_requests_with_and_without_a_grammar(
    target_folder, drafter_folder, plain, expected
):
    for place in ({}, IN_GRAPHS):
        runner = Engine.load(target_folder, drafter_folder, device="cpu", **place)._runner
        free = DecodingConfig(max_new_tokens=90, batch_size=2, **TREE)
        requests = runner.setup.requests(
            as_examples(PROMPTS[:1]), DecodingConfig(json_schema=SCHEMA)
        )
        requests += runner.setup.requests(as_examples(["hi"]), free)
        runner.decode(requests, free, drafting=True)
        assert requests[0].new_tokens == expected[0][0]
        assert requests[1].new_tokens == plain.generate("hi", max_new_tokens=90).token_ids


def test_the_drafter_spends_its_tree_on_what_each_nodes_grammar_allows(target_folder, monkeypatch):
    """Its three likeliest tokens are never allowed, and the true one is its next."""

    class Stubborn(tiny.Scripted):
        def expand(self, guesses):
            logits = super().expand(guesses)
            logits[:, 1:4] = 50  # special tokens
            return logits

    prompt = PROMPTS[0]
    tokens = Engine.load(target_folder, device="cpu").generate(prompt, json_schema=SCHEMA).token_ids
    engine = tiny.engine_with(target_folder, Stubborn(prompt + tokens))
    trees = []
    layout = Tree.layout
    monkeypatch.setattr(Tree, "layout", lambda *given: trees.append(given) or layout(*given))
    found = engine.generate(prompt, json_schema=SCHEMA, depth=4, width=2, nodes=8, suffix=False)
    assert found.token_ids == tokens and found.target_passes == -(-(len(tokens) - 1) // 5)
    for tree, _, length in trees:
        matchers = [new_matcher()]
        matchers[0].consume_tokens((prompt + tokens)[len(prompt) : length + 1])
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            assert allowed_by(matchers[parent])[token]
            matchers.append(matchers[parent].deep_copy())
            matchers[-1].consume_token(token)


class Pet(BaseModel):
    tame: bool


def test_a_schema_may_be_a_class_or_a_file_and_survives_a_handover(
    drafting, target_folder, tmp_path, capsys
):
    found = drafting.generate("hi", json_schema=Pet)
    Pet.model_validate_json(found.text)
    assert found.message == {"role": "assistant", "content": found.text}
    assert drafting.resume(drafting.prefill("hi", json_schema=Pet)).text == found.text

    command = [
        "generate",
        str(target_folder),
        "--prompt",
        "hi",
        "--json-schema",
        str(tmp_path / "s"),
    ]
    assert main(command) == 2 and "No such file" in capsys.readouterr().err
    (tmp_path / "s").write_text(json.dumps(Pet.model_json_schema()))
    assert main(command) == 0 and capsys.readouterr().out == found.text + "\n"
    assert main([*command, "--max-new-tokens", "3"]) == 0
    assert "1 of 1 answers were cut short" in capsys.readouterr().err


def test_tools_that_cannot_be_used_are_refused(drafting):
    tool = {"type": "function", "function": {"name": "add", "parameters": SCHEMA}}
    with pytest.raises(ForedraftError, match=r"`tools` needs a chat"):
        drafting.generate([5], tools=[tool])
    with pytest.raises(ForedraftError, match=r"`tool_choice` names 'sum'"):
        drafting.generate("hi", tools=[tool], tool_choice="sum")


def test_a_grammar_that_fails_midway_is_an_error(plain, monkeypatch):
    monkeypatch.setattr(constraint, "SECONDS_PER_TOKEN", -1)
    with pytest.raises(ForedraftError, match="simplify it"):
        plain.generate("hi", regex="a+")
    with pytest.raises(ForedraftError, match="simplify it"):
        list(plain.stream("hi", regex="a+"))


@pytest.mark.parametrize(("filters", "expected"), [({}, "b"), ({"top_k": 2, "min_p": 0.5}, "a")])
def test_a_sample_from_unmasked_logits_is_kept_only_without_filters(plain, filters, expected):
    """A fused sampler takes all rows at once. Its filters have then counted barred tokens."""
    options = DecodingConfig(regex="[ab]", temperature=1, **filters)
    (request,) = plain._runner.setup.requests(as_examples([[5]]), options)
    a, b = tiny.byte_tokenizer().encode("ab")
    logits = torch.zeros(tiny.VOCABULARY)
    logits[a] = 50
    request.sample_next(logits, Choice(b, is_sample=True), (), SamplingOps())
    assert request.text.text == expected


@pytest.mark.parametrize("kind", ["hybrid", "dflash"])
def test_a_grammar_holds_under_preemption(kind, target, target_folder, tmp_path):
    if kind == "hybrid":
        folder = drafter = families.make("qwen3.5", tmp_path)
    else:
        folder = target_folder
        drafter = tiny.save_trainable(tiny.make_trainable(target, method=kind), target, tmp_path)
    runner = Engine.load(folder, drafter, device="cpu")._runner
    kv_manager = runner.kv_manager
    if kind == "hybrid":
        kv_manager.reserve_states(7 * max(2 * kv_manager.state_bytes, 200 * kv_manager.token_bytes))
        kv_manager.reserve(8)
    else:
        runner.limit_kv_cache(256 * kv_manager.token_bytes)
    prompts = [[40 + n] * 20 for n in range(4)]
    options = {"regex": "([a-z]{2}, and then ){8}", "temperature": 1}
    requests = runner.setup.requests(as_examples(prompts), DecodingConfig(**options))
    with closing(runner.new_core(DecodingConfig(batch_size=4, suffix=False, **TREE))) as core:
        run_to_completion(core, requests)
    assert core.stats.num_preemptions and {each.finish_reason for each in requests} == {"stop"}
    assert all(any(each.from_draft) for each in requests)
    expected = Engine.load(folder, device="cpu").generate_batch(prompts, nodes=0, **options)
    assert [each.new_tokens for each in requests] == [each.token_ids for each in expected]


def test_a_replica_compiles_a_grammar_once(plain, expected):
    runner = plain._runner
    requests = runner.setup.requests(as_examples(PROMPTS), DecodingConfig(json_schema=SCHEMA))
    new = dict(enumerate(map(_picklable_copy, requests)))
    counted = mock.patch.object(
        GrammarCompiler, "matcher", autospec=True, side_effect=GrammarCompiler.matcher
    )
    with closing(runner.new_core(DecodingConfig(batch_size=3))) as core, counted as matcher:
        replica = Replica(core, runner.setup.chat)
        replica.step(new, [])
        run_to_completion(core, [])
    assert matcher.call_count == 1
    assert [each.request.new_tokens for each in new.values()] == expected[0]
