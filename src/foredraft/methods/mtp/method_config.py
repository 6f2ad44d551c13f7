"""MTP's training options, and the modules that they describe."""

import logging
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.options import flag
from foredraft.methods.base import MethodConfig
from foredraft.methods.checkpoint.engine_targets import Obstacle
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.loss import TrainableMtp
from foredraft.methods.mtp.model import Mtp, skeleton
from foredraft.methods.mtp.native import NativeModules, find_native, only_decodes
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.sizing import Sizing
from foredraft.methods.training.trainable import require_one_width
from foredraft.methods.training.vocabulary import Vocabulary
from foredraft.nn.weights import Stored, fill
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)


class MtpMethodConfig(MethodConfig, Unrolling, Vocabulary, Sizing):
    """MTP. A target's own modules are fine-tuned, and one that has none gets new ones."""

    modules: int | None = Field(None, ge=1, le=16)
    """One drafts to any depth, and several draft one token each. Default: the target's, or 1."""

    def engine_method(self, source: TargetSource) -> str | None:
        return None if find_native(source) is None else "mtp"

    def obstacle(self, engine: str, source: TargetSource) -> Obstacle | None:
        if engine == "speculators":
            return Obstacle("MTP goes back into its target", "use --for vllm")
        if self.draft_vocab or self.draft_vocab_size not in (None, source.spec.vocabulary):
            fix = "drop --draft-vocab-size and --draft-vocab"
            return Obstacle("it uses the target's whole head", fix)
        return None

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        spec = source.spec
        native = find_native(source)
        self.check_vocabulary(spec)
        require_one_width(spec, "MTP")
        self.layer(spec)  # raises if the sizes that were given do not fit together
        modules = self.modules or (native.count if native else 1)
        unrolling_options = self.model_fields_set & {"ttt_steps", "ttt_start"}
        if modules > 1 and unrolling_options:
            option = flag(min(unrolling_options))
            raise ForedraftError(f"{option} unrolls one module; drop it, or give --modules 1")
        if native is None:
            log.warning(
                "%s has no MTP modules. No current serving engine runs new ones on such a family, "
                "so only foredraft will decode with them.",
                spec.name,
            )
        else:
            self._check_fine_tuning(native, modules)
            log.info("Fine-tuning %d of the target's %d MTP modules.", modules, native.count)
        return ()

    def _check_fine_tuning(self, native: NativeModules, modules: int) -> None:
        if native.is_whole_model:
            raise only_decodes(native.source)
        sizing_options = self.model_fields_set & Sizing.model_fields.keys()
        if sizing_options:
            option = flag(min(sizing_options))
            raise ForedraftError(f"the target's MTP modules have their own sizes; drop {option}")
        if modules > native.count:
            raise ForedraftError(
                f"{native.source.spec.name} has {native.count} MTP modules; lower --modules"
            )
        native.tensors(modules)  # a fault in them should not wait for the data to be written

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableMtp:
        native = find_native(source)
        vocabulary = self.vocabulary(target.spec, token_counts)
        if native is None:
            return self._new_modules(source, target, vocabulary)
        # The default draft vocabulary would lose tokens that the modules draft already.
        if not (self.draft_vocab_size or self.draft_vocab):
            vocabulary = torch.arange(target.spec.vocabulary)
        return self._native_modules(native, target, vocabulary)

    def _new_modules(
        self, source: TargetSource, target: EmbeddingAndHead, vocabulary: Tensor
    ) -> TrainableMtp:
        shape, rope = self.layer(target.spec)
        config = MtpConfig(
            shape=shape,
            rope=rope,
            modules=self.modules or 1,
            vocabulary=target.spec.vocabulary,
            draft_vocabulary=len(vocabulary),
        )
        return TrainableMtp(Mtp(config, source.config), vocabulary, target, self).start_anew()

    def _native_modules(
        self, native: NativeModules, target: EmbeddingAndHead, vocabulary: Tensor
    ) -> TrainableMtp:
        config = native.config(len(vocabulary), self.modules)
        model = skeleton(config, native.source)
        stored = native.tensors(config.modules)
        if model.lm_head is not None:
            stored["lm_head.weight"] = Stored.of(Path(), "lm_head", target.head(vocabulary).weight)
        model = fill(model, stored, target.kernels.device)
        return TrainableMtp(model, vocabulary, target, self).resumed()
