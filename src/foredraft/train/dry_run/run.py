"""Adding up what a run needs, from its data's size and the costs of its passes."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rich import filesize

from foredraft.datagen.clock import Clock
from foredraft.datagen.options import ParallelConfig
from foredraft.datagen.size import SizeEstimate
from foredraft.distributed.group import SINGLE_RANK
from foredraft.targets.source import TargetSource
from foredraft.train.config import GPU_MICRO_BATCH_TOKENS, RunConfig
from foredraft.train.dry_run.hardware import local_hardware, named_hardware
from foredraft.train.dry_run.layout import candidate_layouts, given_layout, train_command
from foredraft.train.dry_run.modelled import ModelledCosts
from foredraft.train.dry_run.needs import Needs, TargetCosts
from foredraft.train.dry_run.target_size import TargetSize
from foredraft.train.dry_run.timed import TimedCosts
from foredraft.train.forecast import report_budget
from foredraft.train.plan import Plan
from foredraft.train.sources.choose import choose_source
from foredraft.train.sources.generated import GeneratedSource, stores_hidden_states
from foredraft.train.statistics import EPOCHS_THAT_USE_DATA_UP

log = logging.getLogger(__name__)

_MIN_LENGTH = 4  # of a made-up conversation
_MAX_TIMED_BYTES = 4e9  # a larger target takes more than seconds to load
_USABLE_SHARE = 0.9  # of a device's memory; an allocator wastes the rest
_OF_THE_DRY_RUN = ("dry_run", "plan_for")  # options


def needs_here(plan: Plan, options: Mapping[str, Any], clock: Clock) -> Needs:
    """For this machine. `options` are the run's keywords, as they were given."""
    source = plan.target_source
    size = plan.data.estimate_size(counting=True)
    plan.parallel_dims.run_on_first_rank(plan.review_engines)
    plan.data.check_ready(plan.drafter.needs_final_state)
    if source.has_weights and source.weight_bytes <= _MAX_TIMED_BYTES:
        return _add_up(TimedCosts(plan, clock), size, options)
    num_ranks = plan.parallel_dims.world.size
    hardware = local_hardware(source.device, num_ranks)
    layout = replace(given_layout(plan.config.parallel, num_ranks), spread_over=len(source.devices))
    costs = ModelledCosts(plan, hardware, layout, TargetSize.of(source))
    needs = _add_up(costs, size, options)
    _warn_unless_it_fits(needs, costs, "see what would with --plan-for, as in 8xH100")
    return needs


def needs_elsewhere(config: RunConfig, out: Path, options: Mapping[str, Any]) -> Needs:
    """For the GPUs of --plan-for, laid out so that the run fits them."""
    hardware = named_hardware(str(config.training.plan_for))
    device = config.device.model_copy(update={"device": "cpu"})
    source = TargetSource(config.target, device)
    options = {name: value for name, value in options.items() if name != "device"}
    target = TargetSize.of(source)
    running = target if choose_source(config).runs_target else None

    @cache
    def plan_with(trainers: int) -> tuple[Plan, SizeEstimate]:
        """One rank on the CPU makes it, with the defaults that the GPUs' ranks would have."""
        training = config.training
        batch_tokens = GPU_MICRO_BATCH_TOKENS * training.accumulate * trainers
        as_on_gpus: dict[str, Any] = {"batch_tokens": training.batch_tokens or batch_tokens}
        if running:
            stores = stores_hidden_states(config, source.spec, on_cpu=False)
            as_on_gpus["features"] = "stored" if stores else "online"
        training = training.model_copy(update=as_on_gpus | {"nvtx": False})
        on_one_rank = replace(config, device=device, training=training, parallel=ParallelConfig())
        plan = Plan(on_one_rank, out, SINGLE_RANK)
        return plan, plan.data.estimate_size(counting=True)

    *faster, last = candidate_layouts(config.parallel, hardware, running, source.spec.shape.heads)
    for layout in (*faster, last):
        plan, size = plan_with(layout.trainers)
        costs = ModelledCosts(plan, hardware, layout, target)
        if layout is last or _fits(_add_up(costs, size, options, reports=False), costs):
            break
    plan.review_engines()
    plan.data.check_ready(plan.drafter.needs_final_state)
    needs = _add_up(costs, size, options)
    _warn_unless_it_fits(needs, costs, "plan for more or larger GPUs, or lower --batch-tokens")
    return needs


