"""Convolutions and recurrences over a `StateCache`, against each text run whole in fp64."""

import random

import torch
import torch.nn.functional as F

from foredraft.core.layout import causal_layout
from foredraft.core.tree import Tree
from foredraft.kernels.state_operands import GateParameters
from foredraft.nn.layers import RMSNorm
from foredraft.nn.state_cache import StateCache, StateSizes

VOCABULARY = 20
HEADS, KEY_HEADS = 2, 1


class Layer:
    """A convolution and then a recurrence, on a table of inputs for each token."""

    def __init__(self, sizes, key_dim, value_dim, width, delta_rule):
        generator = torch.Generator().manual_seed(key_dim)
        channels = 2 * KEY_HEADS * key_dim + HEADS * value_dim
        self.conv = sizes.add_conv(channels, width, silu=delta_rule)
        self.scan = sizes.add_scan(HEADS, KEY_HEADS, key_dim, value_dim, delta_rule)
        self.inputs = torch.randn(VOCABULARY, channels + 2 * HEADS, generator=generator)
        self.weight = 0.5 * torch.randn(width, channels, generator=generator)
        self.bias = self.parameters = None
        if delta_rule:  # it decays slowly, so that every earlier token matters
            self.parameters = GateParameters(*torch.randn(2, HEADS, generator=generator) - 2)
        else:
            self.bias = torch.randn(channels, generator=generator)
            self.inputs[:, -HEADS:] = -0.2 * self.inputs[:, -HEADS:].abs()

    def __call__(self, recur, tokens, device):
        inputs = self.inputs[tokens].to(device)
        x, gates = inputs.split([self.conv.channels, 2 * HEADS], dim=1)
        bias = None if self.bias is None else self.bias.to(device)
        parameters = self.parameters and GateParameters(*(p.to(device) for p in self.parameters))
        qkv = recur.conv(self.conv, x, self.weight.to(device), bias)
        return recur.scan(self.scan, qkv, gates, parameters).cpu()

    def expected(self, text):
        """The output at the text's last token."""
        scan = self.scan
        x, strength, log_decay = self.inputs[text].double().split([self.conv.channels, 2, 2], dim=1)
        padded = F.pad(x.T, (self.conv.width - 1, 0))
        x = F.conv1d(padded, self.weight.double().T[:, None], groups=self.conv.channels).T
        q, k, v = (F.silu(x) if scan.delta_rule else x + self.bias).split(scan.qkv_widths, dim=1)
        if scan.delta_rule:
            q, k = F.normalize(q) / scan.key_dim**0.5, F.normalize(k)
            strength = strength.sigmoid()
            a_log, dt_bias = self.parameters
            log_decay = -a_log.exp() * F.softplus(log_decay + dt_bias)
        state = torch.zeros(HEADS, scan.key_dim, scan.value_dim).double()
        for t in range(len(text)):
            state *= log_decay[t].exp()[:, None, None]
            value = v[t].view(HEADS, -1) - (k[t] @ state if scan.delta_rule else 0)
            state += k[t][:, None] * (strength[t][:, None] * value)[:, None]
        return (q[-1] @ state).flatten().float()


class Model:
    """Two layers whose sizes are no multiples of any vector's, or are some and a bit."""

    def __init__(self, kernels):
        sizes = StateSizes()
        self.layers = [Layer(sizes, 6, 70, 4, True), Layer(sizes, 19, 5, 2, False)]
        self.cache = StateCache(kernels, sizes)
        self.device = kernels.device

    def run(self, texts, layout):
        """The output at each text's last token."""
        recur, tokens = self.cache.recur(layout), [text[-1] for text in texts]
        return torch.cat([layer(recur, tokens, self.device) for layer in self.layers], dim=1)

    def expected(self, text):
        return torch.cat([layer.expected(text) for layer in self.layers])


def random_traffic(model, num_passes):
    """Yields (text, output) for each token, as three slots prefill, verify trees and fork."""
    rng, cache = random.Random(0), model.cache
    texts = {slot: [] for slot in range(3)}
    for number in range(num_passes):
        if number % 3 == 2:
            source, slot = rng.sample(range(3), 2)
            kept = [n for n in cache.checkpoints(source) if n <= len(texts[source])]
            length = rng.choice([*kept, *kept, len(texts[source])])
            cache.reset(slot)
            cache.fork(source, slot, length)
            texts[slot] = texts[source][:length]
        prefixes, layout, paths = [], [], []
        for slot, text in texts.items():
            new = rng.choices(range(VOCABULARY), k=rng.randint(1, 7))
            if not text or rng.random() < 0.4:
                cache.request_checkpoint(slot, len(text) + rng.randint(1, len(new)))
                layout += causal_layout(slot, len(text), len(new))
                prefixes += [text + new[: count + 1] for count in range(len(new))]
                texts[slot] = text + new
                continue
            parents = [rng.randrange(max(0, node - 3), node) for node in range(1, len(new))]
            nodes = Tree(new, [-1, *parents]).layout(slot, len(text))
            branches = [[entry - len(text) for entry in node.branch] for node in nodes]
            layout += nodes
            prefixes += [text + [new[node] for node in branch] for branch in branches]
            path = rng.choice(branches)
            paths.append((slot, len(text), path))
            texts[slot] = text + [new[node] for node in path]
        yield from zip(prefixes, model.run(prefixes, layout), strict=True)
        cache.commit(paths)


def assert_right(kernels, num_passes):
    model = Model(kernels)
    for text, found in random_traffic(model, num_passes):
        torch.testing.assert_close(found, model.expected(text), atol=2e-4, rtol=2e-4)
    return model


def assert_gates_right(kernels):
    x, wider, gains = torch.randn(3, 42), 3 * torch.randn(3, 50), torch.randn(21)
    norm = RMSNorm(21, 0.1)
    norm.install(kernels, gains)
    gates = wider[:, 5:47]
    operands = kernels.place(x), kernels.place(wider)[:, 5:47]
    torch.testing.assert_close(kernels.gate(*operands, None).cpu(), x * gates.sigmoid())
    normed = F.rms_norm(x.view(3, 2, 21), [21], gains, 0.1).flatten(1)
    torch.testing.assert_close(kernels.gate(*operands, norm).cpu(), normed * F.silu(gates))
