"""Two ranks against one. Each launch runs many cases, since starting a rank takes seconds."""

import json
import os
import signal
from unittest import mock

import pytest
import ranks
import tiny
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from foredraft import ForedraftError, collect_features, train_drafter
from foredraft.core.stop import Stopped
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.distributed.group import Group
from foredraft.distributed.sharding import full_tensor
from foredraft.nn.attention import unrolled
from foredraft.nn.layers import LayerShape
from foredraft.targets.native.tensor_parallel import TensorParallelShard
from foredraft.train import learner

MODES = {
    "ddp": {},
    "ddp-accumulating": {"accumulate": 2},
    "fsdp": {"fsdp": True, "accumulate": 2},
    "context": {"context_parallel": 2},
    "context-fsdp": {"context_parallel": 2, "fsdp": True},
    "tensor": {"tensor_parallel": 2, "features": "online"},
}
CUT = {"answers": "data", "limit": 6, "max_length": 64}
DRAFTERS = {
    "eagle3": {"layers": 2, "ttt_start": 0},
    "eagle3-mixing": {"mix_hidden_states": True, "ttt_start": 0, "optimizer": "muon"},
    "dflash": {
        "layers": 2,
        "taps": (1, 3),
        "markov_rank": 4,
        "confidence_head": True,
        "sliding_window": 12,
    },
    "dflash2": {"layers": 1, "taps": (1, 3)},
    "medusa": {},
    "mtp": {"modules": 2},
}
CASES = [
    (mode, name)
    for mode in MODES
    for name in DRAFTERS
    if name.startswith("eagle3") or mode in ("fsdp", "context")
]
COMMON = {"answers": "data", "device": "cpu", "answer_tokens": 8, "batch_tokens": 90, "limit": 99}


def run(folder, out, name, stop_after=None, **options):
    """Train, and return each step's loss and gradients. `stop_after` steps, a signal stops it."""
    steps = []
    gradients = learner.Learner.gradients

    def watched(self, *arguments):
        loss = gradients(self, *arguments)
        steps.append(
            (loss.item(), {key: full_tensor(p.grad).clone() for key, p in self.parameters.items()})
        )
        if len(steps) == stop_after and (not dist.is_initialized() or dist.get_rank() == 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    options = COMMON | DRAFTERS[name] | {"steps": 5, "method": name.split("-")[0]} | options
    with (
        mock.patch.object(learner.Learner, "gradients", watched),
        mock.patch.multiple(unrolled, _QUERIES=8, _KEPT_CONTEXT=20),
        mock.patch("foredraft.train.metrics._plot"),
    ):
        train_drafter(folder / "target", folder / out, data=folder / "records.json", **options)
    return steps


def on_each_rank(folder):
    for mode, name in CASES:
        steps = run(folder, f"{mode}-{name}", name, **MODES[mode])
        torch.save(steps, folder / f"{mode}-{name}-{dist.get_rank()}.pt")
    run(folder, "begun-by-one", "eagle3", fsdp=True)
    for out, options in (("begun-by-two", {"fsdp": True}), ("interrupted", {})):
        with pytest.raises(Stopped):
            run(folder, out, "eagle3", stop_after=3, **options)
    assert len(run(folder, "interrupted", "eagle3")) == 2
    for size in (1, 2):
        options = {"data": folder / "records.json", "answer_tokens": 8, "tensor_parallel": size}
        collect_features(folder / "target", folder / f"set-{size}", **options)
    train_drafter(folder / "target", folder / "offline", data=folder / "set-1", steps=1)
    collect_features(folder / "target", folder / "cut", data=folder / "records.json", **CUT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}
    sizes["intermediate_size"] = 91
    tiny.make_target(folder / "target", attention_bias=True, mlp_bias=True, **sizes)

    def chat(*turns):
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]

    # Of odd lengths, with several answers. The long prompt leaves one rank nothing scored.
    chats = [chat(f"q{n}", "an answer" * (1 + n % 3), "more?" * n, "yes, so") for n in range(7)]
    (folder / "records.json").write_text(json.dumps([*chats, chat("long " * 30, "ok")]))
    with pytest.raises(Stopped):
        run(folder, "begun-by-one", "eagle3", stop_after=2)
    ranks.launch(on_each_rank, 2, folder)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return {name: run(folder, f"alone-{name}", name) for name in DRAFTERS}


@pytest.mark.parametrize(("mode", "name"), CASES)
def test_two_ranks_have_one_ranks_losses_and_gradients(folder, alone, mode, name):
    for rank in (0, 1):
        steps = torch.load(folder / f"{mode}-{name}-{rank}.pt")
        assert len(steps) == 5 and all(g.any() for g in steps[-1][1].values())
        torch.testing.assert_close(steps, alone[name], atol=2e-4, rtol=1e-3)


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_fsdp_saves_whole_the_tensors_that_are_outside_our_layers(folder, alone):
    sharded, whole = weights(folder / "fsdp-dflash2"), weights(folder / "alone-dflash2")
    torch.testing.assert_close(sharded, whole, atol=2e-3, rtol=1e-2)


def test_a_checkpoint_resumes_on_another_number_of_ranks(folder, alone):
    steps = run(folder, "begun-by-two", "eagle3")
    torch.testing.assert_close(steps, alone["eagle3"][3:], atol=2e-4, rtol=1e-3)
    lines = (folder / "begun-by-one" / "metrics.jsonl").read_text().splitlines()
    losses = [record["loss"] for record in map(json.loads, lines) if "loss" in record]
    assert losses == pytest.approx([loss for loss, _ in alone["eagle3"]], rel=1e-4)


def test_two_ranks_resume_bit_for_bit(folder):
    resumed = weights(folder / "interrupted")
    straight = weights(folder / "ddp-eagle3")
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)


@pytest.mark.parametrize("size", [1, 2])
def test_ranks_collect_what_one_would(folder, size):
    out = folder / f"one-{size}"
    collect_features(folder / "target", out, data=folder / "records.json", answer_tokens=8)
    one, two = (FeatureSet(each, Manifest.read(each)) for each in (out, folder / f"set-{size}"))
    assert one.digest == two.digest and two.written == 8
    texts = [one.conversation(index) for index in range(8)]
    assert texts == [two.conversation(index) for index in range(8)]
    for a, b in zip(one.fetch(texts), two.fetch(texts), strict=True):
        torch.testing.assert_close(vars(a.features), vars(b.features), atol=1e-3, rtol=1e-4)
    assert json.loads((folder / "offline" / "hidden_state_sanity.json").read_text())["ok"]


def test_ranks_count_a_cut_record_once(folder):
    one = collect_features(
        folder / "target", folder / "cut-one", data=folder / "records.json", **CUT
    )
    assert one.skipped["cut at --max-length, and kept"] > 0
    assert Manifest.read(folder / "cut").skipped == one.skipped


def test_more_ranks_than_kv_heads_share_them():
    shape = LayerShape(width=8, mlp_width=9, heads=6, kv_heads=2, head_dim=2, eps=1)
    shards = [TensorParallelShard(shape, Group(rank, 4), "it") for rank in range(4)]
    heads = [(s._column_parallel["q_proj"].start // 2, s.shape.heads) for s in shards]
    assert heads == [(0, 1), (1, 2), (3, 1), (4, 2)]
    assert [s._column_parallel["k_proj"].start // 2 for s in shards] == [0, 0, 1, 1]
    with pytest.raises(ForedraftError, match="cannot be split over 3"):
        TensorParallelShard(shape, Group(0, 3), "it")
