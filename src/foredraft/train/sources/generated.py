"""Data that the target makes here, from the records of a data file or from prompts of its own."""

from collections.abc import Generator, Iterable
from functools import cached_property

from foredraft.core.span import HiddenStates
from foredraft.data.features.feature_set import FeatureSet
from foredraft.data.features.samples import Conversation, FeatureSource, Sample
from foredraft.data.remote import is_url
from foredraft.datagen.answer_generator import reading_request
from foredraft.datagen.collector import Collector
from foredraft.engine.core import EngineCore, run_to_completion
from foredraft.targets.interface import EmbeddingAndHead, Target, TargetSpec
from foredraft.train.config import RunConfig
from foredraft.train.sources.collected import CollectedSource


class GeneratedSource(CollectedSource):
    """The target is loaded. Its hidden states are stored once, or computed online at every step."""

    runs_target = True
    inapplicable_options = frozenset({"prompts", "final_state"})

    @cached_property
    def embedding_and_head(self) -> EmbeddingAndHead:
        return self.collector.target

    def hidden_states(self, conversations: FeatureSet, needs_final_state: bool) -> FeatureSource:
        if conversations.manifest.storage:
            return conversations
        return OnlineHiddenStates(self.collector.target, self.aux_layers)

    def _make_collector(self) -> Collector:
        options = self._config.data
        source = self._target_source
        return Collector(
            source=source,
            data=options.data,
            options=options,
            aux_layers=self.aux_layers,
            stores=stores_hidden_states(self._config, source.spec, source.device.type == "cpu"),
            local=True,
            server=self._server(options.answers) if is_url(options.answers) else None,
            ranks=self._parallel_dims,
        )


def stores_hidden_states(config: RunConfig, spec: TargetSpec, on_cpu: bool) -> bool:
    features = config.training.features
    if features != "auto":
        return features == "stored"
    # They are free where the target generates the answers. On a CPU, computing them again is too
    # slow. And a stored conversation has no images to compute them from.
    return config.data.answers == "target" or on_cpu or spec.sees_images


class OnlineHiddenStates:
    """A `FeatureSource` that runs the target over each conversation as it is needed."""

    def __init__(self, target: Target, aux_layers: tuple[int, ...]) -> None:
        self._core = EngineCore.without_drafter(target, batch_size=1, aux_layers=aux_layers)

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample, None, None]:
        for conversation in wanted:
            request = reading_request(conversation, None)
            run_to_completion(self._core, [request])
            assert request.hidden_states
            yield Sample(conversation, HiddenStates.join(request.hidden_states))
