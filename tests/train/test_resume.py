"""Runs that are killed, stopped or starved, and run again."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch

from foredraft import ForedraftError, collect_features, train_drafter
from foredraft.cli.main import main
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.datagen import clock
from foredraft.train import checkpoint, learner, metrics
from foredraft.train.checkpoint import Progress

RUN = {"steps": 60, "limit": 40, "answer_tokens": 12, "write_batch_size": 4, "device": "cpu"}
RUN |= {"batch_tokens": 64, "mix_hidden_states": True, "ttt_start": 0.2}

# By the fork server, so that no child spends its short life on imports.
IMPORTED_ONCE = [
    *("pytest", "foredraft.cli.train", "foredraft.datagen.collect", "torch._dynamo"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
]


def saving_always(function, target, out, options, ready):
    torch.set_num_threads(1)
    clock.SaveSchedule.due = property(lambda _: random.random() < 0.3)
    metrics._plot = lambda *_: None
    ready.set()
    function(target, out, **options)


def killed(function, target, out, options, seconds=None):
    """Run it in a process for up to `seconds`. Returns whether it was killed, and its time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTED_ONCE)
    ready = context.Event()
    work = f"import runpy; runpy.run_path({__file__!r})['saving_always'](*arguments)"
    given = {"arguments": (function, target, out, options, ready)}
    child = context.Process(target=exec, args=(work, given))
    child.start()
    assert ready.wait(200)
    start = time.monotonic()
    child.join(seconds)
    child.kill()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0, time.monotonic() - start


def kill_until_it_finishes(function, target, out, options, generator, full_seconds):
    """Start it again and again, and yield each time that a kill at a random moment has ended it."""
    while True:
        seconds = generator.uniform(0, 0.8) * full_seconds
        was_killed, _ = killed(function, target, out, options, seconds)
        if not was_killed:
            return
        yield


def test_killed_at_any_moment_it_ends_with_the_same_bits(target_folder, tmp_path):
    _, seconds = killed(train_drafter, target_folder, tmp_path / "straight", RUN)
    expected = (tmp_path / "straight" / "model.safetensors").read_bytes()
    generator = random.Random(0)
    outs = (tmp_path / str(number) for number in itertools.count())
    kills = 0
    resumed_steps = set()
    while kills < 20:
        out = next(outs)
        step = 0
        for _ in kill_until_it_finishes(train_drafter, target_folder, out, RUN, generator, seconds):
            kills += 1
            progress = Progress.read(out / "unfinished" / "checkpoint.safetensors")
            if progress:
                assert progress.step >= step, "it went back past its last checkpoint"
                step = progress.step
                resumed_steps.add(step)
        assert (out / "model.safetensors").read_bytes() == expected
        records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        assert [record["step"] for record in records if "loss" in record] == list(range(1, 61))
    assert len(resumed_steps) >= 2


def test_a_killed_collect_has_each_record_once(target_folder, tmp_path):
    data = tmp_path / "prompts.txt"
    data.write_text("\n".join(f"row {n}" for n in range(200)))
    options = {"data": data, "answer_tokens": 12, "write_batch_size": 4, "device": "cpu"}
    _, seconds = killed(collect_features, target_folder, tmp_path / "straight", options)
    generator = random.Random(0)
    partial_counts = set()
    while len(partial_counts) < 3:
        out = tmp_path / f"killed-{generator.random()}"
        for _ in kill_until_it_finishes(
            collect_features, target_folder, out, options, generator, seconds
        ):
            manifest = Manifest.read(out) if out.exists() else None
            if manifest:
                partial_counts |= {FeatureSet(out, manifest).written} - {0, 200}
        ours, straight = (FeatureSet(x, Manifest.read(x)) for x in (out, tmp_path / "straight"))
        assert ours.written == straight.written >= 190 and ours.digest == straight.digest
        assert not list(out.glob(".*.partial"))


def after_steps(monkeypatch, count, act):
    """Call `act(learner)` just before update number `count`. Returns a list of the updates made."""
    taken = []
    update = learner.Learner.update

    def counted(self, rate):
        taken.append(rate)
        if len(taken) == count:
            act(self)
        return update(self, rate)

    monkeypatch.setattr(learner.Learner, "update", counted)
    return taken


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number, target_folder, tmp_path, monkeypatch, capfd):
    taken = after_steps(monkeypatch, 7, lambda _: os.kill(os.getpid(), number))
    command = ["train", str(target_folder), "--out", str(tmp_path), "--steps", "9", "--limit", "4"]
    assert main(command) == 128 + number and "run the same command" in capfd.readouterr().err
    assert main([*command, "--seed", "1"]) == 2 and "with --seed 0" in capfd.readouterr().err
    assert main(command) == main(command) == 0 and len(taken) == 9
    kept = {"config.json", "model.safetensors", "metrics.jsonl", "training.png", "run.json"}
    assert {path.name for path in tmp_path.iterdir()} == kept


def test_a_timed_run_remembers_the_time_used(target_folder, tmp_path, monkeypatch):
    ticks = iter(range(10**6))  # a clock that gains a tenth of a second at each look
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 10)
    after_steps(monkeypatch, 40, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    options = {"minutes": 1, "answer_tokens": 8, "write_batch_size": 4, "batch_tokens": 32}
    with pytest.raises(KeyboardInterrupt):
        train_drafter(target_folder, tmp_path, **options)
    assert next(ticks) > 400
    result = train_drafter(target_folder, tmp_path, **options)
    assert 58 < result.seconds <= 61 and next(ticks) < 650 and result.steps > 40


@pytest.mark.parametrize("fault", ["is not finite at step 6", "cannot save a checkpoint"])
def test_the_last_good_checkpoint_survives(fault, target_folder, tmp_path, monkeypatch):
    def no_space(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def plant(self):
        if "finite" in fault:
            next(iter(self.parameters.values())).grad.fill_(torch.nan)
        else:
            patch.setattr(checkpoint, "save_file", no_space)

    options = RUN | {"steps": 8, "limit": 6, "save_steps": 1}
    with monkeypatch.context() as patch:
        after_steps(patch, 6, plant)
        with pytest.raises(ForedraftError, match=fault):
            train_drafter(target_folder, tmp_path / "a", **options)
    assert Progress.read(tmp_path / "a" / "unfinished" / "checkpoint.safetensors").step == 5
    a, b = (train_drafter(target_folder, tmp_path / name, **options).folder for name in "ab")
    assert (a / "model.safetensors").read_bytes() == (b / "model.safetensors").read_bytes()


def test_two_runs_cannot_share_a_folder(target_folder, tmp_path, monkeypatch):
    def second(_):
        with pytest.raises(ForedraftError, match="another run is using"):
            train_drafter(target_folder, tmp_path, steps=2, limit=3)

    taken = after_steps(monkeypatch, 1, second)
    train_drafter(target_folder, tmp_path, steps=2, limit=3)
    assert len(taken) == 2


def test_the_disk_budget_counts_what_an_earlier_start_wrote(target_folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("foredraft.train.run._train", interrupt)
    options = {"minutes": 5, "disk_gb": 2e-4, "answer_tokens": 12, "write_batch_size": 1}
    sizes = []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_drafter(target_folder, tmp_path, **options)
        sizes.append(sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")))
    assert 2e5 < sizes[0] == sizes[1]
