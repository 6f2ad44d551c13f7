"""What the generated, dumped and streamed sources share."""

import logging
from abc import abstractmethod
from functools import cached_property
from pathlib import Path

from foredraft.data.features.converter import StateConverter
from foredraft.data.features.feature_set import FeatureSet, embedding_fingerprint
from foredraft.data.remote import Server
from foredraft.datagen.clock import Clock
from foredraft.datagen.collector import Collector
from foredraft.datagen.size import SizeEstimate
from foredraft.train.folder import RunFolder
from foredraft.train.sources.base import DataSource

log = logging.getLogger(__name__)

_MIN_RECORDS = 2  # one to hold out, and one to train on
# With --steps and no --limit, enough answers are generated for about this many epochs.
_EPOCHS_FOR_STEPS = 3
_MIN_RECORDS_FOR_STEPS = 8


class CollectedSource(DataSource):
    """A source whose conversations a `Collector` writes into the run's folder before training."""

    @abstractmethod
    def _make_collector(self) -> Collector: ...

    @cached_property
    def collector(self) -> Collector:
        return self._make_collector()

    @cached_property
    def record_limit(self) -> int | None:
        """The most records to use. None means all of them, or all that there is time for."""
        data = self._config.data
        training = self._config.training
        if data.limit or training.seconds:
            return data.limit
        if not training.steps:
            return self.collector.limit
        if data.answers == "data":  # these cost nothing to generate, so each is used once
            size = self.collector.size_alone(None, counting=False, least=_MIN_RECORDS)
            trained_per_record = round(size.tokens_per_record)
        else:
            trained_per_record = _EPOCHS_FOR_STEPS * data.answer_tokens
        batch_tokens = self._config.batch_tokens(self._target_source.device, self._parallel_dims)
        return max(_MIN_RECORDS_FOR_STEPS, training.steps * batch_tokens // trained_per_record)

    def digests(self, out: Path) -> dict[str, str]:
        digests = self.collector.inputs(out)
        if not self.runs_target:  # the layers' weights may not be here
            digests["embedding"] = embedding_fingerprint(self.embedding_and_head)
        return digests

    def estimate_size(self, counting: bool) -> SizeEstimate:
        return self.collector.size(self.record_limit, counting, least=_MIN_RECORDS)

    def disk_bytes(self, size: SizeEstimate, num_records: int | None = None) -> int:
        return self.collector.disk_bytes(size, num_records)

    def prepare_conversations(
        self, folder: RunFolder, digests: dict[str, str], size: SizeEstimate, clock: Clock
    ) -> FeatureSet:
        training = self._config.training
        limit = self.record_limit
        opened = self._parallel_dims.run_on_first_rank(
            lambda: self.collector.resume(folder.data, digests, limit, training.overwrite)
        )
        clock.earlier = opened.manifest.seconds

        def deadline() -> float | None:
            """Generation gets its share of the time that loading the target has left."""
            loading = clock.now() - clock.earlier
            if training.seconds is None:
                return None
            return training.write_share * training.seconds + (1 - training.write_share) * loading

        self.collector.fill(folder.data, opened, clock, limit, size.records, deadline)
        return FeatureSet(folder.data, opened.manifest)

    def open_conversations(self, folder: RunFolder) -> FeatureSet:
        return folder.conversations()

    def _server(self, url: str) -> Server:
        return self._config.data.server(url, self._config.target)

    def _state_converter(
        self, needs_final_state: bool, layers_are_known: bool = False
    ) -> StateConverter:
        """For hidden states in another tool's layout."""
        converter = StateConverter(
            self.embedding_and_head,
            self.aux_layers,
            self._config.training.final_state,
            needs_final_state,
        )
        if self.aux_layers and not layers_are_known:
            log.info("These features name no layers; assuming taps %s.", list(self.aux_layers))
        return converter
