"""Whatever is done with the stand-in, in whatever order, gives what the real weight gives."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from foredraft.kernels.choose import choose_kernels
from foredraft.kernels.lazy import LazyWeight

KERNELS = choose_kernels(torch.device("cpu"), torch.float32)
X, BIAS = torch.arange(54.0).sin().view(2, 3, 9), torch.arange(9.0)
NATIVE = [
    lambda w: F.linear(X, w, BIAS),
    lambda w: X @ w,
    lambda w: X[:, :0] @ w.T,
    lambda w: torch.addmm(BIAS, X[0], w),
    lambda w: F.embedding(torch.tensor([[8, 0]]), w),
]
OTHER = [lambda w: w @ X[0].T, lambda w: w.mul_(2).clone(), lambda w: w.T[2:5].exp()]


@pytest.mark.parametrize("stacked", [False, True])
def test_any_three_uses(stacked):
    for uses in itertools.product(NATIVE + OTHER, repeat=3):
        stored = torch.randn(2, 9, 9).bfloat16()
        stored = stored if stacked else stored[0]
        lazy, real = LazyWeight.of(stored, KERNELS), stored.float()
        with torch.inference_mode():
            for use in uses:
                ours, theirs = (use(w[torch.tensor(1)] if stacked else w) for w in (lazy, real))
                torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        assert torch.equal(lazy + 0, real)


@pytest.mark.parametrize("use", NATIVE)
def test_matmuls_lookups_and_questions_widen_nothing(use):
    lazy = LazyWeight.of(torch.randn(9, 9).half(), KERNELS)
    use(lazy)
    assert (lazy.dtype, lazy.shape, len(lazy), lazy.device.type) == (
        torch.float32,
        (9, 9),
        9,
        "cpu",
    )
    assert lazy._matrices[0].wide is None
