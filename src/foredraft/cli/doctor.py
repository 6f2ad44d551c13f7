"""`foredraft doctor`."""

import argparse
import json
from typing import Any

from foredraft.cli.flags import add_options, add_target
from foredraft.doctor.run import DoctorConfig, diagnose
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES
from foredraft.targets.source import DeviceConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--drafter", required=True, metavar="D", help="a folder or hub id, auto or native"
    )
    parser.add_argument("--prompts", metavar="FILE", help="(default: a dozen built-in prompts)")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one object")
    for options in (DoctorConfig, DeviceConfig):
        add_options(parser, options)


def run(target: str, drafter: str, as_json: bool = False, **options: Any) -> None:
    report = diagnose(target, drafter, **options)
    print(json.dumps(report) if as_json else "\n".join(_lines(report, options.get("fix"))))


def _lines(report: dict[str, Any], fix: str | None) -> list[str]:
    """The report as text. A figure that a repair would change is shown as before -> after."""
    mended = any("reading" in finding for finding in report["findings"])

    def figure(row: dict[str, Any], key: str, pattern: str) -> str:
        values = (row[key], row[f"fixed_{key}"]) if mended else (row[key],)
        return " -> ".join("-" if value is None else pattern.format(value) for value in values)

    length = figure(report, "acceptance_length", "{:.3f}")
    lines = [f"Acceptance length of a chain, on {report['prompts']} prompts: {length}"]
    lines += [f"  depth {r['depth']}: {figure(r, 'rate', '{:.0%}')}" for r in report["by_depth"]]
    for row in report["by_position"]:
        lines.append(
            f"  up to position {row['below']}: {figure(row, 'acceptance_length', '{:.2f}')}"
        )
    lines.append("\nFindings:" if report["findings"] else "\nNo fault found.")
    for finding in report["findings"]:
        lines.append(f"  {finding['setting']}: {finding['message']}.")
        if held := finding.get("held_out_acceptance_length"):
            lines[-1] += f" On held-out prompts: {held['without']:.3f} -> {held['with']:.3f}."
    lines.append("\nHow the engines read these files:")
    for engine, differences in report["engines"].items():
        lines.append(f"  {ENGINES[engine]}: {'; '.join(differences) or 'as foredraft does'}")
    if fix:
        copy = "repaired copy" if report["findings"] else "copy"
        lines.append(f"\nThe {copy} is in {fix}.")
    elif any(finding["repairable"] for finding in report["findings"]):
        lines.append("\nPass --fix DIR for a repaired copy.")
    return lines
