"""The model card of an exported drafter. It has only figures that were measured."""

import logging
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, user_path
from foredraft.core.hub import HubName
from foredraft.export.names import Place
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint
from foredraft.methods.checkpoint.ownership import CARD, RUN_RECORD, is_run_record
from foredraft.methods.checkpoint.provenance import Provenance
from foredraft.nn.weights import SINGLE
from foredraft.targets.source import TargetSource
from foredraft.train.record import Figures, RunRecord

log = logging.getLogger(__name__)

# The card's benchmark drafts a chain this deep with no suffix automaton, as other engines do.
BENCHMARK_DEPTH = 3
# The hub's name for the library that loads an export, where that is not foredraft.
_LIBRARIES = {"speculators": "speculators", "llamacpp": "gguf", "torch-export": "pytorch"}
_LICENSE_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


@dataclass(frozen=True)
class Card:
    """What the card says, besides the drafter's own settings."""

    engine: str
    command: str  # that serves the drafter on any machine
    target: Place
    base_model: HubName | None
    license: Mapping[str, str]  # the hub's keys for it
    benchmark_report: Mapping[str, Any] | None
    # Whether --set or --yarn-factor was given, so that training measured a slightly other drafter.
    config_changed: bool
    is_pushed: bool

    def write(self, folder: Path, checkpoint: DrafterCheckpoint, provenance: Provenance) -> None:
        engine = ENGINES.get(self.engine, self.engine)
        lines = [
            f"---\n{yaml.safe_dump(self._metadata(provenance), sort_keys=False)}---\n",
            f"# {provenance.method} drafter for {_as_text(self.target.name)}\n",
            f"It speeds that model up with the same output. For {engine}:\n",
            f"```sh\n{self.command}\n```\n",
            *self._remarks(),
            *_setting_lines(checkpoint, provenance),
            "\n## Measured\n",
            *(self._measurements(checkpoint, provenance) or ["Nothing has been measured."]),
        ]
        (folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _metadata(self, provenance: Provenance) -> dict[str, Any]:
        metadata: dict[str, Any] = dict(self.license)
        if self.base_model:
            metadata["base_model"] = self.base_model.repo
        return metadata | {
            "library_name": _LIBRARIES.get(self.engine, "foredraft"),
            "pipeline_tag": "text-generation",
            "tags": ["speculative-decoding", provenance.method, "foredraft"],
        }

    def _remarks(self) -> list[str]:
        remarks = []
        if not self.is_pushed:
            remarks.append("Run it in this folder.\n")
        if self.target.hub is None and self.target.name in shlex.split(self.command):
            remarks.append(f"For {_as_text(self.target.name)}, put the path of your copy.\n")
        if "convert_hf_to_gguf.py" in self.command:
            remarks.append("`convert_hf_to_gguf.py` is in llama.cpp's source folder.\n")
        return remarks

    def _measurements(self, checkpoint: DrafterCheckpoint, provenance: Provenance) -> list[str]:
        lines = []
        if provenance.max_trained_length:
            figures = _training_figures(user_path(checkpoint.files.name))
            if figures is not None:
                lines.append(_training_line(figures, self.config_changed))
        if self.benchmark_report and self.benchmark_report["acceptance_length"]:
            lines += _benchmark_lines(self.benchmark_report)
        return lines


def license_of(source: TargetSource, base_model: HubName | None) -> dict[str, str]:
    """The licence in the target's own card. A drafter holds rows of the target's weights."""
    if source.config.gguf:
        metadata = source.config.gguf.metadata
        stated = {key: metadata.get(f"general.{key.replace('_', '.')}") for key in _LICENSE_KEYS}
    else:
        stated = _front_matter(source.spec.name)
    if not stated.get("license") and base_model:
        stated = _front_matter(str(base_model))
    found = {key: str(stated[key]) for key in _LICENSE_KEYS if isinstance(stated.get(key), str)}
    if not found.get("license_link", "https://").startswith(("https://", "http://")):
        del found["license_link"]  # a file of the target's repository
    return found


def _front_matter(model: str) -> dict[str, Any]:
    """The metadata of a model's card. It is empty if there is no card to be had."""
    try:
        text = (locate(model, [CARD], "target") / CARD).read_text("utf-8-sig", errors="replace")
        match = _FRONT_MATTER.match(text)
        metadata = match and yaml.safe_load(match[1])
    except (ForedraftError, OSError, yaml.YAMLError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _as_text(name: str) -> str:
    """A user's name for something, as Markdown that shows it and does nothing else."""
    return re.sub(r"([\\`*<>\[\]|&])", r"\\\1", " ".join(name.split()))


def _setting_lines(checkpoint: DrafterCheckpoint, provenance: Provenance) -> list[str]:
    lines = [
        f"- Taps (the layers that they enter): {list(checkpoint.aux_layers) or 'none'}",
        f"- Draft vocabulary: {len(checkpoint.vocabulary):,} tokens",
    ]
    if provenance.target_commit:
        lines.append(f"- The target's commit in training: {provenance.target_commit}")
    if provenance.max_trained_length:
        lines.append(f"- Longest training text: {provenance.max_trained_length:,} tokens")
    rope = getattr(checkpoint.config, "rope", None)
    if rope is not None:
        lines.append(f"- RoPE: {rope.rope_type}, base {rope.rope_theta:,.0f}")
    return lines


def _training_line(figures: Figures, config_changed: bool) -> str:
    caveat = ", before its config was changed" if config_changed else ""
    answers = "the target's answers" if figures.own_answers else "the data's answers"
    interval = ""
    if figures.interval:
        interval = " (95% interval: {:.2f} to {:.2f})".format(*figures.interval)
    return (
        f"- In training{caveat}: an acceptance length of "
        f"{figures.acceptance_length:.3f} for a chain of {figures.depth}{interval}, on {answers} "
        f"to {figures.held_out_conversations} held-out prompts. It was trained for "
        f"{figures.steps:,} steps on {figures.answer_tokens:,} answer tokens."
    )


def _benchmark_lines(report: Mapping[str, Any]) -> list[str]:
    lines = [
        "- Decoding these files greedily in foredraft: an acceptance length of "
        f"{report['acceptance_length']:.3f} for a chain of up to {BENCHMARK_DEPTH}, on "
        f"{report['prompts']} prompts; {report['identical']} gave plain decoding's tokens.",
        "\n| Category | Prompts | Acceptance length |\n|---|---|---|",
    ]
    for category, figures in report["by_category"].items():
        length = figures["acceptance_length"]
        cell = f"{length:.3f}" if length else "-"
        lines.append(f"| {_as_text(category)} | {figures['prompts']} | {cell} |")
    return lines


def _training_figures(folder: Path) -> Figures | None:
    """The result of the training run that saved the weights in `folder`, if it left a record."""
    if not is_run_record(folder / RUN_RECORD):
        return None
    record = RunRecord.read(folder / RUN_RECORD)
    if not record.describes(folder / SINGLE):
        log.warning("%s is of other weights, so the card leaves it out.", folder / RUN_RECORD)
        return None
    return record.result
