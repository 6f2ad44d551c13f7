"""Relaxed acceptance, the draft schedule, best-first trees, and the suffix automaton's settings."""

import itertools
import json

import pytest
import tiny
import torch

from foredraft import Engine, ForedraftError
from foredraft.cli.main import main
from foredraft.engine.spec.proposer import Proposer
from foredraft.engine.spec.relaxed_acceptance import RelaxedAcceptance

BEGIN, END, PROMPT = 3, 2, list(range(10, 30))
RELAXED = {"relaxed_thinking": True, "think_tokens": (BEGIN, END), "suffix": False, "width": 1}


@pytest.mark.parametrize(
    ("top_k", "delta", "draft_tokens", "chosen"),
    [
        (2, 0.25, [5], 5),
        (1, 0.25, [5], 4),  # not in the top k
        (2, 0.15, [5], 4),  # too far below the best, in probability
        (3, 1.0, [6, 5], 5),  # the likelier of two
        (3, 1.0, [5, 4], 4),  # the target's own is among them
        (9, 1.0, [END], 4),  # only the target ends the phase
    ],
)
def test_the_rule(top_k, delta, draft_tokens, chosen):
    logits = torch.tensor([0.01, 0.01, 0.02, 0.01, 0.5, 0.3, 0.15]).log()
    assert (
        RelaxedAcceptance(top_k, delta, BEGIN, END, True).choose(4, logits, draft_tokens, ())
        == chosen
    )


@pytest.mark.parametrize(
    ("start", "thinking"),
    [([], False), ([BEGIN], True), ([BEGIN, END], False), ([END, BEGIN], True)],
)
def test_only_an_open_block_in_the_prompt_counts(plain, target_folder, start, thinking):
    prompt = start + PROMPT
    own = plain.generate(prompt, max_new_tokens=6).token_ids
    engine = tiny.engine_with(target_folder, tiny.Scripted(prompt + own[:1] + [77] * 9))
    loose = {"relaxed_top_k": 260, "relaxed_delta": 1, "depth": 4, "max_new_tokens": 6}
    result = engine.generate(prompt, **RELAXED | loose)
    assert result.lossy and result.token_ids[:5] == (own[:1] + [77] * 4 if thinking else own[:5])


def test_strict_acceptance_resumes_inside_the_pass_that_ends_the_phase(plain, target_folder):
    prompt = [BEGIN, *PROMPT]
    own = plain.generate(prompt, max_new_tokens=8).token_ids
    assert own[2] not in prompt + own[:2]
    # The third token ends the phase, and the draft tokens after it are wrong.
    engine = tiny.engine_with(target_folder, tiny.Scripted(prompt + own[:3] + [77] * 9))
    loose = {"relaxed_top_k": 260, "relaxed_delta": 1, "depth": 5, "max_new_tokens": 8}
    ended = engine.generate(prompt, **RELAXED | loose | {"think_tokens": (BEGIN, own[2])})
    assert ended.token_ids == own != engine.generate(prompt, **RELAXED | loose).token_ids


def test_every_lossy_result_says_so(target_folder, drafter_folder, capfd):
    common = [str(target_folder), "--drafter", str(drafter_folder), "--max-new-tokens", "12"]
    common += ["--relaxed-thinking", "--think-tokens", "2", "3", "--relaxed-top-k", "99", "--json"]
    assert main(["generate", *common, "--prompt", "hi"]) == 0
    assert main(["bench", *common, "--limit", "3", "--nodes", "9", "--relaxed-delta", "1"]) == 0
    out, err = capfd.readouterr()
    generated, report = map(json.loads, out.splitlines())
    assert generated["lossy"] and report["lossy"] and report["identical"] < 3 and "lossy" in err


@pytest.fixture
def proposed(monkeypatch):
    steps, propose = [], Proposer.propose
    monkeypatch.setattr(Proposer, "propose", lambda *a: steps.append(propose(*a)) or steps[-1])
    return steps


def test_the_schedule_follows_the_batch(plain, target_folder, drafter_folder, proposed):
    # The context's end stops the longer prompts first, so the batch shrinks.
    prompts = [[7] * length for length in (250, 240, 225, 200)]
    options = {"batch_size": 4, "draft_schedule": {"1": 4, "3": 2}, "suffix": False}
    results = Engine.load(target_folder, drafter_folder).generate_batch(prompts, **options)
    assert [r.token_ids for r in results] == [r.token_ids for r in plain.generate_batch(prompts)]
    deepest = {
        n: max(t.depth for step in proposed if len(step) == n for t in step) for n in range(1, 5)
    }
    assert deepest == {1: 4, 2: 2, 3: 2, 4: 0}


def test_a_parallel_drafter_gets_the_likeliest_of_all_paths(target_folder, proposed):
    logits = 2 * torch.randn(3, 6, generator=torch.Generator().manual_seed(0))

    class ByDepth(tiny.Scripted):
        parallel, max_depth = True, 3

        def observe(self, spans):
            pass

        def expand(self, nodes):
            return logits[[node.depth for node in nodes]]

    engine = tiny.engine_with(target_folder, ByDepth([], vocabulary=6))
    paths = [path for n in (1, 2, 3) for path in itertools.product(range(6), repeat=n)]
    paths.sort(key=lambda path: -logits.log_softmax(1)[range(len(path)), path].sum())
    for nodes in (1, 5, 30):
        proposed.clear()
        engine.generate(PROMPT, nodes=nodes, suffix=False, max_new_tokens=6)
        found = [()]
        for token, parent in zip(
            proposed[0][0].tokens[1:], proposed[0][0].parents[1:], strict=True
        ):
            found.append((*found[parent], token))
        assert set(found[1:]) == set(paths[:nodes])


def test_the_pool_carries_text_between_requests(target_folder):
    engine, options = Engine.load(target_folder, "suffix"), {"depth": 4, "max_new_tokens": 21}

    def passes(**more):
        return [engine.generate(PROMPT, **options, **more).target_passes for _ in range(2)]

    alone = passes()
    assert alone[0] == alone[1] > 15 and passes(suffix_pool=100) == [alone[0], 4]
    assert passes(suffix_pool=100, suffix_threshold=60) == [20, 20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_schedule": {1: 3}, "depth": 2}, "drop `depth`"),
        ({"draft_schedule": {1: 3}, "tree": [[0]]}, "drop `tree`"),
        ({"draft_schedule": {0: 3}}, "`draft_schedule`"),
        ({"relaxed_thinking": True, "nodes": 0}, "makes no draft tokens"),
        ({"relaxed_thinking": True}, "give `think_tokens`"),
        ({"relaxed_thinking": True, "think_tokens": (1, 999)}, "below 260"),
        ({"relaxed_thinking": True, "relaxed_top_k": 0}, "`relaxed_top_k`"),
        ({"relaxed_thinking": True, "relaxed_delta": -0.1}, "`relaxed_delta`"),
        ({"draft_schedule": {1: 5}, "nodes": 2}, "raise `nodes`"),
        ({"relaxed_top_k": 10}, "needs `relaxed_thinking=True`"),
        ({"suffix_pool": 99, "suffix": False}, "drop one"),
    ],
)
def test_what_cannot_work_is_refused(target_folder, drafter_folder, plain, options, message):
    with pytest.raises(ForedraftError, match=message):
        Engine.load(target_folder, drafter_folder).generate("hi", **options)


@pytest.mark.parametrize("option", [{"suffix_threshold": 2}, {"draft_schedule": {1: 2}}])
def test_a_control_needs_a_drafter(plain, option):
    with pytest.raises(ForedraftError, match="no drafter"):
        plain.generate("hi", **option)
