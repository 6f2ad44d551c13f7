"""What a user can ask of training, whatever the method."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from foredraft.data.features.converter import FinalState
from foredraft.datagen.options import Source
from foredraft.methods.checkpoint.files import Overrides

DEFAULT_MINUTES = 10.0


class TrainingConfig(Overrides):
    """The run. With none of minutes, steps and epochs, it takes 10 minutes."""

    minutes: float | None = Field(None, gt=0)
    """The whole wall-clock budget, for writing and training."""
    steps: int | None = Field(None, ge=1)
    """Train for this many optimiser steps."""
    epochs: int | None = Field(None, ge=1)
    """Train for this many passes over the conversations."""
    for_: tuple[Literal["vllm", "sglang", "trtllm", "speculators", "llamacpp"], ...] = Field(
        (), json_schema_extra={"action": "append", "nargs": None, "metavar": "ENGINE"}
    )
    """vllm, sglang, trtllm, speculators or llamacpp; repeatable. Fit it to them, or refuse now."""
    warm_start: Source | None = None
    """A drafter to go on from. It keeps its method, sizes, aux layers and vocabulary."""
    prompts: Source | None = None
    """The rows, where --data is the URL of a vLLM or SGLang server that extracts hidden states."""
    features: Literal["auto", "stored", "online"] = "auto"
    """Keep features on disk, or run the target at every step. auto stores what is free to."""
    write_share: float = Field(0.55, gt=0, lt=1)
    """The share of --minutes that preparing conversations may take."""
    final_state: FinalState = "auto"
    """Whether another tool's final state has had its norm. auto goes by that tool."""
    ignore_sanity: bool = False
    """Train even if the hidden-state check finds a fault."""
    batch_tokens: int | None = Field(None, ge=1)
    """Tokens in an optimiser step, over all ranks. Default: 512 a pass on a CPU, else 8192."""
    accumulate: int = Field(1, ge=1)
    """Passes in which each rank takes its share of a step."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon leaves norms, heads and embeddings to AdamW."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The peak. Default: 1e-3, or 1e-4 to fine-tune, and less above width 1024."""
    schedule: Literal["hold", "cosine", "linear", "constant"] = "hold"
    """After the warm-up. hold keeps the peak for half of the run, and then falls."""
    warmup_steps: int = Field(20, ge=1)
    """Or a tenth of the run, if that is less."""
    weight_decay: float = Field(0.0, ge=0)
    """For matrices."""
    clip: float = Field(1.0, gt=0)
    """The largest gradient norm."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the arithmetic; weights stay in fp32. auto is bfloat16 where the device is fast at it."""
    compile: bool = False
    """Use torch.compile."""
    nvtx: bool = False
    """Mark the parts of each step for Nsight."""
    eval_depth: int = Field(3, ge=1, le=16)
    """The length of the chain whose held-out acceptance length is reported."""
    eval_steps: int | None = Field(None, ge=1)
    """Measure it this often too, besides up to five times in the run."""
    save_steps: int | None = Field(None, ge=1)
    """Steps between checkpoints. Default: so that a kill costs a tenth of the time, or less."""
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """tensorboard, wandb or both, besides metrics.jsonl."""
    overwrite: bool = False
    """Replace a drafter, or a run with other data or settings, that the output folder holds."""
    dry_run: bool = False
    """Print the memory, disk, time and tokens that the run needs. It needs no weights."""
    plan_for: str | None = Field(None, json_schema_extra={"metavar": "GPUS"})
    """A dry run for GPUs that need not be here, such as 8xH100. It prints the torchrun line."""

    @field_validator("track", "for_", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(budget is not None for budget in (self.minutes, self.steps, self.epochs)) > 1:
            raise ValueError("--minutes, --steps and --epochs exclude each other; give one")
        return self

    @property
    def seconds(self) -> float | None:
        """The time budget. None for a run of --steps or --epochs."""
        if self.steps or self.epochs:
            return None
        return 60 * (self.minutes or DEFAULT_MINUTES)
