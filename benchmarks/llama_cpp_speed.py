"""Decoding speed beside llama.cpp, prompt by prompt in one run. Needs `make peers`.

All three decoders get the same prompt tokens and threads, and decode greedily. Rates leave out
prefill and the first token. llama.cpp is driven through its C API with a bare argmax, so that it
pays nothing for the Python wrapper's sampling, and its faster attention setting is the peer.
"""

import argparse
import json
import time
from collections import Counter

import llama_cpp
import numpy as np
import torch

from foredraft.data.prompts import read_prompts
from foredraft.engine.options import Decoding
from foredraft.engine.runner import Runner
from foredraft.engine.setup import Loading, Setup

PAUSE = 0.05  # lets one engine's spinning threads sleep before the next engine is timed


def run_llama_cpp(model: llama_cpp.Llama, prompt: list[int], count: int) -> tuple[int, float]:
    def best() -> int:
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    model.reset()
    model.eval(prompt)
    token, start = best(), time.perf_counter()
    for _ in range(count - 1):
        model.eval([token])
        token = best()
    return count - 1, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("gguf", help="the same model at F16")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    setup = Setup(args.target, args.drafter, Loading(device="cpu"))
    runner, rows = Runner(setup), read_prompts(args.prompts, args.limit)
    ours = {"plain": Decoding(nodes=0), "drafted": Decoding()}
    context = max(request.limit for request in setup.requests(rows, ours["plain"]))
    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    peers = {
        name: llama_cpp.Llama(args.gguf, n_ctx=context, flash_attn=flash, verbose=False, **threads)
        for name, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True))
    }

    tokens: Counter[str] = Counter()
    seconds: dict[str, float] = dict.fromkeys([*ours, *peers], 0.0)
    identical = 0
    for index, row in enumerate(rows):
        done = {}
        for name in sorted(ours, reverse=index % 2 == 0):
            time.sleep(PAUSE)
            (done[name],) = runner.run(setup.requests([row], ours[name]), ours[name])
            tokens[name] += len(done[name].new_tokens) - 1
            seconds[name] += done[name].decode_seconds
        plain = done["plain"]
        identical += plain.tokens == done["drafted"].tokens
        for name, model in peers.items():
            time.sleep(PAUSE)
            prompt = plain.tokens[: plain.prompt_length]
            count, elapsed = run_llama_cpp(model, prompt, len(plain.new_tokens))
            tokens[name] += count
            seconds[name] += elapsed

    rates = {name: tokens[name] / seconds[name] for name in seconds}
    peer = max(rates[name] for name in peers)
    report = {
        "tokens_per_second": rates,
        "plain_vs_llama_cpp": rates["plain"] / peer,
        "drafted_vs_llama_cpp": rates["drafted"] / peer,
        "drafted_vs_plain": rates["drafted"] / rates["plain"],
        "prompts": len(rows),
        "identical": identical,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
