"""Plain and speculative runs of the same prompts, interleaved so that both meet the same noise."""

import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

from foredraft.bench.config import BenchConfig
from foredraft.bench.page import write_page
from foredraft.bench.report import Pair, summarize
from foredraft.bench.sweep import best_settings, run_sweep
from foredraft.bench.ties import is_tie
from foredraft.core.files import user_path
from foredraft.core.keywords import BenchmarkKeywords
from foredraft.core.progress import progress_bar
from foredraft.core.python_api import python_api
from foredraft.data.chat.template import Prompt
from foredraft.data.readers.examples import Example
from foredraft.data.readers.selection import select_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup

_WARM_UP_TOKENS = 8


@python_api
def benchmark(
    target: str | Path,
    drafter: str | Path,
    prompts: str | Path | Sequence[Prompt] | None = None,
    **options: Unpack[BenchmarkKeywords],
) -> dict[str, Any]:
    """What `foredraft bench --json` prints. `options` are that command's flags.

    `prompts` is a file or a list. Without it, a dozen built-in prompts are used.
    """
    (report,) = benchmark_each(target, [drafter], prompts, **options)
    return report


def benchmark_each(
    target: str | Path,
    drafters: Sequence[str | Path],
    prompts: str | Path | Sequence[Prompt] | None = None,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """A report for each drafter, on the same prompts. Each has a plain run of its own beside it."""
    engine_config = EngineConfig.take(options)
    sweep = BenchConfig.take(options)
    decoding = DecodingConfig.parse(options)
    rows = select_prompts(prompts, sweep.limit, sweep.field)
    sweep.check(len(rows))

    def checked(drafter: str | Path) -> Setup:
        setup = Setup(target, drafter, engine_config)
        setup.requests(rows, decoding)  # a bad prompt should not wait for the weights
        return setup

    for drafter in drafters[1:]:  # nor should a bad drafter wait for the runs before it
        checked(drafter)
    for number, drafter in enumerate(drafters, start=1):
        own_sweep = sweep
        if sweep.report and len(drafters) > 1:
            page = sweep.report.with_stem(f"{sweep.report.stem}-{number}")
            own_sweep = sweep.model_copy(update={"report": page})
        if number > 1:
            gc.collect()  # the last run's target has reference cycles, and two may not fit
        yield _measure(checked(drafter), str(target), rows, decoding, own_sweep)


def _measure(
    setup: Setup, target: str, rows: Sequence[Example], decoding: DecodingConfig, sweep: BenchConfig
) -> dict[str, Any]:
    runner = Runner(setup)

    def measure() -> dict[str, Any]:
        pairs = _compare(runner, rows, decoding)
        report = summarize(pairs)
        report |= {"lossy": True} if setup.lossy(decoding) else {}
        if sweep.batch_sizes or sweep.depths:
            report["sweep"] = run_sweep(runner, rows, decoding, sweep)
            report["best"] = best_settings(report["sweep"], setup)
        if sweep.report:
            write_page(user_path(sweep.report), target, str(setup.drafter_name), report, pairs)
        return report

    return runner.run_on_driver(measure)


def _compare(runner: Runner, rows: Sequence[Example], options: DecodingConfig) -> list[Pair]:
    setup = runner.setup
    size = options.batch_size * setup.parallel_dims.data_parallel.size
    plain, drafted = setup.requests(rows, options), setup.requests(rows, options)
    # The warm-up must leave nothing in the pool for the timed run to copy.
    short = options.model_copy(update={"max_new_tokens": _WARM_UP_TOKENS, "suffix_pool": None})
    with progress_bar("Decoding") as show:
        for drafting in (False, True):
            runner.decode(setup.requests(rows[:1], short), short, drafting)
        for turn, start in enumerate(range(0, len(rows), size)):
            for drafting in (False, True) if turn % 2 else (True, False):
                runner.decode(
                    (drafted if drafting else plain)[start : start + size], options, drafting
                )
            show((start + size) / len(rows), f"{min(start + size, len(rows))} prompts")
    return [
        Pair(row.category, a, b, tie=a.tokens != b.tokens and is_tie(runner, a, b))
        for row, a, b in zip(rows, plain, drafted, strict=True)
    ]
