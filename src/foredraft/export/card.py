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

MEASURED: dict[str, Any] = {"depth": 3, "width": 1, "suffix": False}  # as other engines draft


def write(
    folder: Path,
    checkpoint: DrafterCheckpoint,
    made: Provenance,
    engine: str,
    command: str,
    bench: Mapping[str, Any] | None,
    changed: bool,
) -> None:
    target = checkpoint.source.spec.name
    header: dict[str, Any] = {"tags": ["speculative-decoding", made.method, "foredraft"]}
    header |= {} if user_path(target).exists() else {"base_model": target}
    facts = {"Taps (the layers that they enter)": list(checkpoint.aux_layers) or "none"}
    facts |= {"Draft vocabulary": f"{len(checkpoint.vocabulary):,} tokens"}
    if made.max_trained_length:
        facts["Longest training text"] = f"{made.max_trained_length:,} tokens"
    if rope := getattr(checkpoint.config, "rope", None):
        facts["RoPE"] = f"{rope.rope_type}, base {rope.rope_theta:,.0f}"
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {made.method} drafter for {target}\n",
        f"It speeds that model up with the same output. For {ENGINES.get(engine, engine)}:\n",
        f"```sh\n{command}\n```\n",
        *(f"- {name}: {value}" for name, value in facts.items()),
        "\n## Measured\n",
        *(_figures(checkpoint, made, bench, changed) or ["Nothing has been measured."]),
    ]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _figures(
    checkpoint: DrafterCheckpoint, made: Provenance, bench: Mapping[str, Any] | None, changed: bool
) -> list[str]:
    lines = []
    if made.max_trained_length and (run := _training_result(user_path(checkpoint.files.name))):
        answers = "the target's answers" if run.own_answers else "the data's answers"
        lines.append(
            f"- In training for {made.target}{', before its config was changed' * changed}: "
            "an acceptance length of "
            f"{run.acceptance_length:.3f} for a chain of {run.depth}, on {answers} to "
            f"{run.held_out_conversations} held-out prompts. It was trained for "
            f"{run.steps:,} steps on {run.answer_tokens:,} answer tokens."
        )
    if bench and bench["acceptance_length"]:
        lines.append(
            f"- Decoding these files greedily in foredraft: an acceptance length of "
            f"{bench['acceptance_length']:.3f} for a chain of up to {MEASURED['depth']}, on "
            f"{bench['prompts']} prompts; {bench['identical']} gave plain decoding's tokens."
        )
    return lines


def _training_result(folder: Path) -> Figures | None:
    """That of the run that saved the folder's weights."""
    if not is_run_record(folder / RUN_RECORD):
        return None
    record = RunRecord.read(folder / RUN_RECORD)
    if not record.describes(folder / SINGLE):
        log.warning("%s is of other weights, so the card leaves it out.", folder / RUN_RECORD)
        return None
    return record.result
