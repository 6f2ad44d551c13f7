"""MTP's training options, and the modules that they describe."""

import logging
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.options import flag
from foredraft.methods.base import MethodConfig
from foredraft.methods.mtp.config import MtpConfig
from foredraft.methods.mtp.loss import TrainableMtp
from foredraft.methods.mtp.model import Mtp
from foredraft.methods.mtp.native import find_native, skeleton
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

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        spec, native = source.spec, find_native(source)
        self.check_vocabulary(spec)
        require_one_width(spec, "MTP")
        self.layer(spec)
        modules = self.modules or (native.count if native else 1)
        for name in self.model_fields_set & {"ttt_steps", "ttt_start"} if modules > 1 else ():
            raise ForedraftError(f"{flag(name)} unrolls one module; drop it, or give --modules 1")
        if native is None:
            log.warning(
                "%s has no MTP modules. No current serving engine runs new ones on such a family, "
                "so only foredraft will decode with them.",
                spec.name,
            )
            return ()
        for name in self.model_fields_set & Sizing.model_fields.keys():
            raise ForedraftError(
                f"the target's MTP modules have their own sizes; drop {flag(name)}"
            )
        if modules > native.count:
            raise ForedraftError(f"{spec.name} has {native.count} MTP modules; lower --modules")
        native.tensors(modules)  # a fault in them should not wait for the data to be written
        log.info("Fine-tuning %d of the target's %d MTP modules.", modules, native.count)
        return ()

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableMtp:
        spec, native = target.spec, find_native(source)
        ids = self.vocabulary(spec, token_counts)
        if native is None:
            config = MtpConfig(*self.layer(spec), self.modules or 1, spec.vocabulary, len(ids))
            return TrainableMtp(Mtp(config, source.config), ids, target, self).start_anew()
        # Pruning would lose guesses that the modules make already.
        if not (self.draft_vocab_size or self.draft_vocab):
            ids = torch.arange(spec.vocabulary)
        model = skeleton(native.config(len(ids), self.modules), source)
        stored = native.tensors(model.config.modules)
        if model.lm_head is not None:
            stored["lm_head.weight"] = Stored.of(Path(), "lm_head", target.head(ids).weight)
        return TrainableMtp(fill(model, stored, target.kernels.device), ids, target, self).resumed()
