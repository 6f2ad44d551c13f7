"""The default tree, with made-up costs and clock in place of measured ones."""

from types import SimpleNamespace

import pytest
import tiny

from foredraft.engine import proposer_factory
from foredraft.engine.spec import adaptive_tree, cost_model
from foredraft.engine.spec.cost_model import PassCosts
from foredraft.targets.native.decoder import NativeTarget

PROMPT = list(range(10, 40))


@pytest.fixture
def clock(monkeypatch):
    """Only passes take time: `target(tokens)` seconds, or a scripted drafter's `drafter(depth)`."""
    clock = SimpleNamespace(now=0.0, target=None, drafter=lambda depth: 0.05, sizes=[])
    forward, expand = NativeTarget.forward, tiny.Scripted.expand

    def timed_forward(self, tokens, *rest):
        if clock.target:
            clock.sizes.append(len(tokens))
            clock.now += clock.target(len(tokens))
        return forward(self, tokens, *rest)

    def timed_expand(self, nodes):
        clock.now += clock.drafter(nodes[0].depth)
        return expand(self, nodes)

    monkeypatch.setattr(NativeTarget, "forward", timed_forward)
    monkeypatch.setattr(tiny.Scripted, "expand", timed_expand)
    monkeypatch.setattr(adaptive_tree, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(cost_model, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def tokens_per_pass(plain, target_folder, monkeypatch, clock):
    answer = plain.generate(PROMPT, max_new_tokens=61).token_ids

    def run(seconds, rank):
        monkeypatch.setattr(proposer_factory, "measure_costs", lambda *_: PassCosts(seconds))
        drafter = tiny.Scripted(PROMPT + answer, rank)
        engine = tiny.engine_with(target_folder, drafter)
        result = engine.generate(PROMPT, max_new_tokens=61, suffix=False)
        assert result.token_ids == answer
        return 60 / result.target_passes, drafter

    return run


def test_the_tree_follows_the_cost_of_tokens(tokens_per_pass):
    free, _ = tokens_per_pass({1: 1.0, 64: 1.0}, lambda *_: 0)
    two_free, _ = tokens_per_pass({1: 1.0, 3: 1.0, 4: 3.0, 64: 64.0}, lambda *_: 0)
    costly, _ = tokens_per_pass({1: 1.0, 64: 64.0}, lambda *_: 0)
    assert (free > 6, two_free, costly) == (True, 3, 1)


def test_a_long_context_makes_draft_tokens_costly(tokens_per_pass, monkeypatch):
    monkeypatch.setattr(cost_model, "_time_pass", lambda _, layout: 30.0 * len(layout))
    assert tokens_per_pass({1: 1.0, 64: 1.0}, lambda *_: 2)[0] > 2
    monkeypatch.setattr(cost_model, "_LONG_CONTEXT", 10)
    assert tokens_per_pass({1: 1.0, 64: 1.0}, lambda *_: 2)[0] < 1.1


def test_timing_a_long_context_changes_no_token(tokens_per_pass, monkeypatch):
    monkeypatch.setattr(cost_model, "_LONG_CONTEXT", 10)
    assert tokens_per_pass({1: 1.0, 64: 1.0}, lambda *_: 0)[0] > 6


def test_the_tree_widens_where_tokens_are_free(tokens_per_pass):
    assert tokens_per_pass({1: 1.0, 64: 1.0}, lambda *_: 2)[0] > 2


def test_a_drafter_that_is_not_worth_its_cost_idles_and_is_retried(tokens_per_pass):
    _, drafter = tokens_per_pass({1: 1.0, 64: 40.0}, lambda *_: 5)
    assert drafter.step < 30
    assert len(drafter.heard) > len(PROMPT) + 40  # each retry synced it


def test_costs_interpolate_and_never_fall():
    curve = PassCosts({1: 3.0, 2: 2.0, 6: 4.0})
    assert [curve(size) for size in (1, 2, 4, 6, 12)] == [2, 2, 3, 4, 8]
