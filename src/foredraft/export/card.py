"""The model card of an exported drafter. It has only figures that were measured."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from foredraft.core.files import user_path
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint
from foredraft.methods.checkpoint.ownership import RUN_RECORD, is_run_record
from foredraft.methods.checkpoint.provenance import Provenance
from foredraft.nn.weights import SINGLE
from foredraft.train.record import Figures, RunRecord

log = logging.getLogger(__name__)

# The card's benchmark drafts a chain this deep with no suffix automaton, as other engines do.
BENCHMARK_DEPTH = 3


def write_card(
    folder: Path,
    checkpoint: DrafterCheckpoint,
    provenance: Provenance,
    *,
    engine: str,
    command: str,
    benchmark_report: Mapping[str, Any] | None,
    config_changed: bool,
) -> None:
    """Write the card as `folder`/README.md.

    `command` serves the drafter in `engine`. `config_changed` says that --set or --yarn-factor was
    given, so that the figure from training is of a slightly different drafter.
    """
    target = checkpoint.source.spec.name
    metadata: dict[str, Any] = {"tags": ["speculative-decoding", provenance.method, "foredraft"]}
    place = target.partition(":")[0]  # without a GGUF file's type
    if not (user_path(target).exists() or user_path(place).exists()):  # it must be a hub id
        metadata["base_model"] = place

    measurements = []
    if provenance.max_trained_length:
        figures = _training_figures(user_path(checkpoint.files.name))
        if figures is not None:
            measurements.append(_training_line(figures, provenance.target, config_changed))
    if benchmark_report and benchmark_report["acceptance_length"]:
        measurements.append(_benchmark_line(benchmark_report))

    lines = [
        f"---\n{yaml.safe_dump(metadata)}---\n",
        f"# {provenance.method} drafter for {target}\n",
        f"It speeds that model up with the same output. For {ENGINES.get(engine, engine)}:\n",
        f"```sh\n{command}\n```\n",
        *_setting_lines(checkpoint, provenance),
        "\n## Measured\n",
        *(measurements or ["Nothing has been measured."]),
    ]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _setting_lines(checkpoint: DrafterCheckpoint, provenance: Provenance) -> list[str]:
    lines = [
        f"- Taps (the layers that they enter): {list(checkpoint.aux_layers) or 'none'}",
        f"- Draft vocabulary: {len(checkpoint.vocabulary):,} tokens",
    ]
    if provenance.max_trained_length:
        lines.append(f"- Longest training text: {provenance.max_trained_length:,} tokens")
    rope = getattr(checkpoint.config, "rope", None)
    if rope is not None:
        lines.append(f"- RoPE: {rope.rope_type}, base {rope.rope_theta:,.0f}")
    return lines


def _training_line(figures: Figures, target: str, config_changed: bool) -> str:
    caveat = ", before its config was changed" if config_changed else ""
    answers = "the target's answers" if figures.own_answers else "the data's answers"
    return (
        f"- In training for {target}{caveat}: an acceptance length of "
        f"{figures.acceptance_length:.3f} for a chain of {figures.depth}, on {answers} to "
        f"{figures.held_out_conversations} held-out prompts. It was trained for "
        f"{figures.steps:,} steps on {figures.answer_tokens:,} answer tokens."
    )


def _benchmark_line(report: Mapping[str, Any]) -> str:
    return (
        "- Decoding these files greedily in foredraft: an acceptance length of "
        f"{report['acceptance_length']:.3f} for a chain of up to {BENCHMARK_DEPTH}, on "
        f"{report['prompts']} prompts; {report['identical']} gave plain decoding's tokens."
    )


def _training_figures(folder: Path) -> Figures | None:
    """The result of the training run that saved the weights in `folder`, if it left a record."""
    if not is_run_record(folder / RUN_RECORD):
        return None
    record = RunRecord.read(folder / RUN_RECORD)
    if not record.describes(folder / SINGLE):
        log.warning("%s is of other weights, so the card leaves it out.", folder / RUN_RECORD)
        return None
    return record.result
