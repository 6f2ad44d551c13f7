"""Hidden states that a vLLM or SGLang server extracts while the run trains."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.features.samples import Conversation, FeatureSource, Sample
from foredraft.data.features.sglang_stream import SglangFeatures, check_sglang
from foredraft.data.features.stream import StreamedFeatures
from foredraft.data.remote import Server, is_url
from foredraft.datagen.collector import Collector
from foredraft.distributed.group import Group
from foredraft.train.sources.collected import CollectedSource


class StreamedSource(CollectedSource):
    """`--data` is the server's URL, and `--prompts` has the records."""

    names_aux_layers = False
    inapplicable_options = frozenset({"features", "storage", "disk_gb"})

    def check_ready(self, needs_final_state: bool) -> None:
        if self._source_server.is_sglang:
            spec = self._target_source.spec
            check_sglang(self._source_server, spec, self.aux_layers, needs_final_state)

    def hidden_states(self, conversations: FeatureSet, needs_final_state: bool) -> FeatureSource:
        server = self._source_server
        converter = self._state_converter(needs_final_state, layers_are_known=server.is_sglang)
        kind = SglangFeatures if server.is_sglang else StreamedFeatures
        stream = kind(server, converter, self._config.data.prefetch)
        return BroadcastHiddenStates(stream, self._parallel_dims.context_parallel)

    def _make_collector(self) -> Collector:
        answers = self._config.data.answers
        answering_server = None
        if is_url(answers):
            answering_server = self._server(answers)
        elif answers == "target":  # which runs on the server
            answering_server = self._source_server
        return Collector(
            source=self._target_source,
            data=self._config.training.prompts,
            options=self._config.data,
            aux_layers=self.aux_layers,
            stores=False,
            local=False,
            server=answering_server,
            ranks=self._parallel_dims,
        )

    @cached_property
    def _source_server(self) -> Server:
        return self._server(str(self._config.data.data))


@dataclass
class BroadcastHiddenStates:
    """A `FeatureSource` in which a group's first rank fetches for all, so all skip the same."""

    source: FeatureSource
    group: Group

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample | None, None, None]:
        if not self.group.is_first_rank:
            for _ in wanted:
                yield self.group.broadcast(None)
            return
        with closing(self.source.fetch(wanted)) as samples:
            for sample in samples:
                yield self.group.broadcast(sample)
