"""Triton's attention and cache kernels against the torch ops, which run in fp32 on the CPU."""

import random
from types import SimpleNamespace

import pytest
import torch

from foredraft.core.layout import TokenPosition, causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.operands import BLOCK, Heads, Pages
from foredraft.kernels.step_operands import FixedLayout
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.rope import Rope

TORCH_OPS = Kernels(torch.device("cpu"), torch.float32)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
LAYERS = {
    "plain": {"queries": 4, "kv": 2, "dim": 16},
    "odd sizes": {"queries": 3, "kv": 1, "dim": 6, "norms": True},
    "wide": {"queries": 7, "kv": 1, "dim": 80, "rotary": 0.5, "scale": 0.3},
    "short window": {"queries": 2, "kv": 2, "dim": 16, "window": 3},
    "long window": {"queries": 2, "kv": 1, "dim": 16, "window": 150, "causal": True},
    "chunks": {"queries": 2, "kv": 1, "dim": 16, "window": 100, "chunked": True, "rotary": 0},
    "cap and sinks": {"queries": 4, "kv": 2, "dim": 16, "cap": 2.0, "sinks": True},
}


class Layer:
    """The same layer and KV cache, once for the kernels and once for the reference."""

    def __init__(self, kernels, norms=False, sinks=False, rotary=1, **settings):
        self.kernels = kernels
        heads = Heads(layer=1, **settings)
        gains = [self.rounded(1 + 0.3 * torch.randn(heads.dim)) for _ in range(2)]
        sink_scores = self.rounded(2 + 2 * torch.randn(heads.queries))
        rope = Rope(partial_rotary_factor=rotary) if rotary else None
        self.heads = []
        self.caches = []
        for ops in (kernels, TORCH_OPS):
            own = heads._replace(sinks=ops.place(sink_scores) if sinks else None)
            if norms:
                q_norm, k_norm = (SimpleNamespace(weight=ops.place(g), eps=0.1) for g in gains)
                own = own._replace(q_norm=q_norm, k_norm=k_norm)
            self.heads.append(own)
            self.caches.append(PagedKVCache(ops, 2, heads.kv, heads.dim, rope))

    def rounded(self, tensor):
        return tensor.to(self.kernels.dtype).float()

    def fill(self, lengths):
        """Random entries for each slot, in blocks that are dealt out in turns."""
        heads = self.heads[0]
        for cache in self.caches:
            for end in range(BLOCK, max(lengths) + 3 * BLOCK, BLOCK):
                cache.pages((slot, end) for slot in range(len(lengths)))
        for slot, length in enumerate(lengths):
            entries = self.rounded(torch.randn(2, 2, heads.kv, length + BLOCK, heads.dim))
            for cache in self.caches:
                cache.write(slot, entries)

    def check(self, attends, num_tokens):
        heads = self.heads[0]
        qkv = self.rounded(torch.randn(num_tokens, (heads.queries + 2 * heads.kv) * heads.dim))
        found = attends[0](heads, self.kernels.place(qkv))
        self.assert_close(found, attends[1](self.heads[1], qkv))
        pages, expected = (cache.pages([]) for cache in self.caches)
        self.assert_close(pages.keys, expected.keys)
        self.assert_close(pages.values, expected.values)

    def assert_close(self, found, expected):
        tolerance = TOLERANCES[self.kernels.dtype]
        torch.testing.assert_close(found.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def random_tree(rng, size):
    return Tree(list(range(size)), [-1] + [rng.randrange(n // 2, n) for n in range(1, size)])


def check_ragged_pass(layer, longest):
    """A tree, a plain step, a prompt, a block that looks ahead, and a chunk with a tree on it."""
    rng = random.Random(0)
    layer.fill([longest, 1, 0, 62, 95])
    layout = random_tree(rng, 11).layout(0, longest)
    layout += causal_layout(1, 1, 1)
    layout += causal_layout(2, 0, 10)
    layout += causal_layout(4, 95, 3)
    layout += [TokenPosition(3, entry, (entry,), ahead=65 - entry) for entry in range(62, 66)]
    layout += random_tree(rng, 4).layout(4, 98)
    layer.check([cache.attend(layout) for cache in layer.caches], len(layout))


@pytest.mark.parametrize("name", LAYERS)
def test_a_ragged_pass_that_is_split_over_keys(triton_on, each_device, name):
    check_ragged_pass(Layer(triton_on(each_device), **LAYERS[name]), longest=381)


def test_a_short_pass_that_needs_no_merge(triton_on, each_device):
    check_ragged_pass(Layer(triton_on(each_device), **LAYERS["cap and sinks"]), longest=70)


def test_a_pass_in_fp16(triton_on, each_device):
    check_ragged_pass(Layer(triton_on(each_device, torch.float16), **LAYERS["plain"]), longest=200)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_pass_in_bf16_at_real_sizes(triton_on, dim):
    layer = Layer(triton_on("cuda", torch.bfloat16), queries=8, kv=2, dim=dim, norms=True)
    check_ragged_pass(layer, longest=5000)


@pytest.mark.parametrize("name", ["odd sizes", "wide", "short window", "long window"])
def test_fixed_shapes(triton_on, each_device, name):
    """Ten tokens follow three scratch entries, as a drafter's deeper level does."""
    layer = Layer(triton_on(each_device), **LAYERS[name])
    lengths = [250, 0, 31]
    layer.fill(lengths)
    rng = random.Random(1)
    branches = [[token.branch for token in random_tree(rng, 13).layout(0, 0)] for _ in lengths]
    mask = torch.tensor([[[n in own for n in range(13)] for own in tree] for tree in branches])
    attends = []
    for ops, cache in zip((layer.kernels, TORCH_OPS), layer.caches, strict=True):
        pages = cache.pages([])
        tables = torch.from_numpy(pages.tables.T.copy()).long().to(ops.device).T
        fields = (torch.tensor(lengths), mask.sum(2) - 1, mask[:, 3:])
        layout = FixedLayout(tables, *(field.to(ops.device) for field in fields))
        attends.append(ops.attend_fixed(pages, layout))
    layer.check(attends, len(lengths) * 10)


def test_commit_moves_the_paths_and_nothing_else(triton_on, each_device):
    kernels = triton_on(each_device)
    before = torch.randn(2, 2, 2, 9, BLOCK, 6)
    tables = torch.randperm(9).view(3, 3)
    lengths = [29, 0, 60]
    paths = [[0, 2, 3, 4, 9], [0], [0, 1, 5]]
    pages = Pages(*kernels.place(before.clone()), None, None)
    padded = torch.tensor([path + [0] * (5 - len(path)) for path in paths])
    kernels.commit(pages, *(x.to(kernels.device) for x in (tables, torch.tensor(lengths), padded)))

    expected = before.clone()
    for table, length, path in zip(tables, lengths, paths, strict=True):
        for depth, node in enumerate(path):
            source, target = divmod(length + node, BLOCK), divmod(length + depth, BLOCK)
            entry = before[:, :, :, table[source[0]], source[1]]
            expected[:, :, :, table[target[0]], target[1]] = entry
    assert torch.equal(torch.stack([pages.keys, pages.values]).cpu(), expected)
