"""From a target and a drafter to findings, and a repaired copy."""

import itertools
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
from foredraft.doctor.evidence import Evidence, Score
from foredraft.doctor.search import Choices, Search
from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.provenance import provenance_for, provenance_of
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.targets.source import DeviceConfig

log = logging.getLogger(__name__)

_THINKING = ("enable_thinking", "thinking")  # the switches that templates read
_OTHER_MODE = 1.25  # times the accepted guesses, above which it was trained for the other mode
_USELESS = 1.05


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
    device_config, given = DeviceConfig.take(options), DoctorConfig.parse(options)
    if given.fix is not None:
        check_new_folder(user_path(given.fix), "--fix", [drafter, target])
    rows, setup = (
        select_prompts(prompts, given.limit, given.field),
        Setup(target, None, EngineConfig(**dict(device_config))),
    )
    decoding = DecodingConfig(
        **given.model_dump(include={"max_new_tokens", "chat_template_kwargs"})
    )
    requests = setup.requests(rows, decoding)
    checkpoint = open_checkpoint(drafter, setup.source, given, strict=False)
    if checkpoint.files.config_only:
        raise ForedraftError(f"drafter {drafter} has no weights to examine; restore them")
    made = provenance_of(checkpoint.files)
    if made and made.taps != checkpoint.aux_layers and not given.set:
        listed = list(checkpoint.aux_layers)
        cause = f"was trained on the taps {list(made.taps)}, and its config gives {listed}"
        checkpoint.files.complain("taps", cause)

    model = setup.source.load()
    hypotheses = checkpoint.hypotheses(model)
    readings = (
        read(checkpoint) for hypothesis in hypotheses for read in hypothesis.readings.values()
    )
    aux_layers = sorted({tap for each in (checkpoint, *readings) for tap in each.aux_layers})
    log.info("Capturing the target's answers to %d prompts.", len(requests))
    evidence = Evidence.capture(model, requests, tuple(aux_layers))
    if len(evidence.samples) < 2:
        raise ForedraftError("fewer than two prompts got an answer; give more")
    seen, unseen = (evidence.part(slice(first, None, 2)) for first in (0, 1))
    search = Search(checkpoint, hypotheses)
    with progress_bar("Searching") as show:
        choices = search.confirmed(search.run(seen, show), unseen, evidence)
    best, own, fixed = (
        search.read(choices),
        search.score({}, evidence),
        search.score(choices, evidence),
    )

    impossible = {hypothesis.setting for hypothesis in hypotheses if not hypothesis.possible}
    findings = [
        _finding(
            search, choices, setting, checkpoint, unseen, setting not in impossible - {*choices}
        )
        for setting in dict.fromkeys([*checkpoint.files.complaints, *choices])
    ]
    if made and made.target_fingerprint not in (None, setup.source.fingerprint):
        text = f"it was trained for other weights, those of {made.target}; train on from it"
        findings.append({"setting": "target", "message": text, "repairable": False})
    findings += _thinking(setup, rows, decoding, evidence, best, fixed)
    if fixed.acceptance_length < _USELESS and not findings:
        text = "almost no guess is accepted under any known reading; check its target and training"
        findings.append({"setting": "weights", "message": text, "repairable": False})
    if given.fix is not None:
        if impossible - {*choices}:
            raise ForedraftError(f"drafter {drafter} has lost its vocabulary map; restore its d2t")
        with atomic_folder(user_path(given.fix)) as folder:
            save_drafter(folder, *best.tidied(model).write(model), provenance_for(best))
    return {
        "acceptance_length": own.acceptance_length,
        "findings": findings,
        "fixed_acceptance_length": fixed.acceptance_length,
        "prompts": len(evidence.samples),
        **_breakdown(own, fixed),
        "assumptions": checkpoint.files.assumptions,
        "engines": {engine: checkpoint.differences(engine, model) for engine in ENGINES},
    }


def _finding(
    search: Search,
    choices: Choices,
    setting: str,
    checkpoint: DrafterCheckpoint,
    unseen: Evidence,
    mends: bool,
) -> dict[str, Any]:
    shown = checkpoint.files.complaints.get(setting)
    if setting not in choices:
        return {"setting": setting, "message": shown, "repairable": mends}
    without = dict(choices)
    text = without.pop(setting)
    before, after = (search.score(each, unseen).acceptance_length for each in (without, choices))
    return {
        "setting": setting,
        "message": f"{shown}; best if {text}" if shown else f"it guesses better if {text}",
        "repairable": True,
        "reading": text,
        "held_out_acceptance_length": {"without": before, "with": after},
    }


def _thinking(
    setup: Setup,
    rows: Sequence[Example],
    decoding: DecodingConfig,
    evidence: Evidence,
    checkpoint: DrafterCheckpoint,
    own: Score,
) -> list[dict[str, Any]]:
    """No file can mend this: the drafter has to be served as it was trained."""
    seen = [setup.requests(rows[:1], decoding)[0].tokens]
    for switch, value in itertools.product(_THINKING * setup.chat.has_template, (True, False)):
        options = decoding.chat_template_kwargs | {switch: value}
        requests = setup.requests(
            rows, decoding.model_copy(update={"chat_template_kwargs": options})
        )
        if requests[0].tokens in seen:
            continue
        seen.append(list(requests[0].tokens))
        other = Evidence.capture(evidence.target, requests, checkpoint.aux_layers)
        if len(other.samples) < 2:
            continue
        halves = [slice(first, None, 2) for first in (0, 1)]
        pairs = [
            [each.part(half).score(checkpoint) for each in (other, evidence)] for half in halves
        ]
        gains = [(a.acceptance_length - 1, b.acceptance_length - 1) for a, b in pairs]
        if all(theirs > max(_OTHER_MODE * ours, ours + 0.1) for theirs, ours in gains):
            text = (
                f"its acceptance length is {other.score(checkpoint).acceptance_length:.2f} with "
                f"{switch} {str(value).lower()}, against {own.acceptance_length:.2f} here; "
                "serve it in that mode, or train it on this one"
            )
            return [{"setting": switch, "message": text, "repairable": False}]
    return []


def _breakdown(own: Score, fixed: Score) -> dict[str, Any]:
    def depths(score: Score, depth: int) -> float | None:
        proposed = [each.accepted >= depth for each in score.passes if each.proposed >= depth]
        return sum(proposed) / len(proposed) if proposed else None

    def band(score: Score, below: int) -> float | None:
        within = [p.emitted for p in score.passes if max(64, 1 << p.position.bit_length()) == below]
        return sum(within) / len(within) if within else None

    deepest = max(each.proposed for each in (*own.passes, *fixed.passes))
    bands = sorted({max(64, 1 << each.position.bit_length()) for each in own.passes})
    return {
        "by_depth": [
            {"depth": depth, "rate": depths(own, depth), "fixed_rate": depths(fixed, depth)}
            for depth in range(1, deepest + 1)
        ],
        "by_position": [
            {
                "below": n,
                "acceptance_length": band(own, n),
                "fixed_acceptance_length": band(fixed, n),
            }
            for n in bands
        ],
    }
