"""Plain greedy decoding on each tier beside `transformers.generate`, prompt by prompt in one run.

Every rate includes prefill. transformers runs in fp32 and in the checkpoint's own precision, and
the faster of the two is the peer.
"""

import argparse
import json
import time
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

from foredraft import Engine
from foredraft.data.readers.prompts import encode_prompt, read_prompts
from foredraft.engine.setup import EngineConfig, Setup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--tiers", nargs="+", default=["hf_paged", "hf_sequential"])
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()

    chat, count = Setup(args.target, None, EngineConfig()).chat, args.max_new_tokens
    prompts = [
        encode_prompt(row, chat, {}).tokens for row in read_prompts(args.prompts, args.limit)
    ]

    def ours(tier: str):
        engine = Engine.load(args.target, tier=tier, device="cpu")
        return lambda prompt, count: engine.generate(prompt, max_new_tokens=count).token_ids

    def theirs(dtype: str):
        model = AutoModelForCausalLM.from_pretrained(args.target, dtype=dtype, use_kernels=False)

        def generate(prompt: list[int], count: int) -> list[int]:
            ids, settings = torch.tensor([prompt]), {"max_new_tokens": count, "do_sample": False}
            out = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
            return out[0, len(prompt) :].tolist()

        return generate

    peers = {f"transformers, {dtype}": theirs(dtype) for dtype in ("float32", "auto")}
    decoders = peers | {tier: ours(tier) for tier in args.tiers}
    tokens, seconds, identical = Counter(), Counter(), Counter()
    for decode in decoders.values():
        decode(prompts[0][:4], 4)
    for prompt in prompts:
        answers = {}
        for name, decode in decoders.items():
            start = time.perf_counter()
            answers[name] = decode(prompt, count)
            seconds[name] += time.perf_counter() - start
            tokens[name] += len(answers[name])
            identical[name] += answers[name] == answers["transformers, float32"]

    rates = {name: tokens[name] / seconds[name] for name in decoders}
    peer = max(rates[name] for name in peers)
    report = {
        "tokens_per_second": rates,
        "vs_transformers": {tier: rates[tier] / peer for tier in args.tiers},
        "prompts": len(prompts),
        "identical_to_float32": identical,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
