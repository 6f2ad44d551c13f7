"""How training's memory grows with the data, the sequence length and the vocabulary. Linux.

The targets are small and random, so that the data and the activations outweigh them.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foredraft.core.span import HiddenStates
from foredraft.methods.registry import METHOD_CONFIGS, method_config_of
from foredraft.nn.batch import Batch
from foredraft.targets.source import DeviceConfig, TargetSource

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
SIZES |= {"max_position_embeddings": 16384}


class Allocations(TorchDispatchMode):
    """Every tensor that an op makes, for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if (key := storage.data_ptr()) not in given and key not in self.live:
                self.live[key], self.largest = storage.nbytes(), max(self.largest, storage.nbytes())
                weakref.finalize(storage, self.live.pop, key, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def step(target: Path, method: str, length: int, **options) -> Allocations:
    source = TargetSource(target, DeviceConfig(device="cpu"))
    method_config, spec = method_config_of(method, options), source.spec
    widths = len(method_config.default_aux_layers(source)) * spec.shape.width, spec.shape.width
    trainable = method_config.trainable(
        source, source.load_embedding_and_head(), torch.full((spec.vocabulary,), 100)
    )
    features = HiddenStates(*(torch.randn(length, width) for width in widths))
    tokens = torch.randint(spec.vocabulary, (length,))
    with Allocations() as seen:
        trainable.loss(Batch(tokens, features, [length], torch.ones(length).bool()), 1.0).backward()
    return seen


def peak_megabytes(*arguments) -> float:
    command = [sys.executable, "-m", "foredraft", *map(str, arguments), "--device", "cpu"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024 / 1e6


def by_data(target: Path, folder: Path) -> None:
    for count in (2000, 20000):
        rows, features = folder / f"{count}.jsonl", folder / f"features-{count}"
        with rows.open("w") as file:
            for _ in range(count):
                words = (random.randbytes(n).hex() for n in (8, 24))
                row = dict(zip(("prompt", "response"), words, strict=True))
                print(json.dumps(row), file=file)
        data = "--data", rows, "--answers", "data", "--answer-tokens", 48
        collecting = peak_megabytes("collect", target, "--out", features, *data)
        run = "--data", features, "--epochs", 1, "--ttt-steps", 1, "--ignore-sanity"
        training = peak_megabytes("train", target, "--out", folder / f"out-{count}", *run)
        stored = sum(file.stat().st_size for file in features.iterdir()) / 1e6
        print(
            f"{count} rows, {stored:.0f} MB: collect {collecting:.0f} MB, train {training:.0f} MB"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = tiny.make_target(folder / "small", **SIZES)
        by_data(small, folder)
        large = tiny.make_target(folder / "large", **SIZES | {"vocab_size": 150_000})
        for method in METHOD_CONFIGS:
            peaks = [step(small, method, n).peak / 1e6 for n in (2048, 4096, 8192, 16384)]
            print(f"{method}, 2K to 16K tokens:", *(f"{peak:.0f}" for peak in peaks), "MB")
            seen = step(large, method, 1024, draft_vocab_size=150_000)
            print(
                f"{method}, 1,024 tokens x 150K is {1024 * 150_000 * 4 / 1e6:.0f} MB: the largest "
                f"tensor has {seen.largest / 1e6:.0f} MB, and all have {seen.peak / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
