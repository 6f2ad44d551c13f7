"""The launches and bytes of a graph's step at Llama-8B's shape, and how the bytes are counted."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from foredraft.kernels.operands import BLOCK, Heads, Pages
from foredraft.kernels.step_operands import FixedLayout


@pytest.fixture
def gpu_traffic(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu_traffic")


def test_a_step_has_few_launches_and_moves_little_more_than_it_needs(gpu_traffic, capsys):
    gpu_traffic.main(["--json"])
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    by_case = {(each["step"], each["batch"], each["context"]): each for each in records}
    assert len(by_case) == 18
    # 8.03 billion weights less the embedding, and 128 KiB of keys and values for each token.
    assert by_case["plain", 32, 8192]["needed_bytes"] == 15_009_849_344 + 32 * 8192 * 2**17
    for (step, batch, context), record in by_case.items():
        kind, _, variant = step.partition(" ")
        assert 7 * 32 < record["launches"] <= {"plain": 350, "tree": 600}[kind]
        assert record["bytes"] > record["needed_bytes"]
        if variant in ("sampled", "filtered"):
            assert record["bytes"] <= 1.05 * by_case[kind, batch, context]["bytes"]
        if kind == "plain":
            assert record["bytes"] <= 1.1 * record["needed_bytes"]


@pytest.mark.parametrize("num_tokens", [1, 20])
def test_attention_is_counted_as_what_it_loads_and_stores(
    gpu_traffic, triton_on, monkeypatch, num_tokens
):
    from triton.runtime.interpreter import InterpreterBuilder

    from foredraft.kernels.gpu import launcher

    kernels = triton_on("cpu", torch.float16)
    contexts = [900, 40]
    moved = []
    counted = []

    def watch(name, mask_index):
        access = getattr(InterpreterBuilder, name)

        def watched(builder, *args):
            pointers, mask = args[0], args[mask_index]
            addresses = np.unique(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
            moved.append(len(addresses) * pointers.get_element_ty().primitive_bitwidth // 8)
            return access(builder, *args)

        monkeypatch.setattr(InterpreterBuilder, name, watched)

    def launch(kernel, grid, interpret=launcher.launch, **arguments):
        counted.append(gpu_traffic.kernel_bytes(kernel.__name__, grid, arguments, contexts))
        interpret(kernel, grid, **arguments)

    watch("create_masked_load", mask_index=1)
    watch("create_masked_store", mask_index=2)
    monkeypatch.setattr(launcher, "launch", launch)
    pages = Pages(*kernels.new_blocks(1, 1, 64, 64), None, torch.zeros(32 * BLOCK, 64))
    mask = torch.ones(2, num_tokens, num_tokens, dtype=torch.bool).tril()
    layout = FixedLayout(
        torch.arange(64).view(2, 32), torch.tensor(contexts), mask.sum(2) - 1, mask
    )
    kernels.attend_fixed(pages, layout)(Heads(0, 4, 1, 64), torch.randn(2 * num_tokens, 384).half())
    assert sum(counted) == pytest.approx(sum(moved), rel=0.03)
