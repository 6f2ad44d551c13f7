"""What a user can ask of the training data, whether it is collected or trained on at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_yaml, user_path
from foredraft.core.options import Options, field_of
from foredraft.data.readers.examples import Columns
from foredraft.data.remote import DEFAULT_TIMEOUT, Server, is_url
from foredraft.distributed.group import Group
from foredraft.distributed.parallel_dims import ParallelDims

DEFAULT_WRITE_BATCH_SIZE = 64

_BUDGETS = ("minutes", "steps", "epochs")

Source = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]


class DataConfig(Options):
    """The conversations."""

    data: Source | None = None
    """A file, a folder or a hub data set. Without it, the target writes the prompts too."""
    field: str | None = None
    """The field or dotted path that holds the prompt, messages or token ids. Default: detected."""
    answer_field: str | None = None
    """The field or dotted path that holds the answer to the prompt. Default: detected."""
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
    """The longest conversation, in tokens. Prompts near it are skipped, and given answers cut.
    Images count toward it only if it is given."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """JSON options for the chat template. Use those that you will decode with."""
    max_bad_share: float = Field(0.1, ge=0, le=1)
    """Stop when more than ten rows are bad, and more than this share of them."""
    write_batch_size: int | None = Field(None, ge=1)
    """The most answers written together. Default: 64, or on a CPU as many as pay and fit."""
    storage: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """How features are stored. auto is bfloat16, or float32 for such a target."""
    disk_gb: float | None = Field(None, gt=0)
    """The most that stored features may take. Default: the free space."""
    # How a server is reached is no part of a run's settings, so these are never stored.
    server_model: str | None = Field(None, exclude=True)
    """The server's name for the target. Its key, if any, is read from FOREDRAFT_API_KEY."""
    server_timeout: float = Field(DEFAULT_TIMEOUT, gt=0, exclude=True)
    """Seconds to wait for one reply."""
    prefetch: int = Field(16, ge=1, le=1024, exclude=True)
    """Conversations whose features are asked for ahead of their use."""

    @property
    def columns(self) -> Columns:
        return Columns(self.field, self.answer_field)

    def server(self, url: str, target: str) -> Server:
        return Server(url, target, self.server_model, self.server_timeout)

    @field_validator("answers")
    @classmethod
    def _known(cls, value: str) -> str:
        if value not in ("target", "data") and not is_url(value):
            raise ValueError("it should be target, data or a URL")
        return value


class ParallelConfig(Options):
    """Under torchrun. The ranks that these leave over train on different conversations."""

    tensor_parallel: int = Field(1, ge=1)
    """Ranks that share one copy of the target. They share each sequence too."""
    context_parallel: int | None = Field(None, ge=1)
    """Ranks that share each sequence. Default: --tensor-parallel, of which it is a multiple."""
    fsdp: bool = False
    """Shard the drafter's weights, gradients and optimiser state (FSDP2), in place of DDP."""

    def check(self, ranks: int) -> None:
        """Refuse sizes that do not divide this many ranks."""
        sharing = self.context_parallel or self.tensor_parallel
        if sharing % self.tensor_parallel:
            raise ForedraftError("--context-parallel is no multiple of --tensor-parallel; mend one")
        if ranks % sharing or (self.fsdp and ranks == 1):
            started = "1 rank" if ranks == 1 else f"{ranks} ranks"
            raise ForedraftError(
                f"this parallelism does not fit {started}; start a multiple "
                f"of {max(2, sharing)}, as in `torchrun --nproc-per-node 2 -m foredraft ...`"
            )

    def parallel_dims(self, world: Group) -> ParallelDims:
        """Check that these sizes fit the ranks, and lay the ranks out. Every rank must call it."""
        self.check(world.size)
        return ParallelDims.build(world, self.tensor_parallel, self.context_parallel)


def with_recipe(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options in the YAML file that `config` names, overridden by the others."""
    given = dict(options)
    if (name := given.pop("config", None)) is None:
        return given
    read = read_yaml(user_path(name), f"--config {name}")
    if not isinstance(read, dict | None):
        raise ForedraftError(f"--config {name} is no mapping; write lines such as `steps: 100`")
    listed = {}
    for key, value in (read or {}).items():  # a key may be spelled as its flag
        listed[field_of(str(key).lower())] = value
    if given.keys() & _BUDGETS:  # budgets exclude each other, so any one replaces the file's
        listed = {key: value for key, value in listed.items() if key not in _BUDGETS}
    return listed | given
