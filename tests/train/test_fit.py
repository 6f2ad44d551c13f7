"""Fitting a run into the free memory and into its time budget."""

import json
import logging
from pathlib import Path

import pytest
import stored
import tiny
import torch

from foredraft.datagen import host_memory
from foredraft.datagen.collector import Collector
from foredraft.datagen.options import DataConfig
from foredraft.datagen.size import SizeEstimate
from foredraft.datagen.write_batch import choose_write_batch
from foredraft.distributed.group import SINGLE_RANK
from foredraft.engine.core import EngineCore
from foredraft.methods.training import sizing
from foredraft.train.dry_run.needs import Needs
from foredraft.train.forecast import report_budget
from foredraft.train.options import TrainingConfig
from foredraft.train.plan import Plan

PLENTY = 10**12


def set_memory(monkeypatch, free, most=PLENTY):
    memory = host_memory.HostMemory(min(free, most), most)
    monkeypatch.setattr(host_memory, "_process_memory", lambda: memory)


def batch_of(target, **options):
    return choose_write_batch(target, DataConfig(**options), 3, SINGLE_RANK)


def test_the_batch_grows_with_memory_only_while_that_pays(target, monkeypatch):
    set_memory(monkeypatch, PLENTY)
    monkeypatch.setattr(target, "exact", True)
    for threads, size in ((2, 24), (8, 32), (96, 64)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert batch_of(target, answer_tokens=16).num_requests(32) == size
    asked = batch_of(target, answer_tokens=16, write_batch_size=100)
    assert asked.num_requests(200) == 100 and not asked.lacks_memory

    set_memory(monkeypatch, free=2 * 5 * 32 * asked.token_bytes)
    short = batch_of(target, answer_tokens=16, write_batch_size=100)
    assert short.num_requests(32) == 5 and short.num_requests(500) == 1 and short.lacks_memory


def test_little_memory_bounds_the_cache_and_changes_nothing_stored(workspace, target, monkeypatch):
    stored.write_rows("apple", count=12)
    options = {"write_batch_size": None, "answer_tokens": 32}
    step, blocks, caches = EngineCore.step, [], set()

    def watched(core):
        outputs = step(core)
        (cache,) = core.scheduler._target.caches
        caches.add(cache)
        blocks.append(sum(cache.held(request.slot) for request in core.scheduler._running))
        assert not core.stats.num_preemptions
        return outputs

    monkeypatch.setattr(EngineCore, "step", watched)
    stored.collect("plenty", **options)
    assert max(blocks) >= 12
    blocks.clear()
    set_memory(monkeypatch, free=2 * 6 * 32 * batch_of(target).token_bytes)
    stored.collect("short", **options)
    assert 3 <= max(blocks) <= 6
    assert stored.tokens_in("short") == stored.tokens_in("plenty")
    assert not any(cache._pages.keys.numel() for cache in caches), "it is freed for training"


@pytest.mark.parametrize(
    ("most", "message"),
    [
        (10**4, "loading model needs about .* and 10.0 kB is available; close other programs"),
        (10**7, "training the drafter needs about .* lower `intermediate_size`"),
    ],
)
def test_too_little_memory_is_refused_before_anything_is_lost(
    most, message, workspace, monkeypatch
):
    stored.train()
    set_memory(monkeypatch, most, most)
    with stored.refused(message, "out"):
        stored.train(overwrite=True, seed=1)


def test_writing_and_training_do_not_add_up():
    memory = {"program": 1, "target": 10, "writing": 100, "drafter": 60, "activations": 50}
    assert Needs(memory, {}, {}).peak_memory == 121
    assert Needs(memory | {"writing": 200}, {}, {}).peak_memory == 211


@pytest.mark.parametrize(
    ("options", "rows", "said", "fix"),
    [
        ({"minutes": 61}, None, "about 200,000 answer tokens: 33.0 minutes of writing", None),
        ({"minutes": 11}, None, "about 33,000", "--minutes 20 here, and a good drafter about 92"),
        ({"minutes": 11, "warm_start": "drafter"}, None, "about 33,000", None),
        ({"minutes": 61}, 50, "The 50 rows give at most 10,000", "Give more rows"),
    ],
)
def test_what_a_budget_buys(options, rows, said, fix, caplog):
    size = SizeEstimate(rows, tokens_per_record=300, generated_per_record=200)
    with caplog.at_level(logging.INFO, "foredraft"):
        report_budget(TrainingConfig(**options), size, seconds_per_record=2.0, loading=60)
    line, *warnings = caplog.messages
    assert said in line and len(warnings) == bool(fix)
    assert all(fix in warning and "--drafter" in warning for warning in warnings)


def test_the_warning_comes_before_the_writing(workspace, monkeypatch, caplog):
    monkeypatch.setattr(Collector, "fill", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stored.train(steps=None, minutes=0.001, data=None)
    assert "too few to help" in caplog.text


def sizes_in(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    names = ("intermediate_size", "num_attention_heads", "num_key_value_heads")
    return [config[name] for name in names]


def test_a_timed_run_trains_a_slim_drafter_for_a_wide_target(workspace, monkeypatch):
    shape = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 8}
    tiny.make_target(workspace / "wide", num_attention_heads=8, num_key_value_heads=8, **shape)
    monkeypatch.setattr(sizing, "_MAX_WIDTH_OF_FULL_LAYER", 32)
    timed = {"target": "wide", "steps": None, "minutes": 1}

    def finish(out, **options):
        with monkeypatch.context() as patch:
            patch.setattr("foredraft.train.trainer.Trainer._share_done", lambda _: 1.0)
            return sizes_in(stored.train(out, **timed | options).folder)

    assert finish("slim") == [64, 4, 2]
    assert finish("asked", num_key_value_heads=8, intermediate_size=96) == [96, 8, 8]
    assert finish("counted", steps=1, minutes=None) == [160, 8, 8]

    with monkeypatch.context() as patch, stored.stopped_after_steps(1):
        patch.setattr(Plan, "slim", False)  # as in an earlier release, or on a GPU
        stored.train("begun", **timed)
    assert finish("begun") == [160, 8, 8]
