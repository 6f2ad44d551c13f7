"""The interface through which a run reads its data."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from foredraft.core.errors import ForedraftError
from foredraft.core.options import flag
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.features.samples import FeatureSource
from foredraft.datagen.clock import Clock
from foredraft.datagen.size import SizeEstimate
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource
from foredraft.train.config import RunConfig
from foredraft.train.folder import RunFolder

# These say how to make conversations and hidden states, and so do not apply where both exist.
GENERATION_OPTIONS = frozenset(
    {
        "field",
        "answer_field",
        "answers",
        "answer_tokens",
        "answer_temperature",
        "prompts",
        "features",
        "storage",
        "disk_gb",
        "write_batch_size",
    }
)


class DataSource(ABC):
    """A run's training data: conversations, and the target's hidden states for them.

    The choice of drafter may depend on the data. So a source is made first, and is told through
    `select_aux_layers` what the drafter reads before anything is read from it.
    """

    # Whether the target's layers run here. Hidden states from elsewhere get the sanity check.
    runs_target: ClassVar[bool] = False
    # False for another tool's hidden states, which do not say what layers they are from.
    names_aux_layers: ClassVar[bool] = True
    inapplicable_options: ClassVar[frozenset[str]]

    stored_aux_layers: tuple[int, ...] = ()  # if the data is known to hold only these
    aux_layers: tuple[int, ...]  # that the drafter reads

    def __init__(
        self, config: RunConfig, target_source: TargetSource, parallel_dims: ParallelDims
    ) -> None:
        self._config = config
        self._target_source = target_source
        self._parallel_dims = parallel_dims

    @classmethod
    def check_options(cls, config: RunConfig) -> None:
        """Refuse an option that this kind of source would ignore."""
        if not cls.runs_target and config.parallel.tensor_parallel > 1:
            raise ForedraftError("no target runs with this --data; use --context-parallel instead")
        changed = config.data.model_dump(exclude_defaults=True)
        changed |= config.training.model_dump(exclude_defaults=True)
        ignored = changed.keys() & cls.inapplicable_options
        if ignored:
            raise ForedraftError(
                f"{flag(min(ignored))} does not apply to this kind of --data; drop it"
            )

    def select_aux_layers(self, aux_layers: tuple[int, ...]) -> None:
        self.aux_layers = aux_layers

    def check_ready(self, needs_final_state: bool) -> None:  # noqa: B027 (most have nothing to check)
        """Before any answers are written, refuse a source that could not give their states."""

    @cached_property
    def embedding_and_head(self) -> EmbeddingAndHead:
        """The parts of the target that the drafter borrows. No more of it is loaded than needed."""
        return self._target_source.load_embedding_and_head()

    @property
    def target_fingerprint(self) -> str | None:
        """None where it would take fetching weights that the run has no other use for."""
        if self.runs_target or self._target_source.has_weights:
            return self._target_source.fingerprint
        return None

    @abstractmethod
    def digests(self, out: Path) -> dict[str, str]:
        """Digests of the target and the data, by name. It reads all of the data."""

    @abstractmethod
    def estimate_size(self, counting: bool) -> SizeEstimate:
        """How much data there is. Without `counting`, the number of records may be left unknown."""

    @abstractmethod
    def disk_bytes(self, size: SizeEstimate, num_records: int | None = None) -> int:
        """What the run's folder needs for data of that size, or for `num_records` of it."""

    @abstractmethod
    def prepare_conversations(
        self, folder: RunFolder, digests: dict[str, str], size: SizeEstimate, clock: Clock
    ) -> FeatureSet:
        """The conversations to train on. Any that do not exist yet are written first."""

    @abstractmethod
    def open_conversations(self, folder: RunFolder) -> FeatureSet:
        """What `prepare_conversations` gave, for a run that goes on from a checkpoint."""

    @abstractmethod
    def hidden_states(self, conversations: FeatureSet, needs_final_state: bool) -> FeatureSource:
        """What fetches the hidden states of those conversations."""
