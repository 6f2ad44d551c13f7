"""Speed beside llama.cpp, prompt by prompt in one run. Needs `make peers`.

Every decoder gets the same prompt tokens and threads. Decoding rates leave out prefill and the
first token. llama.cpp is driven through its C API with a bare argmax, so that it pays nothing for
the Python wrapper's sampling, and its faster attention setting is the peer.
"""

import argparse
import json
import tempfile
import time
from collections import Counter, defaultdict

import llama_cpp
import numpy as np
import torch

from foredraft.data.prompts import as_rows, read_prompts
from foredraft.data.rows import Example
from foredraft.engine.options import Decoding
from foredraft.engine.runner import Runner
from foredraft.engine.setup import Loading, Setup

PAUSE = 0.05  # lets one engine's spinning threads sleep before the next engine is timed


def run_llama_cpp(model: llama_cpp.Llama, prompt: list[int], count: int) -> tuple[float, float]:
    """Seconds of prefill, and of decoding."""

    def best() -> int:
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    model.reset()
    start = time.perf_counter()
    model.eval(prompt)
    token, first = best(), time.perf_counter()
    for _ in range(count - 1):
        model.eval([token])
        token = best()
    return first - start, time.perf_counter() - first


def load_peers(gguf: str, q8: bool, context: int, threads: int) -> dict[str, llama_cpp.Llama]:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as rounded:
        if q8:
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
            assert not llama_cpp.llama_model_quantize(
                gguf.encode(), rounded.name.encode(), settings
            )
        given = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads}
        return {
            name: llama_cpp.Llama(
                rounded.name if q8 else gguf, flash_attn=on, verbose=False, **given
            )
            for name, on in (("llama.cpp", False), ("llama.cpp, flash attention", True))
        }


def after_a_chat(
    setup: Setup, rows: list[Example], others: list[Example], size: int
) -> list[Example]:
    """Each prompt as the last turn of a chat of about `size` tokens, made of unrelated texts."""
    texts, chats = iter(others), []
    for row in rows:
        turns, tokens = list[dict[str, str]](), 0
        while tokens < size - 100:
            for role in ("user", "assistant"):
                turns.append({"role": role, "content": next(texts).messages[-1]["content"][:300]})
                tokens += len(setup.chat.tokenize(turns[-1]["content"], special=False)) + 5
        chats.append([*turns, *row.messages])
    return as_rows(chats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("gguf", help="the same model at F16")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--quantize", help="ours. With all, llama.cpp runs at Q8_0")
    parser.add_argument("--temperature", type=float, help="also time our two decoders at this")
    parser.add_argument("--context", type=int, help="tokens of earlier turns before each prompt")
    parser.add_argument("--filler", help="a prompt file that those turns come from")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    given = {"quantize": args.quantize} if args.quantize else {}
    # A runner learns what drafting is worth, so each temperature has its own.
    runners = {
        temperature: Runner(Setup(args.target, args.drafter, Loading(device="cpu", **given)))
        for temperature in {0.0, args.temperature or 0.0}
    }
    setup, rows = runners[0.0].setup, read_prompts(args.prompts, args.limit)
    if args.context:
        rows = after_a_chat(setup, rows, read_prompts(args.filler, 200 * len(rows)), args.context)
    modes = {"": 0.0} | ({", sampled": args.temperature} if args.temperature else {})
    ours = {
        name + mode: Decoding(temperature=temperature, **size)
        for mode, temperature in modes.items()
        for name, size in (("plain", {"nodes": 0}), ("drafted", {}))
    }
    context = max(request.limit for request in setup.requests(rows, ours["plain"]))
    peers = load_peers(args.gguf, args.quantize == "all", context, args.threads)

    counts: Counter[str] = Counter()
    prefill, decoding = defaultdict[str, float](float), defaultdict[str, float](float)
    for index, row in enumerate(rows):
        done = {}
        for name in sorted(ours, reverse=index % 2 == 0):
            time.sleep(PAUSE)
            options = ours[name].model_copy(update={"seed": index})
            (done[name],) = runners[options.temperature].run(
                setup.requests([row], options), options
            )
            assert not done[name].cached
            counts[name] += len(done[name].new_tokens) - 1
            counts[f"{name} passes"] += len(done[name].passes)
            prefill[name] += done[name].first_token_seconds
            decoding[name] += done[name].decode_seconds
        for mode in modes:
            counts[f"identical{mode}"] += (
                done[f"plain{mode}"].tokens == done[f"drafted{mode}"].tokens
            )
        plain = done["plain"]
        counts["prompt"] += plain.prompt_length
        for name, model in peers.items():
            time.sleep(PAUSE)
            seconds = run_llama_cpp(
                model, plain.tokens[: plain.prompt_length], len(plain.new_tokens)
            )
            counts[name] += len(plain.new_tokens) - 1
            prefill[name] += seconds[0]
            decoding[name] += seconds[1]

    rates = {name: counts[name] / seconds for name, seconds in decoding.items()}
    peer, peer_prefill = max(rates[name] for name in peers), min(prefill[name] for name in peers)
    report = {"prompts": len(rows), "tokens_per_second": rates}
    report["prefill_tokens_per_second"] = {k: counts["prompt"] / v for k, v in prefill.items()}
    for name in ("plain", "drafted"):
        report[f"{name} against llama.cpp"] = rates[name] / peer
        report[f"{name} prefill against llama.cpp"] = peer_prefill / prefill[name]
    for mode in modes:
        drafted = f"drafted{mode}"
        report[f"{drafted} against plain"] = rates[drafted] / rates[f"plain{mode}"]
        report[f"acceptance length{mode}"] = counts[drafted] / counts[f"{drafted} passes"]
        report[f"identical{mode}"] = counts[f"identical{mode}"]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
