"""learning.json, which lies beside a drafter that learns while it serves. It holds no text."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json, write_json
from foredraft.core.options import describe
from foredraft.core.versions import check_format_version

FORMAT_VERSION = 1
LEARNING_RECORD = "learning.json"

_FORMAT = "foredraft-learning"
_MAX_WINDOWS = 512


class Window(BaseModel):
    """The totals of some consecutive requests. It is one point of the curve."""

    requests: NonNegativeInt = 0  # served by its end, since learning began
    version: NonNegativeInt = 0  # of the drafter that was live then
    tokens: NonNegativeInt = 0  # after each answer's first
    passes: NonNegativeInt = 0
    seconds: float = 0.0  # of decoding


class LearningRecord(BaseModel):
    """The file's schema. Version 0 is what learning started from, which may be no drafter."""

    format: Literal["foredraft-learning"] = "foredraft-learning"
    format_version: int = FORMAT_VERSION
    version: NonNegativeInt = 0  # of the drafter in the folder
    last_version: NonNegativeInt = 0  # the highest so far, so that no number is used twice
    learnt_tokens: NonNegativeInt = 0  # of answers that were trained on, each counted once
    learnt_through: NonNegativeInt = 0  # the serial number of the newest conversation among those
    rate_scale: float = Field(1.0, gt=0, le=1)  # of the learning rate, lowered after a bad round
    windows: list[Window] = []

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The folder's record, or None if it has none of ours."""
        path = folder / LEARNING_RECORD
        raw = read_json(path) if path.is_file() else {}
        if raw.get("format") != _FORMAT:
            return None
        check_format_version(path, raw.get("format_version"), FORMAT_VERSION)
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise ForedraftError(f"{path} is damaged ({describe(error)}); restore it") from None

    def write(self, folder: Path) -> None:
        write_json(folder / LEARNING_RECORD, self.model_dump(mode="json"))

    def add_window(self, window: Window) -> None:
        """Past a limit, the two neighbours with the fewest passes become one."""
        windows = self.windows
        windows.append(window)
        if len(windows) <= _MAX_WINDOWS:
            return
        index = min(
            range(len(windows) - 1), key=lambda at: windows[at].passes + windows[at + 1].passes
        )
        earlier = windows.pop(index)
        windows[index].tokens += earlier.tokens
        windows[index].passes += earlier.passes
        windows[index].seconds += earlier.seconds
