"""The result of a dry run, and the costs from which it is added up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rich import filesize

_HELD_THROUGHOUT = ("program", "target")  # uses of memory


@dataclass(frozen=True)
class TargetCosts:
    """What the target takes on each rank."""

    memory: dict[str, int]
    seconds_per_record: float = 0.0  # to prepare its conversations
    seconds_per_trained_token: float = 0.0  # to compute hidden states online


@dataclass(frozen=True)
class DrafterCosts:
    """What training the drafter takes on each rank."""

    memory: dict[str, int]
    disk: dict[str, int]
    seconds_per_token: float  # forward and backward
    seconds_per_update: float


@dataclass(frozen=True)
class Needs:
    """A dry run's estimate of the memory, disk, time and tokens that the run takes, each by use."""

    memory: dict[str, int]  # bytes on each rank
    disk: dict[str, int]  # bytes
    seconds: dict[str, float]
    tokens: dict[str, int] = field(default_factory=dict)  # "written" in answers, and "trained" on
    command: str = ""  # that starts the run
    assumptions: tuple[str, ...] = ()

    @property
    def peak_memory(self) -> int:
        """The most bytes at one time. Writing gives its memory back before training begins."""
        throughout = sum(self.memory.get(use, 0) for use in _HELD_THROUGHOUT)
        writing = self.memory.get("writing", 0)
        training = sum(self.memory.values()) - throughout - writing
        return throughout + max(writing, training)

    def __str__(self) -> str:
        lines = [
            _summary(
                "Memory on each rank, at the peak", self.memory, filesize.decimal, self.peak_memory
            ),
            _summary("Disk", self.disk, filesize.decimal),
            _summary("Time", self.seconds, _duration),
        ]
        if self.tokens:
            counts = ", ".join(f"{_rounded(count):,} {use}" for use, count in self.tokens.items())
            lines.append(f"Tokens: about {counts}")
        if self.command:
            lines.append(f"Start it with: {self.command}")
        if self.assumptions:
            lines += ["This assumes:", *(f"- {assumption}" for assumption in self.assumptions)]
        return "\n".join(lines)


def _summary(
    title: str,
    parts: Mapping[str, float],
    format_amount: Callable[..., str],
    total: float | None = None,
) -> str:
    if total is None:
        total = sum(parts.values())
    listed = ", ".join(f"{use} {format_amount(amount)}" for use, amount in parts.items() if amount)
    return f"{title}: about {format_amount(total)} ({listed})"


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{_rounded(seconds / 3600):,g} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s"


def _rounded(amount: float) -> float:
    """To three significant digits. A whole number stays one."""
    return type(amount)(float(f"{amount:.3g}"))
