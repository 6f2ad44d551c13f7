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
    config = BenchConfig.take(options)
    decoding = DecodingConfig.parse(options)
    examples = select_prompts(prompts, config.limit, config.field)
    config.check(len(examples))

    def checked(drafter: str | Path) -> Setup:
        setup = Setup(target, drafter, engine_config)
        setup.requests(examples, decoding)  # a bad prompt should not wait for the weights
        return setup

    for drafter in drafters[1:]:  # nor should a bad drafter wait for the runs before it
        checked(drafter)
    for number, drafter in enumerate(drafters, start=1):
        own_config = config
        if config.report and len(drafters) > 1:
            page = config.report.with_stem(f"{config.report.stem}-{number}")
            own_config = config.model_copy(update={"report": page})
        if number > 1:
            gc.collect()  # the last run's target has reference cycles, and two may not fit
        yield _measure(checked(drafter), str(target), examples, decoding, own_config)


def _measure(
    setup: Setup,
    target: str,
    examples: Sequence[Example],
    decoding: DecodingConfig,
    config: BenchConfig,
) -> dict[str, Any]:
    runner = Runner(setup)

    def measure() -> dict[str, Any]:
        pairs = _compare(runner, examples, decoding)
        report = summarize(pairs)
        if setup.lossy(decoding):
            report["lossy"] = True
        if config.batch_sizes or config.depths:
            report["sweep"] = run_sweep(runner, examples, decoding, config)
            report["best"] = best_settings(report["sweep"], setup)
        if config.report:
            write_page(user_path(config.report), target, str(setup.drafter_name), report, pairs)
        return report

    return runner.run_on_driver(measure)


def _compare(runner: Runner, examples: Sequence[Example], options: DecodingConfig) -> list[Pair]:
    """Each batch is decoded both ways. Which goes first alternates, so that drift cancels."""
    setup = runner.setup
    size = options.batch_size * setup.parallel_dims.data_parallel.size
    plain = setup.requests(examples, options)
    drafted = setup.requests(examples, options)
    # The warm-up must leave nothing in the pool for the timed run to copy.
    short = options.model_copy(update={"max_new_tokens": _WARM_UP_TOKENS, "suffix_pool": None})
    with progress_bar("Decoding") as show:
        for drafting in (False, True):
            runner.decode(setup.requests(examples[:1], short), short, drafting)
        for turn, start in enumerate(range(0, len(examples), size)):
            order = (False, True) if turn % 2 else (True, False)
            for drafting in order:
                requests = drafted if drafting else plain
                runner.decode(requests[start : start + size], options, drafting)
            show((start + size) / len(examples), f"{min(start + size, len(examples))} prompts")
    pairs = []
    for example, without, with_drafts in zip(examples, plain, drafted, strict=True):
        tie = without.tokens != with_drafts.tokens and is_tie(runner, without, with_drafts)
        pairs.append(Pair(example.category, without, with_drafts, tie))
    return pairs
