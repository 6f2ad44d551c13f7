"""What a user can ask of collecting and training, whatever the method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_yaml, user_path
from foredraft.core.options import Options
from foredraft.data.planes import FinalState
from foredraft.data.remote import is_url
from foredraft.data.rows import Columns
from foredraft.methods.files import Overrides

DEFAULT_MINUTES = 10.0
_BUDGETS = ("minutes", "steps", "epochs")

Source = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]


class Data(Columns):
    """The conversations."""

    data: Source | None = None
    """A file, a folder or a hub data set. Without it, the target writes the prompts too."""
    answers: str = "target"
    """Who answers: target, data (the rows' own answers), or an OpenAI-compatible server's URL."""
    limit: int | None = Field(None, ge=1)
    """Use at most this many rows."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the data, and the weights of a run of --steps or --epochs."""
    answer_tokens: int = Field(192, ge=2)
    """The longest answer to write."""
    answer_temperature: float = Field(0.0, ge=0)
    """For training answers. Held-out ones are always greedy."""
    max_length: int = Field(1024, ge=8)
    """The longest conversation, in tokens. Prompts near it are skipped, and given answers cut."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template. Use those that you will decode with."""
    max_bad_share: float = Field(0.1, ge=0, le=1)
    """Stop when more than ten rows are bad, and more than this share of them."""
    write_batch_size: int = Field(64, ge=1)
    """Answers written together."""
    storage: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """How features are stored. auto is bfloat16, or float32 for such a target."""
    disk_gb: float | None = Field(None, gt=0)
    """The most that stored features may take. Default: the free space."""

    @field_validator("answers")
    @classmethod
    def _known(cls, value: str) -> str:
        if value not in ("target", "data") and not is_url(value):
            raise ValueError("it should be target, data or a URL")
        return value


class Parallelism(Options):
    """Under torchrun. The ranks that these leave over train on different conversations."""

    tensor_parallel: int = Field(1, ge=1)
    """Ranks that share one copy of the target. They share each sequence too."""
    context_parallel: int | None = Field(None, ge=1)
    """Ranks that share each sequence. Default: --tensor-parallel, of which it is a multiple."""
    fsdp: bool = False
    """Shard the drafter's weights, gradients and optimiser state (FSDP2), in place of DDP."""

    def check(self, ranks: int) -> None:
        sharing = self.context_parallel or self.tensor_parallel
        if sharing % self.tensor_parallel:
            raise ForedraftError("--context-parallel is no multiple of --tensor-parallel; mend one")
        if ranks % sharing or (self.fsdp and ranks == 1):
            raise ForedraftError(
                f"this parallelism does not fit {ranks} rank{'s' * (ranks > 1)}; start a multiple "
                f"of {max(2, sharing)}, as in `torchrun --nproc-per-node 2 -m foredraft ...`"
            )


class Sources(Options):
    """For train, --data may also be a folder from collect, another tool's dump, or vLLM's URL."""

    prompts: Source | None = None
    """The rows, where --data is the URL of a vLLM server that extracts hidden states."""
    features: Literal["auto", "stored", "online"] = "auto"
    """Keep features on disk, or run the target at every step. auto stores what is free to."""
    write_share: float = Field(0.55, gt=0, lt=1)
    """The share of --minutes that preparing conversations may take."""
    final_state: FinalState = "auto"
    """Whether another tool's final state has had its norm. auto goes by that tool."""
    ignore_sanity: bool = False
    """Train even if the hidden-state check finds a fault."""


class Training(Overrides):
    """The run. With none of minutes, steps and epochs, it takes 10 minutes."""

    minutes: float | None = Field(None, gt=0)
    """The whole wall-clock budget, for writing and training."""
    steps: int | None = Field(None, ge=1)
    """Train for this many optimiser steps."""
    epochs: int | None = Field(None, ge=1)
    """Train for this many passes over the conversations."""
    warm_start: Source | None = None
    """A drafter to go on from. It keeps its method, sizes, taps and vocabulary."""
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
    """Print the memory, disk and time that the run needs, and write nothing."""

    @field_validator("track", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if [self.minutes, self.steps, self.epochs].count(None) < 2:
            raise ValueError("--minutes, --steps and --epochs exclude each other; give one")
        return self

    @property
    def seconds(self) -> float | None:
        return None if self.steps or self.epochs else 60 * (self.minutes or DEFAULT_MINUTES)


def with_recipe(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options in the YAML file that `config` names, overridden by the others."""
    given = dict(options)
    if (name := given.pop("config", None)) is None:
        return given
    read = read_yaml(user_path(name), f"--config {name}")
    if not isinstance(read, dict | None):
        raise ForedraftError(f"--config {name} is no mapping; write lines such as `steps: 100`")
    listed = {str(k).lower().lstrip("-").replace("-", "_"): v for k, v in (read or {}).items()}
    replaced = _BUDGETS if given.keys() & _BUDGETS else ()
    return {key: value for key, value in listed.items() if key not in replaced} | given
