"""Throughput of the server by concurrency, with a drafter and without, beside transformers.

Each client sends its next prompt when its last is answered. Rates count whole requests over the
wall clock, so prefill and HTTP are in them. The two servers take turns on the same prompts.
"""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft.data.readers.prompts import read_prompts

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import served

NEW_TOKENS = 128


def run_server(url: str, prompts: list[str], clients: int) -> tuple[list[str], int, float]:
    def ask(prompt: str) -> dict:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()

    with httpx.Client(base_url=url, timeout=600) as client, ThreadPoolExecutor(clients) as pool:
        start, replies = time.perf_counter(), list(pool.map(ask, prompts))
        seconds = time.perf_counter() - start
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    return texts, sum(reply["usage"]["completion_tokens"] for reply in replies), seconds


@torch.no_grad()
def run_transformers(target: str, dtype: torch.dtype, prompts: list[str]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(target, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(target, dtype=dtype, use_kernels=False)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    settings = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs, start = tokenizer.apply_chat_template(chats, **settings), time.perf_counter()
    new = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    seconds, ended = (
        time.perf_counter() - start,
        new[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id,
    )
    return int((ended.cumsum(1) <= ended).sum()) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--peer", nargs="*", default=["float32"], help="transformers' precisions")
    args = parser.parse_args()

    prompts = [row.prompt for row in read_prompts(args.prompts)]
    # No prompt may find an earlier copy of itself in the cache.
    numbered = (f"{n}. {prompts[n % len(prompts)]}" for n in range(10**6))
    with (
        served.running(args.target) as plain,
        served.running(args.target, "--drafter", args.drafter) as drafted,
    ):
        for server in (plain, drafted):
            run_server(server.url, ["Hello"], 1)
        for clients in args.clients:
            tokens, seconds, identical = Counter(), Counter(), True
            for turn in range(max(2, 12 // clients)):
                batch = [next(numbered) for _ in range(2 * clients if clients < 32 else 48)]
                texts = []
                for server in (plain, drafted)[:: -1 if turn % 2 else 1]:
                    answers, count, elapsed = run_server(server.url, batch, clients)
                    tokens[server.url] += count
                    seconds[server.url] += elapsed
                    texts.append(answers)
                identical &= texts[0] == texts[1]
            base, rate = (tokens[each.url] / seconds[each.url] for each in (plain, drafted))
            figures = f"plain {base:.0f}, drafted {rate:.0f} tokens/s ({rate / base:.3f}x)"
            print(f"{clients} clients: {figures}, identical: {identical}", flush=True)
    for name in args.peer:
        peer = run_transformers(args.target, getattr(torch, name), batch[:clients])
        print(f"transformers, {name}, batch {clients}: {peer:.0f} tokens/s ({rate / peer:.2f}x)")


if __name__ == "__main__":
    main()
