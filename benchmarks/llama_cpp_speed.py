"""Speed beside llama.cpp, prompt by prompt in one run. Needs `make peers`.

Every decoder gets the same prompt tokens and threads. Decoding rates leave out prefill and the
first token. llama.cpp is driven through its C API with a bare argmax, so that it pays nothing for
the Python wrapper's sampling, and its faster attention setting is the peer.

With --md, llama.cpp's own speculative decoding takes its turn too, at its default draft settings.
With --context, every prompt follows the same long chat, whose KV cache each decoder keeps.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
import torch

from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import as_examples, read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.core import EngineCore
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

PAUSE = 0.05  # lets one engine's spinning threads sleep before the next engine is timed
ATTENTION = {"plain": "llama.cpp", "flash": "llama.cpp, flash attention"}
OWN_DRAFTING = "llama.cpp -md"


class Contestant(NamedTuple):
    """One of our decoders."""

    runner: Runner
    options: DecodingConfig
    plain: str | None = None  # for a drafted one: the plain one whose tokens it must give


def run_ours(core: EngineCore, request: Request) -> Request:
    core.add_request(request)
    while not request.finish_reason:
        core.step()
    return request


def run_llama_cpp(model: llama_cpp.Llama, like: Request) -> tuple[float, float]:
    """Seconds of prefill and of decoding, with the prompt, cached prefix and length of `like`."""

    def best() -> int:
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    model.n_tokens = like.num_cached_tokens  # `eval` drops the rest of its KV cache
    start = time.perf_counter()
    model.eval(like.tokens[like.num_cached_tokens : like.prompt_length])
    token, first = best(), time.perf_counter()
    for _ in range(len(like.new_tokens) - 1):
        model.eval([token])
        token = best()
    return first - start, time.perf_counter() - first


def run_speculative_simple(
    args: argparse.Namespace, setup: Setup, like: Request
) -> tuple[int, float]:
    """The tokens and the seconds of decoding that llama.cpp's example program reports."""
    program, drafter = args.md
    prompt = setup.source.tokenizer.decode(like.tokens[: like.prompt_length])
    command = [program, "-m", args.gguf or args.target, "-md", drafter]
    command += ["--spec-type", "draft-simple", "--temp", "0", "--top-k", "1"]
    command += ["-fa", "on" if args.attention == ["flash"] else "off", "-c", "2048"]
    command += ["-t", str(args.threads), "-td", str(args.threads), "-lv", "3"]
    command += ["-n", str(len(like.new_tokens) - 1), "--no-escape", "-p", prompt]
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")
    (encoded, _), (decoded, seconds) = re.findall(r"..coded +(\d+) tokens in +([\d.]+)", log)
    assert int(encoded) == like.prompt_length, "llama.cpp read the prompt as other tokens"
    return int(decoded), float(seconds)


def load_peers(args: argparse.Namespace, context: int) -> dict[str, llama_cpp.Llama]:
    gguf = args.gguf or args.target
    with tempfile.NamedTemporaryFile(suffix=".gguf") as rounded:
        if args.q8:
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
            assert not llama_cpp.llama_model_quantize(
                gguf.encode(), rounded.name.encode(), settings
            )
            gguf = rounded.name
        given = {"n_ctx": context, "n_threads": args.threads, "n_threads_batch": args.threads}
        return {
            ATTENTION[kind]: llama_cpp.Llama(
                gguf, flash_attn=kind == "flash", verbose=False, **given
            )
            for kind in args.attention
        }


def load_ours(args: argparse.Namespace) -> dict[str, Contestant]:
    ours = {}

    def add(name: str, drafter: str, quantize: Any, plain: str, **sampling: Any) -> None:
        # A runner learns what drafting is worth, so each has its own.
        runner = Runner(Setup(args.target, drafter, EngineConfig(device="cpu", quantize=quantize)))
        ours[name] = Contestant(runner, DecodingConfig(**sampling), plain)
        ours.setdefault(plain, Contestant(runner, DecodingConfig(nodes=0, **sampling)))

    usual = "all" if args.q8 else "auto"
    for drafter in args.drafter:
        name = "drafted" if len(args.drafter) == 1 else f"drafted by {drafter}"
        add(name, drafter, usual, "plain")
        if args.gguf and not args.q8:
            add(f"{name} in 8 bits", drafter, "drafter", "plain")
        if args.temperature:
            add(f"{name}, sampled", drafter, usual, "plain, sampled", temperature=args.temperature)
    return ours


