"""The C kernels against the torch ops, and against themselves bit for bit."""

import random
from types import SimpleNamespace

import pytest
import tiny
import torch

from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.choose import choose_kernels
from foredraft.kernels.operands import Heads
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.rope import Rope

CPU = torch.device("cpu")
TORCH_OPS = choose_kernels(CPU, torch.float32, "torch")


def new_norm(width):
    return SimpleNamespace(weight=1 + 0.2 * torch.randn(width), eps=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear_matches_torch_and_ignores_other_rows(native, dtype):
    rng = random.Random(0)
    for rows in [*range(1, 15), 49, 130]:
        inputs, outputs = rng.choice([1, 7, 64, 1030]), rng.choice([1, 17, 32, 100])
        gated = rng.random() < 0.5
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
        bias = rng.choice([None, torch.randn(len(weight)).to(dtype)])
        norm, residual = rng.choice([None, new_norm(inputs)]), torch.randn(rows, outputs)
        x, packed = 3 * torch.randn(rows, inputs), native.pack(weight, bias, gated)

        torch.set_num_threads(rng.randint(1, 3))
        out = native.linear(x, packed, norm, residual)
        expected = TORCH_OPS.linear(x, TORCH_OPS.pack(weight, bias, gated), norm, residual)
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
        torch.set_num_threads(1)
        alone = [native.linear(row[None], packed, norm, None) for row in x]
        assert torch.equal(out, torch.cat(alone) + residual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gather_returns_the_rows_that_were_packed(native, dtype):
    weight = (torch.randn(70, 13) * torch.logspace(-7, 3, 13)).to(dtype)  # subnormals too
    packed, ids = native.pack(weight, None, False), torch.randperm(70)
    assert torch.equal(native.gather(packed, ids), weight[ids].float())
    with pytest.raises(IndexError):
        native.gather(packed, torch.tensor([70]))


def in_groups(x, scale_dtype):
    """Rounded to 255 levels, each 64 columns on a scale of their own."""
    parts = []
    for part in x.float().split(64, dim=1):
        scale = (part.abs().amax(1, keepdim=True) / 127).to(scale_dtype).float()
        parts.append((part / scale).nan_to_num().round().clamp(-127, 127) * scale)
    return torch.cat(parts, dim=1)


def test_8_bit_linear_is_the_product_of_rounded_operands_and_ignores_other_rows(native):
    rng, rounding = random.Random(0), native.quantizing(8)
    for rows in [*range(1, 15), 130]:
        inputs, outputs = rng.choice([1, 7, 64, 200, 1030]), rng.choice([1, 17, 32, 100])
        gated = rng.random() < 0.5
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).bfloat16()
        # Whole levels, so that no value lies on the edge between two. Some rows are all extremes.
        levels = torch.randint(-127, 128, (rows, inputs)).float()
        levels[:, ::64], levels[1::3], levels[2::5], weight[1::4] = 127, -127, 0, -0.1
        scales = torch.rand(rows, inputs // 64 + 1).repeat_interleave(64, 1)[:, :inputs] / 40
        x = (levels - 0.3 * levels.sign() * (levels.abs() < 127)) * scales
        bias, norm = torch.randn(len(weight)), new_norm(inputs)
        packed = rounding.pack(weight, bias, gated)

        torch.set_num_threads(rng.randint(1, 3))
        out = native.linear(x, packed, None, None)
        matrix = in_groups(weight, torch.bfloat16), bias, gated
        expected = TORCH_OPS.linear(levels * scales, matrix, None, None)
        torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-4)
        normed = native.linear(x, packed, norm, None)
        assert torch.equal(normed, native.linear(native.norm([(x, norm)]), packed, None, None))
        torch.set_num_threads(1)
        alone = [native.linear(row[None], packed, None, None) for row in x]
        assert torch.equal(out, torch.cat(alone))


def test_8_bit_gather_returns_the_rounded_rows(native):
    weight, ids = torch.randn(70, 150) * torch.logspace(-3, 3, 70)[:, None], torch.randperm(70)
    packed = native.quantizing(8).pack(weight, None, False)
    assert torch.equal(native.gather(packed, ids), in_groups(weight, torch.bfloat16)[ids])


def test_noise_matches_torch_wherever_an_id_lies(native):
    ids = torch.randperm(300_007, dtype=torch.int32)
    torch.set_num_threads(3)
    for keys in ((0, 0), (-(2**31), 2**31 - 1), (12345, -678)):
        noise = native.noise(*keys, ids)
        torch.testing.assert_close(noise, TORCH_OPS.noise(*keys, ids), atol=3e-6, rtol=0)
        assert torch.equal(native.noise(*keys, ids[5:12]), noise[5:12])


def test_norm_joins_strided_parts(native):
    x = torch.randn(5, 50)
    parts = [(x[:, 20:], new_norm(30)), (x[:, :11], new_norm(11))]
    torch.testing.assert_close(native.norm(parts), TORCH_OPS.norm(parts))


@pytest.mark.parametrize(("width", "k"), [(1, 1), (5, 5), (300, 4), (5003, 64)])
def test_top_k_matches_torch(native, width, k):
    logits = 5 * torch.randn(3, width)
    (indices, probs), expected = native.top_k(logits, k), TORCH_OPS.top_k(logits, k)
    assert indices == expected[0]
    torch.testing.assert_close(torch.tensor(probs), torch.tensor(expected[1]))
    tied = logits.clamp(max=4)
    assert native.argmax(tied) == TORCH_OPS.argmax(tied)


@pytest.mark.parametrize("window", [None, 1, 3, 40])
@pytest.mark.parametrize(("queries", "kv", "dim"), [(3, 3, 6), (9, 3, 64), (7, 1, 80)])
@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("in_16_bits", [False, True])
def test_a_tree_node_is_bit_for_bit_its_path_decoded_alone(
    native, window, queries, kv, dim, plain, in_16_bits
):
    if in_16_bits:
        native = native.caching_in(torch.float16)
    tolerance = 3e-3 if in_16_bits else 2e-5
    rng = random.Random(window)
    heads = Heads(1, queries, kv, dim, window, new_norm(dim), new_norm(dim))
    rope = Rope(partial_rotary_factor=None if plain else 0.5)
    if not plain:
        heads = heads._replace(chunked=True, scale=0.3, cap=2.0, sinks=2 * torch.randn(queries))
    for length in (0, 27, 61, 100):
        tree = Tree(list(range(20)), [-1] + [rng.randrange(n // 2, n) for n in range(1, 20)])
        prompt, nodes, other = (torch.randn(n, (queries + 2 * kv) * dim) for n in (length, 20, 5))
        layout = causal_layout(1, 0, 5) + causal_layout(0, 0, length) + tree.layout(0, length)
        cache, torch_cache = (
            PagedKVCache(kernels, 2, kv, dim, rope) for kernels in (native, TORCH_OPS)
        )
        out = cache.attend(layout)(heads, torch.cat([other, prompt, nodes]))
        expected = torch_cache.attend(layout)(heads, torch.cat([other, prompt, nodes]))
        torch.testing.assert_close(out, expected, atol=tolerance, rtol=1e-4)

        path = [19]
        while path[0]:
            path.insert(0, tree.parents[path[0]])
        for depth, node in enumerate(path):
            alone = cache.attend(causal_layout(0, length + depth, 1))(heads, nodes[node][None])
            assert torch.equal(alone[0], out[5 + length + node])


def test_a_16_bit_cache_holds_the_nearest_finite_fp16_in_half_the_space(native):
    heads, tokens = Heads(0, 1, 1, 40), 70
    qkv = torch.randn(tokens, 3 * 40) * torch.logspace(-9, 6, tokens)[:, None]
    qkv[0, 40:44] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25])  # ties
    cache = PagedKVCache(native.caching_in(torch.float16), 1, 1, 40, None)
    out = cache.attend(causal_layout(0, 0, tokens))(heads, qkv)

    rounded = qkv[:, 40:].clamp(-65504, 65504).half().float()
    assert torch.equal(cache.read(0, tokens)[:, 0, 0], torch.stack(rounded.chunk(2, dim=1)))
    wide = PagedKVCache(native, 1, 1, 40, None)
    expected = wide.attend(causal_layout(0, 0, tokens))(heads, torch.cat([qkv[:, :40], rounded], 1))
    assert torch.equal(out, expected)
    assert 2 * cache.block_bytes == wide.block_bytes


def test_what_a_pass_leaves_behind_serves_a_pass_outside_inference_mode(target_folder):
    """The engine decodes in inference mode, and training then runs the same target outside it."""
    target = tiny.load_target(target_folder)
    (cache,) = target.caches
    with torch.inference_mode():
        inside = target.forward([3, 4, 5], causal_layout(0, 0, 3), ())
    outside = target.forward([3, 4, 5], causal_layout(0, 0, 3), ())
    torch.testing.assert_close(outside.final, inside.final, rtol=0, atol=0)

    before = cache.read(0, 3)
    cache.commit([(0, 0, [0, 2])])
    torch.testing.assert_close(cache.read(0, 2), before[:, :, :, [0, 2]], rtol=0, atol=0)
