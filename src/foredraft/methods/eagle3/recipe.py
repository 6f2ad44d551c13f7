"""EAGLE-3's training options, and the new drafter that they describe."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.eagle3.config import Eagle3Config, default_taps, taps_fit
from foredraft.methods.eagle3.loss import Eagle3Student, Objective
from foredraft.methods.interface import Recipe
from foredraft.methods.sizing import Sizing
from foredraft.targets.interface import Ends, TargetSpec


class Eagle3Recipe(Recipe, Objective, Sizing):
    """EAGLE-3."""

    layers: int = Field(1, ge=1, le=16)
    """Decoder layers, each the size of one of the target's."""
    taps: tuple[int, ...] | None = None
    """Target layers whose inputs the drafter reads, ascending. Default: 2, L/2 and L-3."""
    draft_vocab_size: int | None = Field(None, ge=1)
    """How many of the answers' commonest tokens it can guess. Default: by the target's size."""
    fc_norm: bool = True
    """Norm each tap before mixing them (EAGLE-3.1)."""
    norm_output: bool = False
    """Feed back the state after the final norm (EAGLE-3.1)."""
    norm_before_fc: bool = False
    """One norm across all taps. Needs --no-fc-norm."""
    norm_before_residual: bool = False
    """Carry the normed state along the residual path. SGLang and TensorRT-LLM ignore this."""

    @model_validator(mode="after")
    def _one_input_norm(self) -> Self:
        if self.fc_norm and self.norm_before_fc:
            raise ValueError("--norm-before-fc replaces the norm of each tap; add --no-fc-norm")
        return self

    def choose_taps(self, spec: TargetSpec) -> tuple[int, ...]:
        self.layer(spec)
        if set(spec.end_widths) != {spec.shape.width}:
            raise ForedraftError(
                f"the embedding or head of {spec.name} is not as wide as its layers, which "
                "EAGLE-3 needs; use --drafter suffix"
            )
        if (self.draft_vocab_size or 0) > spec.vocabulary:
            raise ForedraftError(
                f"--draft-vocab-size {self.draft_vocab_size} exceeds the target's vocabulary; "
                f"give at most {spec.vocabulary}"
            )
        if self.taps is None:
            # A target too shallow for the usual taps gives its first, middle and last states.
            usual, ends = default_taps(spec.layers), {0, spec.layers // 2, spec.layers}
            return usual if taps_fit(usual, spec.layers) else tuple(sorted(ends))
        if not taps_fit(self.taps, spec.layers):
            raise ForedraftError(
                f"--taps {list(self.taps)} do not fit {spec.name}; "
                f"give distinct, ascending numbers from 0 to {spec.layers}"
            )
        return self.taps

    def student(self, target: Ends, token_counts: Tensor) -> Eagle3Student:
        spec = target.spec
        # The head should cost about as much as the layer, so narrow drafters get a short one.
        usual = 8192 if spec.shape.width < 2048 else 32000
        # Ties, as among unseen tokens, go to low ids, which tokenizers give to common tokens.
        commonest = token_counts.sort(descending=True, stable=True).indices
        ids = commonest[: self.draft_vocab_size or usual].sort().values
        shape, rope = self.layer(spec)
        config = Eagle3Config(
            shape=shape,
            rope=rope,
            layers=self.layers,
            taps=self.choose_taps(spec),
            draft_vocabulary=len(ids),
            fc_norm=self.fc_norm,
            norm_before_fc=self.norm_before_fc,
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
        )
        return Eagle3Student(config, ids, target, self)
