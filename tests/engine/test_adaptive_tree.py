"""The default tree, with made-up costs and clock in place of measured ones."""

from statistics import mode
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny

from foredraft.engine import proposer_factory
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.spec import adaptive_tree, cost_model
from foredraft.engine.spec.cost_model import AttentionSeconds, PassCosts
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


def four_are_free(tokens):
    return 1.0 + 0.8 * max(0, tokens - 4)


@pytest.fixture
def decode_for_long(plain, target_folder, monkeypatch, clock):
    """Decodes one answer again and again, with a drafter that is always right."""
    answer = plain.generate(PROMPT, max_new_tokens=61).token_ids

    def start(first_timing):
        seconds = {size: first_timing(size) for size in (1, 2, 3, 4, 5, 6, 8)}
        monkeypatch.setattr(proposer_factory, "measure_costs", lambda *_: PassCosts(seconds))
        engine = tiny.engine_with(target_folder, tiny.Scripted(PROMPT + answer))

        def usual_size(answers):
            for _ in range(answers):
                clock.sizes.clear()
                assert engine.generate(PROMPT, max_new_tokens=61, suffix=False).token_ids == answer
            return mode(clock.sizes)

        return usual_size

    return start


def test_sizes_that_were_timed_during_a_stall_are_tried_again(decode_for_long, clock):
    clock.target = four_are_free
    usual_size = decode_for_long(lambda size: 1.0 if size <= 2 else 1.5 * size)
    assert (usual_size(answers=1), usual_size(answers=6)) == (2, 4)


def test_the_tree_shrinks_when_tokens_get_costly(decode_for_long, clock):
    clock.target = four_are_free
    usual_size = decode_for_long(four_are_free)
    assert usual_size(answers=2) == 4
    clock.target = lambda tokens: 1.0 + 2 * max(0, tokens - 2)
    assert usual_size(answers=4) == 2


def test_deeper_passes_that_were_slow_are_tried_again(decode_for_long, clock, monkeypatch):
    monkeypatch.setattr(adaptive_tree, "_OTHER_RETRY_TIME_SHARE", 0.1)  # a shorter wait
    clock.target = four_are_free
    clock.drafter = lambda depth: 1.5 if depth else 0.02
    usual_size = decode_for_long(four_are_free)
    usual_size(answers=1)
    assert len(clock.sizes) > 25  # passes for 60 tokens
    clock.drafter = lambda depth: 0.02
    usual_size(answers=8)
    assert len(clock.sizes) < 19


def test_costs_ignore_stalls_and_follow_a_busier_machine():
    sizes = range(1, 9)
    costs = PassCosts({size: four_are_free(size) for size in sizes})
    for index in range(100):
        size = 4 + index % 2
        costs.record(size, four_are_free(size) + (50 if index % 7 == 3 else 0))
        assert [costs(size) for size in sizes] == pytest.approx([*map(four_are_free, sizes)])
    for index in range(8):
        size = 4 + index % 2
        costs.record(size, 2 * four_are_free(size))
    assert [costs(size) / 2 for size in sizes] == pytest.approx([*map(four_are_free, sizes)])


def test_attention_is_not_learnt_as_the_cost_of_a_short_pass(decode_for_long, clock, monkeypatch):
    attention = AttentionSeconds(plain_step=0.5, per_draft_token=0.1)
    monkeypatch.setattr(cost_model.AttentionCosts, "of", lambda *_: attention)
    clock.target = lambda tokens: four_are_free(tokens) + 0.5 + 0.1 * (tokens - 1)
    with mock.patch.object(PassCosts, "record", autospec=True) as record:
        decode_for_long(four_are_free)(answers=1)
    recorded = [call.args[1:] for call in record.call_args_list]
    assert len(recorded) > 10
    assert all(seconds == pytest.approx(four_are_free(size)) for size, seconds in recorded)


@pytest.mark.parametrize(
    ("pass_seconds", "free_tokens", "max_seconds"),
    [(0.002, 4, 0.45), (0.03, 4, 0.5), (1, 4, 5), (0.1, 64, 0.9)],
)
def test_the_first_timing_is_short(target, clock, pass_seconds, free_tokens, max_seconds):
    def seconds(tokens):
        return pass_seconds * max(1, tokens / free_tokens)

    clock.target = seconds
    costs = cost_model.measure_costs(target, KVCacheManager(target, None))
    assert clock.now <= max_seconds
    sizes = (1, 3, 4, 6, 12, 64, 300)
    assert [costs(size) for size in sizes] == pytest.approx([*map(seconds, sizes)])


def test_costs_interpolate_and_never_fall():
    curve = PassCosts({1: 3.0, 2: 2.0, 6: 4.0})
    assert [curve(size) for size in (1, 2, 4, 6, 12)] == [2, 2, 3, 4, 8]
