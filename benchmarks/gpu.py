"""Decoding and training on random weights of Llama-8B's shape, beside transformers and the limit.

Random guesses are never accepted, so this times steps, and says nothing of acceptance. `--small`
runs the same code on a toy, on any device.
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from foredraft.core.batch import Batch
from foredraft.core.sampling import Sampler
from foredraft.core.span import Features
from foredraft.core.team import SOLO
from foredraft.engine.fixed.decoder import FixedDecoder, Graphs
from foredraft.engine.loop import Loop
from foredraft.engine.proposer import Proposer
from foredraft.engine.request import Request
from foredraft.engine.shapes import DynamicTree
from foredraft.engine.slots import Slots
from foredraft.kernels.twin import Kernels
from foredraft.methods.eagle3.drafter import Eagle3Drafter
from foredraft.methods.registry import recipe_of
from foredraft.nn import weights
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.dense import DenseConfig, DenseTarget, DenseWeights
from foredraft.targets.interface import TargetSpec
from foredraft.train.learner import Learner
from foredraft.train.options import Parallelism, Training
from foredraft.train.ranks import Ranks

PROMPT, STEPS = 256, 64
# Vocabulary, layers, a layer's shape, and the tokens of a training step.
LLAMA_8B = 128256, 32, LayerShape(4096, 14336, 32, 8, 128, 1e-5), 4096
TOY = 512, 8, LayerShape(64, 128, 4, 2, 16, 1e-5), 256


def timed(work, device, repeats: int) -> float:
    """The median, after a warm-up."""
    seconds = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        work()
        Kernels(device, torch.float32).synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:])


def as_stored(tensors) -> dict:
    return {name: weights.Stored.of(Path(), name, tensor) for name, tensor in tensors.items()}


def step_seconds(target, drafter, batch: int, graphs: bool, compiles: bool = False) -> float:
    slots = Slots(target, drafter)
    proposer = drafter and Proposer(target, drafter, None, DynamicTree(5, 4, 15), scratch=96)
    whole = FixedDecoder(Graphs(target, drafter, compiles, slots.take()), proposer, False)
    loop = Loop(target, slots, batch, proposer, keeps=None, whole_step=whole if graphs else None)
    with closing(loop):
        loop.waiting += [Request([1] * PROMPT, 4096, Sampler(), frozenset()) for _ in range(batch)]
        while not loop.running or not all(request.decoding for request in loop.running):
            loop.step()
        return timed(loop.step, target.kernels.device, STEPS)


@torch.no_grad()
def peer_seconds(model) -> float:
    def generate(count: int) -> float:
        ids = torch.ones(1, PROMPT, dtype=torch.long, device=model.device)
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return timed(lambda: model.generate(ids, pad_token_id=0, **settings), model.device, 1)

    return (generate(1 + STEPS) - generate(1)) / STEPS


def train(target, student, tokens: int) -> None:
    device, width = target.kernels.device, target.spec.shape.width
    features = Features(*(torch.randn(tokens, n * width, device=device) for n in (3, 1)))
    ids = torch.randint(target.spec.vocabulary, (tokens,), device=device)
    batch = Batch(ids, features, [tokens // 4] * 4, torch.ones(tokens, dtype=torch.bool))
    learner = Learner(student, Training(), Ranks.of(SOLO, Parallelism()), False, device)
    for name, progress in (("one step", 0.0), ("three steps", 1.0)):
        seconds = timed(
            lambda at=progress: (learner.gradients([batch], at), learner.update(0.0)), device, 5
        )
        print(f"Training EAGLE-3, {name}: {tokens / seconds:,.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--compile", action="store_true", help="also time compiled graphs")
    args = parser.parse_args()
    vocabulary, layers, shape, tokens = TOY if args.small else LLAMA_8B
    device = torch.device("cuda" if torch.cuda.is_available() or not args.small else "cpu")
    dtype, rope = torch.bfloat16 if device.type == "cuda" else torch.float32, Rope(rope_theta=5e5)
    sizes = {"hidden_size": shape.width, "intermediate_size": shape.mlp_width}
    sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    peer = peer_seconds(model)

    spec = TargetSpec(
        "random", "llama", vocabulary, 8192, layers, shape, rope, (shape.width,) * 2, (), False
    )
    dense = DenseConfig(vocabulary, shape, rope, (None,) * layers, tied=False)
    stored = as_stored(model.state_dict())
    read = sum(p.nbytes for name, p in model.named_parameters() if "embed_tokens" not in name)
    target = DenseTarget(spec, DenseWeights(dense, stored, "random"), Kernels(device, dtype), dtype)
    del model, stored
    block = torch.ones(read // 8 // dtype.itemsize, dtype=dtype, device=device)
    limit = 8 * timed(block.sum, device, 10)
    del block
    student = recipe_of("eagle3", {}).student(None, target, torch.rand(vocabulary))
    with torch.device("meta"):
        decoding = type(student.model)(student.model.config)
    weights.load(decoding, as_stored(weights.checkpoint_tensors(student.model)), target.kernels)
    drafter = Eagle3Drafter(decoding, student.vocabulary, target)

    print(f"Reading the weights: {1e3 * limit:.2f} ms ({read / limit / 1e9:,.0f} GB/s)")
    print(f"transformers.generate: {1e3 * peer:.2f} ms a token")
    modes = {"eager": (False, False), "graphs": (True, False)}
    for name, mode in (modes | ({"compiled": (True, True)} if args.compile else {})).items():
        for batch in (1,) if name == "compiled" else (1, 8):
            plain, tree = (step_seconds(target, each, batch, *mode) for each in (None, drafter))
            print(
                f"{name}, batch {batch}: plain {1e3 * plain:.2f} ms ({limit / plain:.0%} of the "
                f"limit), 16 nodes with drafting {1e3 * tree:.2f} ms ({tree / plain:.2f}x)"
            )
    train(target, student, tokens)
    if device.type == "cuda":
        print(f"Peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
