"""Triton's sampler against `Sampler`, which the CPU decodes with."""

import pytest
import torch

from foredraft.core.sampling import Sampler, keyed_noise, noise_keys
from foredraft.kernels.choose import choose_kernels
from foredraft.kernels.step_operands import BatchSampling

VOCABULARY = 2500  # over two slices, the last of them ragged
KEYS = ((0, 0), (-(2**31), 2**31 - 1), (12345, -678), (1, 1))
UNFILTERED = [Sampler(), Sampler(1.0, seed=1), Sampler(0.3, seed=2), Sampler(1e-38, seed=3)]
FILTERED = [
    Sampler(2.0, top_k=5, seed=4),
    Sampler(1.5, top_p=0.3, seed=5),
    Sampler(3.0, top_k=40, top_p=0.5, seed=6),
    Sampler(1.0, top_p=1e-9, seed=7),
    Sampler(1.0, seed=8),
]


def batch_of(samplers, device):
    """Every text has 10 tokens."""
    fields = (
        [[noise_keys(each.seed, 10 + depth) for depth in range(3)] for each in samplers],
        [float(each.temperature) for each in samplers],
        [each.top_k or VOCABULARY for each in samplers],
        [each.top_p for each in samplers],
    )
    filters = any(each.top_k or each.top_p < 1 for each in samplers)
    return BatchSampling(*(torch.tensor(field, device=device) for field in fields), filters)


def test_noise_is_the_torch_ops(triton_on, each_device):
    kernels = triton_on(each_device)
    ids = torch.randperm(20_007, dtype=torch.int32)
    for keys in KEYS:
        found = kernels.noise(*keys, ids.to(kernels.device)).cpu()
        torch.testing.assert_close(found, keyed_noise(*keys, ids), atol=3e-6, rtol=0)


def test_noise_is_the_c_kernels_bit_for_bit(triton_on, each_device):
    pytest.importorskip("foredraft.kernels._cpu")
    native = choose_kernels(torch.device("cpu"), torch.float32)
    if "portable" in native.name:
        pytest.skip("this processor may have no fused multiply-add")
    kernels = triton_on(each_device)
    ids = torch.randperm(20_007, dtype=torch.int32)
    for keys in KEYS:
        found = kernels.noise(*keys, ids.to(kernels.device)).cpu()
        assert torch.equal(found, native.noise(*keys, ids))


@pytest.mark.parametrize("samplers", [UNFILTERED, FILTERED], ids=["unfiltered", "filtered"])
def test_samples_are_the_samplers(triton_on, each_device, samplers):
    kernels = triton_on(each_device, torch.float16)
    logits = (2 * torch.randn(len(samplers), 3, VOCABULARY)).half()
    logits[:, 1, :1500] = -torch.inf  # a whole slice has no token
    logits[:, 2, [7, 2000]] = 9  # a tie
    depths = torch.tensor([0, 2, 1]).repeat(len(samplers), 1)
    device = kernels.device
    found = kernels.sample(logits.to(device), depths.to(device), batch_of(samplers, device))
    expected = [
        [sampler.sample(row, 10 + depth) for row, depth in zip(rows, (0, 2, 1), strict=True)]
        for sampler, rows in zip(samplers, logits, strict=True)
    ]
    assert found.tolist() == expected


def check_filters(kernels, offset):
    from foredraft.kernels.gpu.filters import least_kept

    logits = (2 * torch.randn(len(FILTERED), 1, VOCABULARY) + offset).to(kernels.dtype)
    bounds = least_kept(logits.to(kernels.device), batch_of(FILTERED, kernels.device)).cpu()
    for sampler, (row,), (bound,) in zip(FILTERED, logits.double(), bounds, strict=True):
        likelier = row[None] > row[:, None]  # [token, other]
        kept = likelier.sum(1) < (sampler.top_k or VOCABULARY)
        probs = (row / sampler.temperature).masked_fill(~kept, -torch.inf).softmax(0)
        if sampler.top_p < 1:
            kept &= (likelier * probs).sum(1) < sampler.top_p
        assert torch.equal(row >= bound, kept)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, -4), (torch.float16, -30)])
def test_filters_keep_what_their_definition_does(triton_on, each_device, dtype, offset):
    check_filters(triton_on(each_device, dtype), offset)


@pytest.mark.parametrize("offset", [-30, 5])
def test_filters_in_bf16_keep_all_of_a_tie(triton_on, each_device, offset):
    """They only widen bf16, which the interpreter does rightly."""
    check_filters(triton_on(each_device, torch.bfloat16), offset)


def test_a_drafters_logits_get_the_noise_of_their_tokens(triton_on, each_device):
    kernels = triton_on(each_device)
    device = kernels.device
    samplers = UNFILTERED[:3]
    logits = torch.randn(len(samplers), 2, 1100)
    ids = torch.randperm(VOCABULARY, dtype=torch.int32)[:1100]
    found = kernels.perturb(logits.to(device), 2, ids.to(device), batch_of(samplers, device))
    expected = [
        torch.stack([sampler.perturb(row, 12, ids) for row in rows])
        for sampler, rows in zip(samplers, logits, strict=True)
    ]
    torch.testing.assert_close(found.cpu(), torch.stack(expected))