def after_a_chat(
    setup: Setup, rows: list[Example], others: list[Example], size: int
) -> list[Example]:
    """Each prompt as the last turn of one chat of about `size` tokens, made of unrelated texts."""
    texts = iter(others)
    turns: list[dict[str, str]] = []
    tokens = 0
    while tokens < size - 100:
        for role in ("user", "assistant"):
            turns.append({"role": role, "content": next(texts).messages[-1]["content"][:300]})
            tokens += len(setup.chat.tokenize(turns[-1]["content"], special=False)) + 5
    return as_examples([[*turns, *row.messages] for row in rows])


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("gguf", nargs="?", help="the same model at F16, unless it is a GGUF file")
    parser.add_argument("--drafter", required=True, action="append")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--q8", action="store_true", help="--quantize all, against Q8_0")
    parser.add_argument("--temperature", type=float, help="also time plain and drafted at this")
    parser.add_argument(
        "--md", nargs=2, metavar=("PROGRAM", "GGUF"), help="llama-speculative-simple, and a drafter"
    )
    parser.add_argument("--context", type=int, help="tokens of earlier turns before each prompt")
    parser.add_argument("--filler", help="a prompt file that those turns come from")
    parser.add_argument(
        "--attention", nargs="+", choices=ATTENTION, default=list(ATTENTION), help="llama.cpp's"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.set_num_threads(args.threads)
    ours = load_ours(args)
    drafted = {name: each.plain for name, each in ours.items() if each.plain}
    setup, rows = ours["plain"].runner.setup, read_prompts(args.prompts, args.limit)
    if args.context:
        others = read_prompts(args.filler, args.context // 10)
        rows = after_a_chat(setup, rows, others, args.context)
    context = max(request.max_length for request in setup.requests(rows, DecodingConfig()))
    peers = load_peers(args, context)
    cores = {
        name: each.runner.new_local_core(each.options, max_cached_prefixes=1 if args.context else 0)
        for name, each in ours.items()
    }

    counts: Counter[str] = Counter()
    prefill, decoding = defaultdict[str, float](float), defaultdict[str, float](float)
    for index, row in enumerate(rows):
        done = {}
        for name in sorted(ours, reverse=index % 2 == 0):
            time.sleep(PAUSE)
            options = ours[name].options.model_copy(update={"seed": index})
            done[name] = run_ours(cores[name], *setup.requests([row], options))
            assert args.context or not done[name].num_cached_tokens
            counts[name] += len(done[name].new_tokens) - 1
            counts[f"{name} passes"] += len(done[name].passes)
            prefill[name] += done[name].first_token_seconds
            decoding[name] += done[name].decode_seconds
        for name, plain in drafted.items():
            counts[f"{name} identical"] += done[name].tokens == done[plain].tokens
        counts["prompt"] += done["plain"].prompt_length - done["plain"].num_cached_tokens
        for name, model in peers.items():
            time.sleep(PAUSE)
            seconds = run_llama_cpp(model, done["plain"])
            counts[name] += len(done["plain"].new_tokens) - 1
            prefill[name] += seconds[0]
            decoding[name] += seconds[1]
        if args.md:
            num_tokens, spent = run_speculative_simple(args, setup, done["plain"])
            counts[OWN_DRAFTING] += num_tokens
            decoding[OWN_DRAFTING] += spent
        so_far = [f"{name} {counts[name] / spent:.1f}" for name, spent in decoding.items() if spent]
        print(f"{index + 1} of {len(rows)}:", "; ".join(so_far), file=sys.stderr)

    rates = {name: counts[name] / seconds for name, seconds in decoding.items()}
    peer, peer_prefill = max(rates[name] for name in peers), min(prefill[name] for name in peers)
    report: dict[str, Any] = {"prompts": len(rows), "prompt tokens": counts["prompt"]}
    for name, rate in rates.items():
        report[name] = {"tokens/s": rate, "against llama.cpp": rate / peer}
    for name, seconds in prefill.items():
        report[name] |= {
            "prefill tokens/s": counts["prompt"] / seconds,
            "prefill against llama.cpp": peer_prefill / seconds,
        }
    for name, plain in drafted.items():
        report[name] |= {
            "against plain": rates[name] / rates[plain],
            "acceptance length": counts[name] / counts[f"{name} passes"],
            "identical": counts[f"{name} identical"],
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
