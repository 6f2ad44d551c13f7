import pytest
import tiny
import torch

from foredraft import benchmark
from foredraft.bench.ties import is_tie
from foredraft.core.sampling import Sampler
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.methods.eagle3.checkpoint import Eagle3Checkpoint

PROMPT = list(range(10, 40))


def test_figures_equal_hand_counts(plain, target_folder, drafter_folder, monkeypatch):
    class Restarting(tiny.Scripted):
        def reset(self, slot):
            self.heard, self.step = [], -1

    # Passes accept 0, 1, 2, 0, 1, 2 guesses; the last has room for only two.
    answer = plain.generate(PROMPT, max_new_tokens=13).token_ids
    drafter = Restarting(PROMPT + answer, lambda step, depth: depth >= step % 3)
    monkeypatch.setattr(Eagle3Checkpoint, "load", lambda *_: drafter)
    chain = {"depth": 3, "width": 1, "suffix": False, "max_new_tokens": 13}
    report = benchmark(target_folder, drafter_folder, [PROMPT] * 3, limit=2, **chain)

    assert (report["acceptance_length"], report["prompts"], report["identical"]) == (2, 2, 2)
    depths = [(row["depth"], row["proposed"], row["accepted"]) for row in report["by_depth"]]
    assert depths == [(1, 12, 8), (2, 12, 4), (3, 10, 0)]


def test_rates_equal_hand_counts(target_folder, drafter_folder, monkeypatch):
    """The clock is the test's: an answer takes 2 s plainly, and 0.5 s with drafts."""
    decode = Runner.decode

    def timed(runner, requests, options, drafting):
        decode(runner, requests, options, drafting)
        for request in requests:
            request.decode_seconds = 0.5 if drafting else 2.0
            request.first_token_seconds = 0.25 if drafting else 0.125

    monkeypatch.setattr(Runner, "decode", timed)
    report = benchmark(target_folder, drafter_folder, [PROMPT] * 2, max_new_tokens=13, depth=2)
    assert (report["plain_tokens_per_second"], report["tokens_per_second"]) == (12 / 2, 12 / 0.5)
    assert report["speedup"] == 4
    assert (report["plain_time_to_first_token"], report["time_to_first_token"]) == (0.125, 0.25)


def test_one_token_answers_have_no_rate(target_folder):
    report = benchmark(target_folder, "suffix", ["hi"], max_new_tokens=1)
    assert (report["speedup"], report["acceptance_length"], report["identical"]) == (None, None, 1)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_tie_is_told_from_a_fault(plain, target_folder, copy_of, kernels):
    (best,) = plain.generate(PROMPT, max_new_tokens=1).token_ids
    twin, other, folder = best + 1, best + 2, copy_of(target_folder)
    tiny.edit_tensors(folder, lambda t: t["lm_head.weight"][twin].copy_(t["lm_head.weight"][best]))
    runner = Runner(Setup(folder, None, EngineConfig(device="cpu", kernels=kernels)))
    a, b, c = (Request([*PROMPT, t], 99, Sampler(), frozenset()) for t in (best, twin, other))
    with torch.no_grad():
        # The native kernels never round differently, so there any difference is a fault.
        assert (is_tie(runner, a, b), is_tie(runner, a, c)) == (kernels == "torch", False)
