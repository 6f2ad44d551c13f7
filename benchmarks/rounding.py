"""What an 8-bit target loses against the original, along the original's greedy answers."""

import argparse
from collections import Counter

import torch
from torch import Tensor

from foredraft.core.layout import causal_layout
from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.targets.interface import Target


def log_probs(target: Target, answered: Request) -> Tensor:
    """[answer tokens, V]. It overwrites slot 0."""
    tokens = answered.tokens[:-1]
    target.reset(0)
    final = target.forward(tokens, causal_layout(0, 0, len(tokens)), ()).final
    return target.logits(final[answered.prompt_length - 1 :]).log_softmax(-1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    original, rounded = (
        Runner(Setup(args.target, None, EngineConfig(device="cpu", quantize=name)))
        for name in ("none", "all")
    )
    options, sums = DecodingConfig(batch_size=16), Counter[str]()
    requests = original.setup.requests(read_prompts(args.prompts, args.limit), options)
    original.decode(requests, options, drafting=False)
    for request in requests:
        exact, near = (log_probs(runner.target, request) for runner in (original, rounded))
        agrees = exact.argmax(-1) == near.argmax(-1)
        sums.update(tokens=len(exact), agreeing=int(agrees.sum()), same=int(agrees.all()))
        sums["divergence"] += float((exact.exp() * (exact - near)).sum())
    agreement, divergence = (sums[key] / sums["tokens"] for key in ("agreeing", "divergence"))
    print(f"Top-1 agreement {agreement:.1%}, KL divergence {divergence:.4f} nats a token")
    print(f"{sums['same']} of {len(requests)} greedy answers stay the same")


if __name__ == "__main__":
    main()
