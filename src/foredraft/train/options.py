"""What a user can ask of training, whatever the method."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from foredraft.core.options import Options

DEFAULT_MINUTES = 10.0


class Training(Options):
    """The run. With none of minutes, steps and epochs, it takes 10 minutes."""

    data: Path | None = None
    """A file of prompts. Without one, the target writes the prompts too."""
    minutes: float | None = Field(None, gt=0)
    """The whole wall-clock budget, for writing and training."""
    steps: int | None = Field(None, ge=1)
    """Train for this many optimiser steps."""
    epochs: int | None = Field(None, ge=1)
    """Train for this many passes over the answers."""
    limit: int | None = Field(None, ge=2)
    """Answer at most this many prompts."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the data and the weights of a run of --steps or --epochs."""
    overwrite: bool = False
    """Replace a drafter that the output folder already holds."""
    write_share: float = Field(0.55, gt=0, lt=1)
    """The share of --minutes spent on writing answers."""
    write_batch_size: int = Field(64, ge=1)
    """Answers written together."""
    answer_tokens: int = Field(192, ge=2)
    """The longest answer."""
    answer_temperature: float = Field(0.0, ge=0)
    """For training answers. Held-out ones are always greedy."""
    max_length: int = Field(1024, ge=8)
    """The longest conversation, in tokens. A prompt that leaves too little room is skipped."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template. Use those that you will decode with."""
    batch_tokens: int | None = Field(None, ge=1)
    """Tokens in an optimiser step. Default: 512 on a CPU, 8192 elsewhere."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """AdamW's peak rate. Default: 1e-3, or 1e-4 to fine-tune, and less above width 1024."""
    eval_depth: int = Field(3, ge=1, le=16)
    """The length of the chain whose held-out acceptance length is reported."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if [self.minutes, self.steps, self.epochs].count(None) < 2:
            raise ValueError("--minutes, --steps and --epochs exclude each other; give one")
        return self

    @property
    def seconds(self) -> float | None:
        return None if self.steps or self.epochs else 60 * (self.minutes or DEFAULT_MINUTES)
