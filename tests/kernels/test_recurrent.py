"""A hybrid's convolutions and recurrences, in PyTorch's ops and in C."""

import pytest
import torch
from recurrences import Model, assert_gates_right, assert_right, random_traffic

from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.torch_ops import Kernels


def test_the_pytorch_ops_and_the_caches_bookkeeping():
    cache = assert_right(Kernels(torch.device("cpu"), torch.float32), num_passes=30).cache
    assert cache.num_checkpoints
    for slot in range(3):
        cache.reset(slot)
    assert not (cache.num_checkpoints or cache._states._ref_counts or cache._records._ref_counts)


@pytest.mark.parametrize("threads", [1, 3])
def test_in_c_a_token_has_the_bits_of_a_plain_prefill(native, threads):
    torch.set_num_threads(threads)
    assert_right(native, num_passes=3)
    alone = Model(native)
    for text, found in random_traffic(Model(native), num_passes=9):
        prefixes = [text[: count + 1] for count in range(len(text))]
        assert torch.equal(found, alone.run(prefixes, causal_layout(0, 0, len(text)))[-1])


def test_the_gate_in_c(native):
    assert_gates_right(native)


def test_a_draft_token_takes_a_record_and_no_state():
    model = Model(Kernels(torch.device("cpu"), torch.float32))
    model.cache.reserve(1)
    chain = Tree([1] * 9, list(range(-1, 8)))
    for length in range(0, 40, 2):
        model.run([[1]] * 9, chain.layout(0, length))
        model.cache.commit([(0, length, [0, 1])])
    assert len(model.cache._records._ref_counts) == 3 + 2  # the convolution's history, and the path
    with pytest.raises(AssertionError, match="cannot be cut back"):
        model.run([[1]], causal_layout(0, 30, 1))
