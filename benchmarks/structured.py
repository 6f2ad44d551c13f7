"""Structured output and predictions: whether the answers are right, and what drafts gain."""

import argparse
import gc
import json
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import httpx
import jsonschema
from structured_cases import CASES

from foredraft.data.readers.prompts import as_examples, read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import served

MAX_TOKENS = 160
NO_DRAFTS = "grammar, no drafts"
NO_GRAMMAR = "no grammar, no drafts"


def check(args: argparse.Namespace) -> bool:
    """Over HTTP, greedy and sampled: each answer validates, and needs no drafter to be the same."""

    def answers(*flags: str) -> list[dict]:
        with served.running(args.target, *flags) as server, httpx.Client(timeout=600) as http:
            found = []
            for seed, (prompt, schema) in enumerate(CASES * 2):
                body = {
                    "messages": [{"role": "user", "content": prompt}],
                    "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
                    "max_tokens": MAX_TOKENS,
                    "temperature": 0.8 * (seed >= len(CASES)),
                    "seed": seed,
                }
                reply = http.post(f"{server.url}/v1/chat/completions", json=body)
                found += reply.raise_for_status().json()["choices"]
            return found

    drafted = answers("--drafter", args.drafter)
    seen = Counter()
    for (_, schema), ours, plain in zip(CASES * 2, drafted, answers("--nodes", "0"), strict=True):
        seen["equal" if ours == plain else "DIFFERENT"] += 1
        if ours["finish_reason"] == "stop":
            validator = jsonschema.Draft202012Validator(schema)
            is_valid = validator.is_valid(json.loads(ours["message"]["content"]))
            seen["ended, valid" if is_valid else "INVALID"] += 1
        else:
            seen["cut short"] += 1
    print(dict(seen))
    return not any(kind.isupper() for kind in seen)


def run(runner: Runner, prompt, **options):
    """A finished request, and the seconds from its prompt's text to its last token."""
    start = time.perf_counter()
    config = DecodingConfig(**{"max_new_tokens": MAX_TOKENS, **options})
    (request,) = runner.run(runner.setup.requests(as_examples([prompt]), config), config)
    return request, time.perf_counter() - start


def speed(args: argparse.Namespace) -> bool:
    """Each request is decoded every way in turn, so all ways meet the same noise."""
    drafted, plain = (
        Runner(Setup(args.target, each, EngineConfig())) for each in (args.drafter, None)
    )
    for runner in (drafted, plain):  # the tokenizer for grammars, and the timing of passes
        run(runner, "Say hello.", json_schema={"type": "string"}, max_new_tokens=32)
    gc.freeze()  # as the server does
    totals: dict[str, Counter] = defaultdict(Counter)
    is_identical = True
    for prompt, schema in CASES * args.rounds:
        base = run(plain, prompt, json_schema=schema, nodes=0)
        length = base[0].num_new_tokens
        ways = {
            NO_DRAFTS: base,
            NO_GRAMMAR: run(plain, prompt, max_new_tokens=length, ignore_eos=True),
            "grammar, no drafter": run(plain, prompt, json_schema=schema),
            "grammar and drafter": run(drafted, prompt, json_schema=schema),
        }
        for way, (request, seconds) in ways.items():
            is_identical &= way == NO_GRAMMAR or request.tokens == base[0].tokens
            totals[way].update(
                tokens=length - 1,
                passes=len(request.passes),
                decode=request.decode_seconds,
                whole=seconds,
            )
    for way, total in totals.items():
        print(
            f"{way:22} {total['tokens'] / total['decode']:6.1f} tokens/s, "
            f"{totals[NO_DRAFTS]['decode'] / total['decode']:.3f}x in decoding, "
            f"{totals[NO_DRAFTS]['whole'] / total['whole']:.3f}x with prefill and compiling, "
            f"acceptance length {total['tokens'] / total['passes']:.2f}"
        )
    print(f"{totals[NO_DRAFTS]['tokens']} tokens each way; identical: {is_identical}")
    return is_identical


def prediction(args: argparse.Namespace) -> bool:
    """The prediction is the true answer with a tenth of its tokens replaced."""
    rng = random.Random(0)
    is_identical = True
    runners = {
        name: Runner(Setup(args.target, name, EngineConfig())) for name in (None, args.drafter)
    }
    chat = runners[None].setup.chat
    totals: dict[tuple, Counter] = defaultdict(Counter)
    for example in read_prompts(args.prompts, args.limit):
        base, _ = run(runners[None], example.prompt)
        answer = base.text_tokens
        num_wrong = len(answer) // 10
        start = rng.randrange(len(answer) - num_wrong)
        edits = {
            "scattered": rng.sample(range(len(answer)), num_wrong),
            "in one place": range(start, start + num_wrong),
        }
        for kind, places in edits.items():
            tokens = list(answer)
            for place in places:
                tokens[place] = rng.randrange(1000, chat.vocabulary)
            for name, runner in runners.items():
                request, _ = run(runner, example.prompt, prediction=chat.decode(tokens))
                is_identical &= request.tokens == base.tokens
                accepted, rejected = request.prediction_counts()
                totals[kind, name].update(
                    passes=len(request.passes),
                    plain_passes=len(base.passes),
                    seconds=request.decode_seconds,
                    plain_seconds=base.decode_seconds,
                    accepted=accepted,
                    predicted=accepted + rejected,
                )
    for (kind, name), total in totals.items():
        print(
            f"{kind}, {'with' if name else 'no'} drafter: {total['passes']} of "
            f"{total['plain_passes']} passes ({total['passes'] / total['plain_passes']:.2f}), "
            f"{total['plain_seconds'] / total['seconds']:.2f}x, "
            f"{total['accepted'] / total['predicted']:.0%} of the prediction accepted"
        )
    print(f"identical: {is_identical}")
    return is_identical


def main() -> None:
    parts = {part.__name__: part for part in (check, speed, prediction)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--rounds", type=int, default=1, help="for speed")
    parser.add_argument("--prompts", help="for prediction")
    parser.add_argument("--limit", type=int, default=10, help="of those")
    args = parser.parse_args()
    if args.part == "prediction" and not args.prompts:
        parser.error("prediction needs --prompts")
    sys.exit(not parts[args.part](args))


if __name__ == "__main__":
    main()
