"""`foredraft doctor`: from a target and a drafter to findings, and a repaired copy."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from pydantic import Field

from foredraft.core.errors import ForedraftError
from foredraft.core.files import atomic_folder, check_new_folder, user_path
from foredraft.core.keywords import DiagnoseKeywords
from foredraft.core.progress import progress_bar
from foredraft.core.python_api import python_api
from foredraft.data.chat.template import Prompt
from foredraft.data.readers.examples import Example
from foredraft.data.readers.selection import select_prompts
from foredraft.doctor import report
from foredraft.doctor.evidence import Evidence
from foredraft.doctor.report import Finding
from foredraft.doctor.search import Choices, Search
from foredraft.doctor.thinking import thinking_mode_finding
from foredraft.engine.auto_drafter import choose_drafter
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint, Hypothesis
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.provenance import provenance_for, provenance_of
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.methods.registry import LOOKUP_NAME
from foredraft.targets.interface import Target
from foredraft.targets.source import DeviceConfig, TargetSource

log = logging.getLogger(__name__)

# Plain decoding has 1.0, so a drafter below this is reported even if no fault explains it.
_USELESS_ACCEPTANCE_LENGTH = 1.05


class DoctorConfig(Overrides):
    """What `doctor` measures on, and where it puts a repaired copy."""

    limit: int | None = Field(24, ge=2)
    """Use only the first so many prompts. Half serve the search, and half confirm it."""
    field: str | None = None
    """The field or dotted path that holds the prompt, messages or token ids. Default: detected."""
    max_new_tokens: int = Field(128, ge=8)
    """The longest answer."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template. Use those that you serve with."""
    fix: str | Path | None = None
    """A new folder for a repaired copy."""


@python_api
def diagnose(
    target: str | Path,
    drafter: str | Path,
    prompts: str | Path | Sequence[Prompt] | None = None,
    **keywords: Unpack[DiagnoseKeywords],
) -> dict[str, Any]:
    """What `foredraft doctor --json` prints. `keywords` are that command's flags."""
    options: dict[str, Any] = dict(keywords)
    device_config = DeviceConfig.take(options)
    config = DoctorConfig.parse(options)
    if config.fix is not None:
        check_new_folder(user_path(config.fix), "--fix", [drafter, target])
    examples = select_prompts(prompts, config.limit, config.field)
    setup = Setup(target, None, EngineConfig(**dict(device_config)))
    choice = choose_drafter(drafter, setup.source, device_config.adapter)
    if choice.name is None or (choice.announcement and choice.name == LOOKUP_NAME):
        raise ForedraftError(f"--drafter {drafter} gives no trained drafter here; name a folder")
    if choice.announcement:
        log.info("%s", choice.announcement)
    return _diagnose(choice.name, setup, examples, config)


def _diagnose(
    drafter: str | Path, setup: Setup, examples: Sequence[Example], config: DoctorConfig
) -> dict[str, Any]:
    decoding = DecodingConfig(
        max_new_tokens=config.max_new_tokens, chat_template_kwargs=config.chat_template_kwargs
    )
    requests = setup.requests(examples, decoding)
    checkpoint = _open_leniently(drafter, setup.source, config)
    target = setup.source.load()
    hypotheses = checkpoint.hypotheses(target)
    evidence = _capture(target, requests, checkpoint, hypotheses)

    # Half of the prompts choose the readings, and the other half confirm them.
    search_half, held_out = evidence.halves()
    search = Search(checkpoint, hypotheses)
    with progress_bar("Searching") as show:
        choices = search.confirmed(search.run(search_half, show), held_out, evidence)
    repaired = search.apply(choices)
    original_score = search.score({}, evidence)
    fixed_score = search.score(choices, evidence)
    # The settings whose own reading is impossible, and for which the search found no other.
    lost = {each.setting for each in hypotheses if not each.possible} - choices.keys()

    findings = _file_findings(checkpoint, search, choices, held_out, lost)
    thinking = thinking_mode_finding(
        repaired,
        setup=setup,
        examples=examples,
        decoding=decoding,
        evidence=evidence,
        score=fixed_score,
    )
    if thinking is not None:
        findings.append(thinking)
    if not findings and fixed_score.acceptance_length < _USELESS_ACCEPTANCE_LENGTH:
        message = (
            "almost no draft token is accepted under any known reading; "
            "check its target and training"
        )
        findings.append(report.finding("weights", message, repairable=False))

    if config.fix is not None:
        if lost:
            raise ForedraftError(f"drafter {drafter} has lost its vocabulary map; restore its d2t")
        _save(repaired, target, user_path(config.fix))
    return {
        "acceptance_length": original_score.acceptance_length,
        "findings": findings,
        "fixed_acceptance_length": fixed_score.acceptance_length,
        "prompts": len(evidence.samples),
        "by_depth": report.by_depth(original_score, fixed_score),
        "by_position": report.by_position(original_score, fixed_score),
        "assumptions": checkpoint.files.assumptions,
        "engines": {engine: checkpoint.differences(engine, target) for engine in ENGINES},
    }


def _open_leniently(
    drafter: str | Path, source: TargetSource, config: DoctorConfig
) -> DrafterCheckpoint:
    """Open a drafter, and collect in `files.complaints` the faults that other commands refuse."""
    checkpoint = open_checkpoint(drafter, source, config, strict=False)
    if checkpoint.files.config_only:
        raise ForedraftError(f"drafter {drafter} has no weights to examine; restore them")
    provenance = provenance_of(checkpoint.files)
    if provenance and provenance.taps != checkpoint.aux_layers and not config.set:
        cause = (
            f"was trained on the taps {list(provenance.taps)}, "
            f"and its config gives {list(checkpoint.aux_layers)}"
        )
        checkpoint.files.complain("taps", cause)
    return checkpoint


def _capture(
    target: Target,
    requests: list[Request],
    checkpoint: DrafterCheckpoint,
    hypotheses: Sequence[Hypothesis],
) -> Evidence:
    """The target's answers, with the hidden states of every layer that some reading needs."""
    aux_layers = set(checkpoint.aux_layers)
    for hypothesis in hypotheses:
        for change in hypothesis.readings.values():
            aux_layers.update(change(checkpoint).aux_layers)
    log.info("Capturing the target's answers to %d prompts.", len(requests))
    evidence = Evidence.capture(target, requests, tuple(sorted(aux_layers)))
    if len(evidence.samples) < 2:
        raise ForedraftError("fewer than two prompts got an answer; give more")
    return evidence


def _file_findings(
    checkpoint: DrafterCheckpoint,
    search: Search,
    choices: Choices,
    held_out: Evidence,
    lost: set[str],
) -> list[Finding]:
    """The faults that the files show, then those that only the search found, then their target."""
    complaints = checkpoint.files.complaints
    findings = []
    for setting in dict.fromkeys([*complaints, *choices]):
        if setting in choices:
            complaint = complaints.get(setting)
            findings.append(report.search_finding(setting, complaint, search, choices, held_out))
        else:
            repairable = setting not in lost
            findings.append(report.finding(setting, complaints[setting], repairable=repairable))

    provenance = provenance_of(checkpoint.files)
    if provenance and provenance.has_other_target(checkpoint.source):
        message = (
            f"it was trained for other weights, those of {provenance.target}; train on from it"
        )
        findings.append(report.finding("target", message, repairable=False))
    return findings


def _save(checkpoint: DrafterCheckpoint, target: Target, folder: Path) -> None:
    with atomic_folder(folder) as staging:
        config, tensors = checkpoint.tidied(target).write(target)
        save_drafter(staging, config, tensors, provenance_for(checkpoint))
