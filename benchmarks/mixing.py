"""--mix-hidden-states beside ordinary training-time test: a step's time and memory, by length.

One conversation of random features, with three steps. Memory is what autograd keeps for the
backward pass, less the weights.
"""

import argparse
import time

import torch

from foredraft.core.batch import Batch
from foredraft.core.span import Features
from foredraft.methods.registry import recipe_of
from foredraft.targets.source import Placement, TargetSource


def measure(student, batch: Batch) -> tuple[float, float]:
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    start = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        weights = {p.untyped_storage().data_ptr() for p in student.model.parameters()}
        unroll = student._unroll_mixed if student._unrolling.mix_hidden_states else student.unroll
        outputs = unroll(student.model, batch, 3)
    student._lined_up_loss(
        batch, outputs, student.counts(batch, 1.0), unroll == student.unroll
    ).backward()
    return time.perf_counter() - start, sum(n for at, n in kept.items() if at not in weights) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    source = TargetSource(parser.parse_args().target, Placement(device="cpu"))
    ends, spec = source.load_ends(), source.spec
    for length, repeats in ((256, 5), (4096, 2)):
        features = Features(*(torch.randn(length, n * spec.shape.width) for n in (3, 1)))
        batch = Batch(
            torch.randint(spec.vocabulary, (length,)), features, [length], torch.ones(length).bool()
        )
        for mixes in (False, True):
            recipe = recipe_of("eagle3", {"mix_hidden_states": mixes})
            student = recipe.student(source, ends, torch.rand(spec.vocabulary))
            seconds, megabytes = min(measure(student, batch) for _ in range(repeats))
            print(f"{length} tokens, mixing {mixes}: {seconds:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
