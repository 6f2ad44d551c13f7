"""What each setting of --quantize gains and loses, prompt by prompt in one run.

The 8-bit target is compared with the original along the original's greedy answers.
"""

import argparse
from collections import Counter

import torch
from torch import Tensor

from foredraft.core.layout import causal_rows
from foredraft.data.prompts import read_prompts
from foredraft.engine.options import Decoding
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import Loading, Setup
from foredraft.targets.interface import Target

SETTINGS = ("none", "drafter", "all")


def log_probs(target: Target, answered: Request) -> Tensor:
    """[answer tokens, V]. It overwrites slot 0."""
    tokens = answered.tokens[:-1]
    target.reset(0)
    final = target.forward(tokens, causal_rows(0, 0, len(tokens)), ()).final
    return target.logits(final[answered.prompt_length - 1 :]).log_softmax(-1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    runners = {
        name: Runner(Setup(args.target, args.drafter, Loading(device="cpu", quantize=name)))
        for name in SETTINGS
    }
    done: dict[str, list[Request]] = {name: [] for name in SETTINGS}
    for index, row in enumerate(read_prompts(args.prompts, args.limit)):
        for name in sorted(SETTINGS, reverse=index % 2 == 1):
            done[name] += runners[name].run(
                runners[name].setup.requests([row], Decoding()), Decoding()
            )

    print("quantize, tokens/s, acceptance length, answers that are the original's")
    for name, requests in done.items():
        tokens = sum(len(each.new_tokens) - 1 for each in requests)
        rate = tokens / sum(each.decode_seconds for each in requests)
        length = tokens / sum(len(each.passes) for each in requests)
        same = sum(a.tokens == b.tokens for a, b in zip(requests, done["none"], strict=True))
        print(f"{name}, {rate:.1f}, {length:.2f}, {same}/{len(requests)}")

    sums = Counter[str]()
    for request in done["none"]:
        exact, rounded = (log_probs(runners[name].target, request) for name in ("none", "all"))
        sums["tokens"] += len(exact)
        sums["agreeing"] += int((exact.argmax(-1) == rounded.argmax(-1)).sum())
        sums["divergence"] += float((exact.exp() * (exact - rounded)).sum())
    agreement, divergence = (sums[key] / sums["tokens"] for key in ("agreeing", "divergence"))
    print(f"Top-1 agreement {agreement:.1%}, KL divergence {divergence:.4f} nats a token")


if __name__ == "__main__":
    main()
