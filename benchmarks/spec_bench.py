"""Acceptance length and speed-up in each of Spec-Bench's categories, with and without the suffix
automaton. The sample is evenly spaced within each category, and uses the first turns.
"""

import argparse
from collections import Counter, defaultdict

from foredraft.data.readers.prompts import read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

SETTINGS = {"plain": {"nodes": 0}, "alone": {"suffix": False}, "merged": {}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--each", type=int, default=5, help="prompts from each category")
    args = parser.parse_args()

    # A runner learns what drafting is worth, so each setting has its own.
    runners = {name: Runner(Setup(args.target, args.drafter, EngineConfig())) for name in SETTINGS}
    categories = defaultdict(list)
    for row in read_prompts(args.prompts, None):
        categories[row.category].append(row)

    def report(category: str, counts: Counter[tuple[str, str]]) -> None:
        rates = {name: counts[name, "tokens"] / counts[name, "seconds"] for name in SETTINGS}
        cells = [f"{counts[name, 'tokens'] / counts[name, 'passes']:.2f}" for name in drafted]
        cells += [f"{rates[name] / rates['plain']:.2f}" for name in drafted]
        identical = f"{counts['all', 'identical']}/{counts['all', 'prompts']}"
        print(category, *cells, identical, sep=", ", flush=True)

    drafted, total = ("alone", "merged"), Counter[tuple[str, str]]()
    print("category, acceptance alone, merged, speed-up alone, merged, identical")
    for category, rows in categories.items():
        counts = Counter[tuple[str, str]]()
        for index, row in enumerate(rows[:: max(1, len(rows) // args.each)][: args.each]):
            texts = set()
            for name in sorted(SETTINGS, reverse=index % 2 == 1):
                runner, options = runners[name], DecodingConfig(**SETTINGS[name])
                (done,) = runner.run(runner.setup.requests([row], options), options)
                counts[name, "tokens"] += len(done.new_tokens) - 1
                counts[name, "passes"] += len(done.passes)
                counts[name, "seconds"] += done.decode_seconds
                texts.add(tuple(done.tokens))
            counts.update({("all", "prompts"): 1, ("all", "identical"): len(texts) == 1})
        report(category, counts)
        total += counts
    report("all", total)


if __name__ == "__main__":
    main()
