"""The options of learning while serving."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from foredraft.core.options import Options, flag


class LearnConfig(Options):
    """Train the drafter on the requests that it serves."""

    learn: Path | None = Field(None, json_schema_extra={"metavar": "DIR"})
    """Keep the best drafter in this folder, beside hidden states that reveal the requests' text."""
    learn_gb: float = Field(4.0, gt=0)
    """The most that the stored hidden states may take."""
    learn_after: int = Field(32, ge=1)
    """New conversations to train on, before a round of training starts."""
    learn_device: str | None = None
    """The trainer's torch device. Default: the target's, which it uses only while that is idle."""
    learn_rate: float | None = Field(None, gt=0, le=1)
    """The peak learning rate. Default: 5e-4, or 1e-3 for a new drafter; less above width 1024."""

    @model_validator(mode="after")
    def _needs_a_folder(self) -> Self:
        given = self.model_fields_set - {"learn"}
        if given and self.learn is None:
            raise ValueError(f"{flag(min(given))} is for --learn; add that, or drop it")
        return self
