"""A feature set that `foredraft collect` has stored."""

import logging
from functools import cached_property
from pathlib import Path

from foredraft.core.digest import digest_value
from foredraft.core.errors import ForedraftError
from foredraft.data.features.feature_set import FeatureSet, Manifest, embedding_fingerprint
from foredraft.data.features.samples import FeatureSource
from foredraft.datagen.clock import Clock
from foredraft.datagen.size import SizeEstimate
from foredraft.datagen.storage.identity import Identity
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.digests import target_digests
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource
from foredraft.train.config import RunConfig
from foredraft.train.folder import RunFolder
from foredraft.train.sources.base import GENERATION_OPTIONS, DataSource

log = logging.getLogger(__name__)


class StoredSource(DataSource):
    """Conversations and hidden states are read in place, once they are known to be the target's."""

    inapplicable_options = GENERATION_OPTIONS | {
        "limit",
        "max_length",
        "chat_template_kwargs",
        "final_state",
    }

    def __init__(
        self, config: RunConfig, target_source: TargetSource, parallel_dims: ParallelDims
    ) -> None:
        super().__init__(config, target_source, parallel_dims)
        assert config.data_folder
        self._folder = config.data_folder
        manifest = Manifest.read(self._folder)
        assert manifest, "choose_source has found it"
        self.manifest = manifest
        self.stored_aux_layers = manifest.taps
        self._check_manifest()

    def select_aux_layers(self, aux_layers: tuple[int, ...]) -> None:
        if not set(aux_layers) <= set(self.stored_aux_layers):
            raise ForedraftError(
                f"{self._folder} has the taps {list(self.stored_aux_layers)}, and the drafter "
                f"reads {list(aux_layers)}; collect again with "
                f"--taps {' '.join(map(str, aux_layers))}"
            )
        super().select_aux_layers(aux_layers)

    @cached_property
    def embedding_and_head(self) -> EmbeddingAndHead:
        loaded = self._target_source.load_embedding_and_head()
        if self.manifest.ends_fingerprint != embedding_fingerprint(loaded):
            raise self._other_target_error()
        return loaded

    @property
    def target_fingerprint(self) -> str | None:
        self._check_fingerprint()
        return super().target_fingerprint or self.manifest.target_fingerprint

    def digests(self, out: Path) -> dict[str, str]:
        source = self._target_source
        digests = target_digests(source, with_weights=source.has_weights)
        digests["data"] = digest_value(
            [self.manifest.stamp, self.manifest.storage, self._feature_set.content_digest]
        )
        # The layers' weights may not be here.
        digests["embedding"] = embedding_fingerprint(self.embedding_and_head)

        # Another fingerprint is refused. Any lesser difference may be one of precision alone.
        self._check_fingerprint()
        made_from = Identity({}, self.manifest.inputs)
        difference = made_from.difference(Identity({}, digests), ignored=["data"])
        if difference:
            log.warning(
                "%s was made with %s, so the drafter may suit %s less well.",
                self._folder,
                difference,
                source.spec.name,
            )
        return digests

    def estimate_size(self, counting: bool) -> SizeEstimate:
        count = max(1, self.manifest.conversations)
        return SizeEstimate(count, self.manifest.tokens / count, generated_per_record=0)

    def disk_bytes(self, size: SizeEstimate, num_records: int | None = None) -> int:
        return 0

    def prepare_conversations(
        self, folder: RunFolder, digests: dict[str, str], size: SizeEstimate, clock: Clock
    ) -> FeatureSet:
        return self._feature_set

    def open_conversations(self, folder: RunFolder) -> FeatureSet:
        return self._feature_set

    def hidden_states(self, conversations: FeatureSet, needs_final_state: bool) -> FeatureSource:
        return conversations

    @cached_property
    def _feature_set(self) -> FeatureSet:
        feature_set = FeatureSet(self._folder, self.manifest, self.aux_layers)
        feature_set.check_tokens(self._target_source.spec)
        return feature_set

    def _check_manifest(self) -> None:
        manifest = self.manifest
        spec = self._target_source.spec
        if not manifest.storage:
            raise ForedraftError(f"{self._folder} holds no features; make them with collect")
        if not manifest.complete:
            raise ForedraftError(f"{self._folder} is unfinished; run its collect command again")
        widths = (spec.shape.width, spec.end_widths[1])
        if manifest.widths != widths:
            raise ForedraftError(
                f"{self._folder} holds another target's features: their widths are "
                f"{list(manifest.widths)}, not {list(widths)}; name {manifest.target}, "
                "or collect again"
            )
        if max(manifest.taps, default=0) > spec.layers:
            raise ForedraftError(
                f"the manifest of {self._folder} has the taps {list(manifest.taps)}, and "
                f"{spec.name} has {spec.layers} layers; restore it, or name the target that it "
                "was made for"
            )

    def _check_fingerprint(self) -> None:
        """It can be checked only where the target's weights are at hand."""
        stored = self.manifest.target_fingerprint
        if stored and self._target_source.has_weights and stored != self._target_source.fingerprint:
            raise self._other_target_error()

    def _other_target_error(self) -> ForedraftError:
        return ForedraftError(
            f"{self._folder} holds another target's features: those of {self.manifest.target}, "
            "whose weights differ from these; name that target, or collect again"
        )
