"""What an optimiser step may ask of a device: no waiting for it, and no whole batch of logits."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny
import torch
import torch.nn.functional as F
from live_memory import LiveMemory
from random_batches import LoneRank, random_batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.kernels.torch_ops import Kernels
from foredraft.methods.registry import METHOD_CONFIGS, method_config_of
from foredraft.nn import losses
from foredraft.nn.attention import flex, flex_kernel
from foredraft.targets.interface import LogitScaling
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.train.learner import Learner
from foredraft.train.options import TrainingConfig

VARIANTS = {
    "eagle3": {},
    "eagle3-mixing": {"mix_hidden_states": True, "loss": "lk-lambda"},
    "dflash": {},
    "dflash-dspark": {"markov_rank": 4, "confidence_head": True, "loss": "hard"},
    "dflash2": {},
    "medusa": {"loss": "argmax"},
    "mtp": {"loss": "lk-alpha"},
    "mtp-vanilla": {"modules": 2},
}
META = torch.device("meta")


def test_every_registered_method_is_covered():
    assert {name.split("-")[0] for name in VARIANTS} == METHOD_CONFIGS.keys()


class NoBlockingUploads(TorchDispatchMode):
    """Fails at each use of the host's values on the meta device for which CUDA would wait.

    A read in the other direction fails by itself, since that device holds no values.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        out = op(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves(out)):
            if op is torch.ops.aten._to_copy.default:
                assert inputs[0].is_meta or kwargs.get("non_blocking"), "a blocking copy"
            else:
                assert not any(each.is_cpu and each.ndim for each in inputs), f"{op} uploads"
        return out


def meta_target(spec):
    table = torch.empty(spec.vocabulary, spec.shape.width, device=META)
    return SimpleNamespace(
        logit_scaling=LogitScaling(),
        spec=spec,
        kernels=Kernels(META, torch.float32),
        dtype=torch.float32,
        embed=lambda ids: F.embedding(ids, table),
        final_norm=lambda states: states,
        head=lambda ids: losses.Head(table[ids]),
    )


def meta_attention(q, k, v, mask, scale):
    assert all(tensor.is_meta for tensor in tree_leaves(mask))
    return (q + k.sum() + v.sum()).flatten(1)


def step_on_meta(name, target_folder, monkeypatch, optimizer="adamw", **batch_fields):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", Mock())
    source = TargetSource(target_folder, DeviceConfig())
    config = method_config_of(name.split("-")[0], {"draft_vocab_size": 200} | VARIANTS[name])
    trainable = config.trainable(source, meta_target(source.spec), torch.rand(tiny.VOCABULARY))
    learner = Learner(trainable, TrainingConfig(optimizer=optimizer), ParallelDims(), False, META)
    batch = random_batch(source.spec, config.prepare(source), [30, 9], META)
    with NoBlockingUploads():
        loss = learner.gradients([replace(batch, **batch_fields)], 1.0)
        norm = learner.update(1e-3)
    assert loss.is_meta and norm.is_meta


@pytest.mark.parametrize("name", VARIANTS)
def test_a_step_with_block_masks_never_waits(name, target_folder, monkeypatch):
    monkeypatch.setattr(flex, "_DEVICE_TYPE", "meta")
    monkeypatch.setattr(flex, "_can_run", lambda _: True)
    monkeypatch.setattr(flex, "_compute_dtype", lambda q: q.dtype)
    monkeypatch.setattr(flex_kernel, "sparse_attention", meta_attention)
    step_on_meta(name, target_folder, monkeypatch)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_nor_with_dense_masks_muon_stored_logits_and_a_share_of_the_tokens(
    name, target_folder, monkeypatch
):
    logits = torch.zeros(39, tiny.VOCABULARY)
    step_on_meta(name, target_folder, monkeypatch, "muon", logits=logits, group=LoneRank(1, 2))


def test_nor_with_the_loss_in_tiles(target_folder, monkeypatch):
    monkeypatch.setattr(losses, "chunk_size", lambda _: 1 << 14)
    assert losses.wants_tiles(200, META)
    step_on_meta("eagle3", target_folder, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_a_step_on_a_gpu_never_waits(name, tmp_path):
    target = tiny.load_target(tiny.make_target(tmp_path, head_dim=16), device="cuda")
    trainable = tiny.make_trainable(target, method=name.split("-")[0], **VARIANTS[name])
    device = target.kernels.device
    learner = Learner(trainable, TrainingConfig(), ParallelDims(), False, device)
    first = random_batch(target.spec, trainable.aux_layers, [150, 61], device)
    second = random_batch(target.spec, trainable.aux_layers, [20, 200, 190], device)
    learner.gradients([first], 1.0)  # compiling may wait
    learner.update(1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = learner.gradients([second], 1.0)
        norm = learner.update(1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite() and norm > 0


@pytest.fixture(scope="module")
def wordy_target(tmp_path_factory):
    """Its logits dwarf everything else in a step."""
    sizes = {"hidden_size": 4, "intermediate_size": 4, "head_dim": 2, "vocab_size": 8192}
    return tiny.load_target(tiny.make_target(tmp_path_factory.mktemp("wordy"), **sizes))


@pytest.mark.parametrize("name", VARIANTS)
def test_all_live_tensors_together_are_less_than_tokens_by_vocabulary(
    name, wordy_target, monkeypatch
):
    chunk_logits = 1 << 17
    monkeypatch.setattr(losses, "chunk_size", lambda _: chunk_logits)
    spec = wordy_target.spec
    options = VARIANTS[name] | {"draft_vocab_size": spec.vocabulary}
    trainable = tiny.make_trainable(wordy_target, method=name.split("-")[0], **options)
    learner = Learner(trainable, TrainingConfig(), ParallelDims(), False, torch.device("cpu"))
    batch = random_batch(spec, trainable.aux_layers, [100] * 5)
    with LiveMemory() as memory:
        learner.gradients([batch], 1.0)
    one_fp32_copy = 4 * len(batch.scored) * spec.vocabulary
    assert chunk_logits < memory.peak_bytes < one_fp32_copy
