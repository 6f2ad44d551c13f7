"""Hidden states that another tool has dumped to files."""

from functools import cached_property

from foredraft.data.features.dumps import DumpedFeatures, Dumps
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.features.samples import FeatureSource
from foredraft.datagen.collector import Collector
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.source import TargetSource
from foredraft.train.config import RunConfig
from foredraft.train.sources.base import GENERATION_OPTIONS
from foredraft.train.sources.collected import CollectedSource


class DumpedSource(CollectedSource):
    """The dumps' tokens are copied into the run's folder. Their hidden states are read in place."""

    names_aux_layers = False
    inapplicable_options = GENERATION_OPTIONS

    def __init__(
        self, config: RunConfig, target_source: TargetSource, parallel_dims: ParallelDims
    ) -> None:
        super().__init__(config, target_source, parallel_dims)
        assert config.data_folder
        self._dumps = Dumps(config.data_folder)

    @cached_property
    def record_limit(self) -> int | None:
        """Dumps cost nothing to generate, so the length of the run sets no limit."""
        return self._config.data.limit

    def hidden_states(self, conversations: FeatureSet, needs_final_state: bool) -> FeatureSource:
        return DumpedFeatures(self._dumps, self._state_converter(needs_final_state))

    def _make_collector(self) -> Collector:
        return Collector(
            source=self._target_source,
            data=self._dumps,
            options=self._config.data,
            aux_layers=self.aux_layers,
            stores=False,
            local=False,
            server=None,
            ranks=self._parallel_dims,
        )
