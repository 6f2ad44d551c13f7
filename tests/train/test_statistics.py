"""The interval of a held-out figure, and what `train` says at its end."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import stored
import tiny
import torch

from foredraft.cli.main import main
from foredraft.data.features.samples import pack
from foredraft.methods.training.replay import replay_conversations
from foredraft.train import statistics

RUN = "train model --data rows.jsonl --answer-tokens 12 --device cpu --batch-tokens 64"


def answers(rng, rates):
    """Answers of uneven length, in each of which a draft token is accepted at its own rate."""
    passes = rng.integers(10, 100, len(rates))
    return list(zip((passes + rng.binomial(passes, rates)).tolist(), passes.tolist(), strict=True))


@pytest.mark.parametrize("count", [6, 40])
def test_the_interval_holds_the_truth_about_95_times_in_100(count):
    rng = np.random.default_rng(0)
    intervals = [statistics.interval(answers(rng, rng.beta(3, 3, count))) for _ in range(1500)]
    assert 0.91 < np.mean([low < 1.5 < high for low, high in intervals]) < 0.97


def test_pairing_shows_a_gain_that_the_two_intervals_hide():
    tokens = [120] * 8
    before = list(zip(tokens, range(50, 114, 8), strict=True))
    after = [(count, passes - 3) for count, passes in before]
    assert statistics.interval(after)[0] < statistics.acceptance_length(before)
    low, high = statistics.gain_interval(before, after)
    assert 0 < low < 960 / 600 - 960 / 624 < high
    assert statistics.gain_interval(before[1:], after) is None
    assert statistics.interval(before[:4]) is None


@pytest.mark.parametrize(
    ("epochs", "ended_at_its_best", "more"),
    [(0.5, False, "time"), (2, True, "time"), (2, False, "data"), (5, True, "data")],
)
def test_what_would_help(epochs, ended_at_its_best, more):
    assert statistics.more_would_help(500_000, epochs, ended_at_its_best) == more
    assert statistics.more_would_help(5_000, epochs, ended_at_its_best) == "data"


def test_one_row_does_not_pass_for_a_measurement(workspace, capsys):
    assert main(f"{RUN} --out out --epochs 5".split()) == 0
    said = capsys.readouterr().out
    assert "(from 1 conversation, with no interval; do not rely on it)" in said
    assert "Before" not in said and "More data would help" in said and "5.0 epochs" in said


def test_a_warm_start_ends_with_before_and_after_and_a_fair_bench(workspace, capsys):
    stored.write_rows("apple", count=100)
    tiny.remove_end_tokens(workspace / "model")
    first = stored.train("first", steps=1, answer_tokens=12, limit=100, write_batch_size=50)
    command = f"{RUN} --out out --warm-start first --epochs 2 --learning-rate 0.01".split()
    assert main(command) == 0
    said = capsys.readouterr().out
    result = json.loads(Path("out/run.json").read_text())["result"]
    after = result["acceptance_length"]
    assert f"Before: {first.acceptance_length:.3f}. After: {after:.3f}. The gain's 95%" in said
    assert (
        "(95% interval {:.2f} to {:.2f}, from 5 conversations)".format(*result["interval"]) in said
    )
    assert main(command) == 0 and capsys.readouterr().out == said  # it has finished already

    bench = shlex.split(said.split("Measure it with: foredraft ")[1])
    chain = ["--depth", "3", "--width", "1", "--no-suffix", "--max-new-tokens", "12", "--json"]
    assert main([*bench, *chain]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["prompts"], report["acceptance_length"]) == (5, pytest.approx(after))


def test_prompts_that_the_target_wrote_are_not_the_users(workspace):
    assert stored.train(data=None, limit=4).held_out_prompts is None


def test_the_turns_of_one_conversation_are_one_observation(target):
    trainable = tiny.make_trainable(target)
    mask = ([False] * 3 + [True] * 4) * 6
    sample = tiny.sample_of(target, trainable.aux_layers, [*range(5, 47)], mask)
    batch = pack([sample, sample], torch.device("cpu"))
    assert [tokens for tokens, _ in replay_conversations(trainable, [batch], 3)] == [18, 18]
