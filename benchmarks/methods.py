"""Acceptance length and speed-up of several drafters, prompt by prompt in one run.

A drafter named `random` is an untrained EAGLE-3. The `replace` setting is the merge that other
engines make: a long match of the suffix automaton takes the place of the whole draft.

With --train, a drafter that is named after a method is first trained with those options, so that
methods stand side by side on one feature set and one budget:

    methods.py MODEL dflash:chain,tree dflash2:chain,tree --prompts FILE --out FOLDER \\
        --train '{"data": "FEATURES", "steps": 500, "draft_vocab_size": 4096}'

Acceptance lengths of the fixed trees are counts, so they need no quiet machine.
"""

import argparse
import json
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from foredraft import train_drafter
from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.engine.spec.proposer import TreePolicy
from foredraft.methods.registry import METHOD_CONFIGS

NODES, LONG_MATCH = 8, 4
SETTINGS = {
    "default": {},
    "chain": {"nodes": NODES, "width": 1, "suffix": False},
    "tree": {"nodes": NODES, "suffix": False},
    "merged": {"nodes": NODES},
    "replace": {"nodes": NODES},
}


class Replacing(TreePolicy):
    def __init__(self, policy) -> None:
        self._policy = policy

    def choose(self, pool):
        (guess,), branch = pool.roots, []
        if (pool._suggestion(guess) or (0, 0))[1] < LONG_MATCH:
            pool._lookup = None
            return self._policy.choose(pool)
        while len(branch) < NODES and (guess := pool.lookup_child(guess)):
            branch.append(guess)
        return branch


def load(name: str, args: argparse.Namespace) -> Runner:
    """The target with this drafter, which is trained first if it names a method."""
    if args.train and name in METHOD_CONFIGS:
        result = train_drafter(args.target, args.out / name, method=name, **args.train)
        held_out = f"{result.acceptance_length:.3f} for a chain of {result.depth}"
        print(f"{name}: {result.steps} steps, held-out acceptance length {held_out}", flush=True)
        return Runner(Setup(args.target, result.folder, EngineConfig()))
    if name != "random":
        return Runner(Setup(args.target, name, EngineConfig()))
    with tempfile.TemporaryDirectory() as folder:
        train_drafter(args.target, folder, steps=1, limit=2, learning_rate=1e-12)
        return Runner(Setup(args.target, folder, EngineConfig()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("runs", nargs="+", metavar="DRAFTER:SETTING,...", help=", ".join(SETTINGS))
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--train", type=json.loads, help="train_drafter's keywords, as JSON")
    parser.add_argument("--out", type=Path, default=Path("out/methods"), help="for --train")
    args = parser.parse_args()

    rows, runs = read_prompts(args.prompts, args.limit), {}
    for drafter, _, settings in (run.rpartition(":") for run in args.runs):
        runner = load(drafter, args)
        runs |= {(drafter, name): (runner, SETTINGS[name]) for name in settings.split(",")}
    runs = {("none", "plain"): (runner, {"nodes": 0})} | runs

    tokens, passes, seconds, whole, identical = (Counter() for _ in range(5))
    for index, row in enumerate(rows):
        texts = {}
        for key in sorted(runs, reverse=index % 2 == 1):
            runner, options = runs[key][0], DecodingConfig(**runs[key][1])
            (request,) = runner.setup.requests([row], options)
            with closing(runner.new_core(options)) as core:
                if key[1] == "replace":
                    core.executor.proposer.policy = Replacing(core.executor.proposer.policy)
                core.add_request(request)
                while not request.finish_reason:
                    core.step()
            tokens[key] += len(request.new_tokens) - 1
            passes[key] += len(request.passes)
            seconds[key] += request.decode_seconds
            whole[key] += request.decode_seconds + request.first_token_seconds
            texts[key] = request.tokens
        identical.update(key for key in runs if texts[key] == texts["none", "plain"])

    plain = tokens["none", "plain"] / seconds["none", "plain"]
    print(f"Plain decoding: {plain:.1f} tokens/s")
    print("drafter, setting, acceptance, speed-up, with prefill, identical")
    for key in runs:
        figures = tokens[key] / passes[key], tokens[key] / seconds[key] / plain
        figures += (whole["none", "plain"] / whole[key],)
        print(*key, *(f"{x:.3f}" for x in figures), f"{identical[key]}/{len(rows)}", sep=", ")


if __name__ == "__main__":
    main()
