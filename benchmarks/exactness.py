"""Tokens under every kind of tree and batch, against plain decoding and transformers."""

import argparse
import json
import sys

import torch
from transformers import AutoModelForCausalLM

from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 1}
SETTINGS = [
    {},
    {"batch_size": 7},
    {"depth": 3, "width": 1, "suffix": False},
    {"depth": 4, "width": 3, "nodes": 5, "batch_size": 4},
    {"tree": [[0], [1], [0, 0], [0, 1], [0, 0, 0]]},
    SAMPLED,
]
TIE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    setup = Setup(args.target, args.drafter, EngineConfig(device="cpu"))
    runner, rows = Runner(setup), read_prompts(args.prompts, args.limit)

    def decode(settings: dict) -> list:
        options = DecodingConfig.parse(settings)
        return list(runner.run(setup.requests(rows, options), options))

    greedy, sampled = (decode({"nodes": 0} | sampling) for sampling in ({}, SAMPLED))
    faults = 0
    for settings in SETTINGS:
        pairs = zip(decode(settings), sampled if settings is SAMPLED else greedy, strict=True)
        identical = sum(drafted.tokens == plain.tokens for drafted, plain in pairs)
        faults += len(rows) - identical
        print(f"{identical}/{len(rows)} equal plain decoding: {json.dumps(settings)}", flush=True)

    # If each token is transformers' best after the ones before it, its greedy text is the same.
    model = AutoModelForCausalLM.from_pretrained(
        args.target, dtype=torch.float32, use_kernels=False
    )
    gaps = []
    for request in greedy:
        with torch.no_grad():
            logits = model(torch.tensor([request.tokens[:-1]])).logits[0]
        logits = logits[request.prompt_length - 1 :]
        ours = logits.gather(1, torch.tensor(request.new_tokens)[:, None])[:, 0]
        gaps.append(float((logits.amax(1) - ours).max()))
    ties = sum(0 < gap < TIE for gap in gaps)
    print(f"{gaps.count(0)}/{len(rows)} equal transformers in fp32; {ties} differ only at a tie")
    sys.exit(1 if faults or max(gaps) >= TIE else 0)


if __name__ == "__main__":
    main()
