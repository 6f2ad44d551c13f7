"""The server's loop under load, with a drafter and without, in alternating slices of time.

It is concurrency.py without HTTP. With short slices and one copy of the weights, both sides meet
the same noise.
"""

import argparse
import gc
import time
from collections import deque

from foredraft.data.readers.prompts import as_examples, read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

SLICE = 0.25  # seconds


class Side:
    def __init__(self, runner: Runner, drafting: bool) -> None:
        self.runner, self.options = runner, DecodingConfig(batch_size=32)
        self.core = runner.new_core(self.options, drafting)

    def start(self, prompts: list[str]) -> None:
        self.requests = self.runner.setup.requests(as_examples(prompts), self.options)
        self.unsent, self.seconds = deque(self.requests), 0.0

    @property
    def done(self) -> float:
        return sum(len(request.from_draft) for request in self.requests)

    @property
    def busy(self) -> bool:
        return bool(self.unsent or self.core.stats.num_unfinished)

    def run(self, clients: int) -> None:
        start, core = time.perf_counter(), self.core
        while self.busy and time.perf_counter() - start < SLICE:
            while self.unsent and core.stats.num_unfinished < clients:
                core.add_request(self.unsent.popleft())
            core.step()
        self.seconds += time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    args = parser.parse_args()

    prompts = [row.prompt for row in read_prompts(args.prompts)]
    numbered = (f"{n}. {prompts[n % len(prompts)]}" for n in range(10**6))
    runner = Runner(Setup(args.target, args.drafter, EngineConfig()))
    # The cache's growth and first use would be charged to whichever side came to it first.
    runner.limit_kv_cache(40_000 * runner.kv_manager.token_bytes)
    for pages in (cache.pages(()) for cache in runner.target.caches):
        pages.keys.zero_()
        pages.values.zero_()
    plain, drafted = sides = [Side(runner, drafting) for drafting in (False, True)]
    gc.freeze()  # as the server does
    for clients in args.clients:
        batch = [next(numbered) for _ in range(max(24, 3 * clients))]
        for side in sides:
            side.start(batch)
        while busy := [side for side in sides if side.busy]:
            min(busy, key=lambda side: side.done).run(clients)
        identical = [r.tokens for r in plain.requests] == [r.tokens for r in drafted.requests]
        base, rate = (side.done / side.seconds for side in sides)
        length = drafted.done / sum(len(r.passes) + 1 for r in drafted.requests)
        print(
            f"{clients} clients: plain {base:.0f}, drafted {rate:.0f} tokens/s "
            f"({rate / base:.3f}x), acceptance length {length:.2f}, identical: {identical}",
            flush=True,
        )


if __name__ == "__main__":
    main()
