"""--mix-hidden-states beside ordinary training-time test: a step's time and memory, by length.

One conversation of random features, with three steps. Memory is what autograd keeps for the
backward pass, less the weights.
"""

import argparse
import time

import torch

from foredraft.core.span import HiddenStates
from foredraft.methods.registry import method_config_of
from foredraft.nn.batch import Batch
from foredraft.targets.source import DeviceConfig, TargetSource


def measure(trainable, batch: Batch) -> tuple[float, float]:
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    start = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        weights = {p.untyped_storage().data_ptr() for p in trainable.model.parameters()}
        unroll = (
            trainable._unroll_mixed if trainable._unrolling.mix_hidden_states else trainable.unroll
        )
        outputs = unroll(trainable.model, batch, 3)
    trainable._lined_up_loss(
        batch, outputs, trainable.counts(batch, 1.0), unroll == trainable.unroll
    ).backward()
    return time.perf_counter() - start, sum(n for at, n in kept.items() if at not in weights) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    source = TargetSource(parser.parse_args().target, DeviceConfig(device="cpu"))
    ends, spec = source.load_embedding_and_head(), source.spec
    for length, repeats in ((256, 5), (4096, 2)):
        features = HiddenStates(*(torch.randn(length, n * spec.shape.width) for n in (3, 1)))
        batch = Batch(
            torch.randint(spec.vocabulary, (length,)), features, [length], torch.ones(length).bool()
        )
        for mixes in (False, True):
            method_config = method_config_of("eagle3", {"mix_hidden_states": mixes})
            trainable = method_config.trainable(source, ends, torch.rand(spec.vocabulary))
            seconds, megabytes = min(measure(trainable, batch) for _ in range(repeats))
            print(f"{length} tokens, mixing {mixes}: {seconds:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
