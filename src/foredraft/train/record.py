"""`run.json`: what a finished run was made from, what it saved, and its result."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt, ValidationError

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json, write_json
from foredraft.core.options import describe
from foredraft.core.versions import check_format_version

FORMAT_VERSION = 1


class Figures(BaseModel):
    """A finished run's result: the fields of `TrainResult` that are stored."""

    acceptance_length: float
    depth: int
    steps: int
    conversations: int
    answer_tokens: int
    held_out_conversations: int
    skipped: dict[str, int]
    seconds: float
    own_answers: bool = True
    interval: tuple[float, float] | None = None
    before: float | None = None
    gain_interval: tuple[float, float] | None = None
    epochs: float | None = None
    more_would_help: Literal["data", "time"] | None = None


class RunRecord(BaseModel):
    """The contents of `run.json`. Release 0.1.0 wrote only `settings` and `result`."""

    format_version: PositiveInt = FORMAT_VERSION
    settings: dict[str, Any]
    inputs: dict[str, str] = {}  # digests of the target, the data and so on
    commits: dict[str, str] = {}  # of the inputs that came from the hub, as OWNER/REPO@COMMIT
    files: dict[str, str] = {}  # digests of the drafter's files, by name
    result: Figures

    @classmethod
    def read(cls, path: Path) -> Self:
        raw = read_json(path)
        check_version(path, raw)
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise ForedraftError(
                f"{path} is damaged ({describe(error)}); restore it, or delete it"
            ) from None

    def describes(self, weights: Path) -> bool:
        """False if the run is known to have saved other weights than these."""
        recorded = self.files.get(weights.name)
        return recorded is None or (weights.is_file() and recorded == digest_file(weights))

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))


def check_version(path: Path, raw: dict[str, Any]) -> None:
    """Refuse a run's JSON file that a later release wrote."""
    check_format_version(path, raw.get("format_version"), FORMAT_VERSION)


def drafter_lost_error(path: Path, what_happened: str) -> ForedraftError:
    """For a file of a finished run's drafter that is no longer as the run left it."""
    return ForedraftError(
        f"{path} {what_happened} since its run finished; restore it, or pass --overwrite to train "
        "again"
    )