def _fits(needs: Needs, costs: ModelledCosts) -> bool:
    return needs.peak_memory <= _USABLE_SHARE * costs.hardware.memory


def _warn_unless_it_fits(needs: Needs, costs: ModelledCosts, fix: str) -> None:
    if not _fits(needs, costs):
        memory = filesize.decimal(costs.hardware.memory)
        log.warning("This run would not fit the %s of %s; %s.", memory, costs.hardware.name, fix)


def _add_up(
    costs: TimedCosts | ModelledCosts,
    size: SizeEstimate,
    options: Mapping[str, Any],
    reports: bool = True,
) -> Needs:
    """With `reports`, it also says what a time budget buys."""
    plan = costs.plan
    layout = costs.layout
    source = plan.target_source
    training = plan.config.training
    length = max(_MIN_LENGTH, min(round(size.tokens_per_record), source.spec.context))
    micro_batch_tokens = max(length, plan.batch_tokens // (training.accumulate * layout.trainers))
    if isinstance(plan.data, GeneratedSource):
        target = costs.target(plan.data, size, length)
    else:
        num_weights = source.spec.vocabulary * sum(source.spec.end_widths)
        target = TargetCosts({"target": num_weights * source.expected_dtype.itemsize})

    loading = costs.loading_seconds
    seconds_per_record = target.seconds_per_record / layout.writers
    num_records: float = size.records or 0
    if training.seconds and seconds_per_record:
        affordable = training.write_share * max(0, training.seconds - loading) / seconds_per_record
        num_records = min(affordable, size.records or affordable)
        if reports and plan.config.data.answers == "target":
            report_budget(training, size, seconds_per_record, loading)
    writing = num_records * seconds_per_record

    answer_tokens = num_records * (size.generated_per_record or size.tokens_per_record)
    drafter = costs.drafter(size, length, micro_batch_tokens, answer_tokens)
    seconds_per_token = target.seconds_per_trained_token + drafter.seconds_per_token
    seconds_per_step = micro_batch_tokens * training.accumulate * seconds_per_token
    seconds_per_step += drafter.seconds_per_update
    if training.seconds:
        steps = max(0, training.seconds - loading - writing) / seconds_per_step
    else:
        steps = training.steps or (training.epochs or 1) * max(1, size.tokens // plan.batch_tokens)

    epochs = steps * plan.batch_tokens / max(1, num_records * size.tokens_per_record)
    if reports and epochs > 2 * EPOCHS_THAT_USE_DATA_UP:
        log.warning("That is %.0f epochs, so more rows would help more than these steps.", epochs)

    disk = {"features": plan.data.disk_bytes(size, round(num_records))} | drafter.disk
    if isinstance(costs, ModelledCosts) and plan.data.runs_target and not source.has_weights:
        disk["target"] = costs.size.weight_bytes
    assumptions = list(costs.assumptions)
    if size.generated_per_record:
        assumptions.append(
            "Every answer runs to --answer-tokens, so tokens and disk are upper bounds."
        )
    kept = {name: value for name, value in options.items() if name not in _OF_THE_DRY_RUN}
    if kept.get("out") is None and not plan.data.runs_target and not source.has_weights:
        kept["out"] = "drafter"  # the cache knows a target by its weights, which this run lacks
    return Needs(
        memory=costs.program_memory | target.memory | drafter.memory,
        disk=disk,
        seconds={"loading": loading, "writing": writing, "training": steps * seconds_per_step},
        tokens={
            "written": round(num_records * size.generated_per_record),
            "trained": round(steps * plan.batch_tokens),
        },
        command=train_command(plan.config.target, kept, layout),
        assumptions=tuple(assumptions),
    )
