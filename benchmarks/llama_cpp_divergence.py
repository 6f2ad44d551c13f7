"""How far our logits and llama.cpp's are from those of a GGUF file's values. Needs `make peers`.

The reference is transformers' reading of the file, widened to fp32. All three are run along our
greedy answers, and the KL divergence from the reference is averaged over the answers' tokens.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import llama_cpp
import torch
from rounding import log_probs
from torch import Tensor
from transformers import AutoModelForCausalLM

from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup


def peer_log_probs(model: llama_cpp.Llama, answered: Request) -> Tensor:
    tokens = answered.tokens[:-1]
    model.reset()
    model.eval(tokens)
    return torch.from_numpy(model.scores[answered.prompt_length - 1 : len(tokens)]).log_softmax(-1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    runner = Runner(Setup(args.gguf, None, EngineConfig(device="cpu")))
    options = DecodingConfig(batch_size=16)
    requests = runner.setup.requests(read_prompts(args.prompts, args.limit), options)
    runner.decode(requests, options, drafting=False)
    threads = torch.get_num_threads()
    peer = llama_cpp.Llama(
        str(args.gguf),
        n_ctx=max(len(request.tokens) for request in requests),
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=True,
        verbose=False,
    )
    reference = AutoModelForCausalLM.from_pretrained(
        args.gguf.parent, gguf_file=args.gguf.name, dtype=torch.float32, use_kernels=False
    )

    sums = defaultdict[str, Counter[str]](Counter)
    for request in requests:
        logits = reference(torch.tensor([request.tokens[:-1]])).logits
        exact = logits[0, request.prompt_length - 1 :].log_softmax(-1)
        results = {
            "foredraft": log_probs(runner.target, request),
            "llama.cpp": peer_log_probs(peer, request),
        }
        for name, near in results.items():
            agreeing = exact.argmax(-1) == near.argmax(-1)
            sums[name].update(tokens=len(exact), agreeing=int(agreeing.sum()))
            sums[name]["divergence"] += float((exact.exp() * (exact - near)).sum())
    for name, total in sums.items():
        agreement, divergence = (total[key] / total["tokens"] for key in ("agreeing", "divergence"))
        print(
            f"{name}: KL divergence {divergence:.5f} nats a token, "
            f"top-1 agreement {agreement:.1%}, over {total['tokens']} tokens"
        )


if __name__ == "__main__":
    main()
