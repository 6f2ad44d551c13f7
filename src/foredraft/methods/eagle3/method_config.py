"""EAGLE-3's training options, and the new drafter that they describe."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.base import MethodConfig
from foredraft.methods.checkpoint.aux_layers import (
    aux_layers_fit,
    check_given_aux_layers,
    late_aux_layers,
)
from foredraft.methods.eagle3.config import Eagle3Config, engine_aux_layers
from foredraft.methods.eagle3.loss import Eagle3Objective, TrainableEagle3
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.training.sizing import Sizing, warn_if_engines_reject
from foredraft.methods.training.vocabulary import Vocabulary
from foredraft.nn.attention.latent import Latent
from foredraft.nn.rope import Rope
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec
from foredraft.targets.source import TargetSource


class Eagle3MethodConfig(MethodConfig, Eagle3Objective, Vocabulary, Sizing):
    """EAGLE-3."""

    layers: int = Field(1, ge=1, le=16)
    """Decoder layers, each the size of one of the target's."""
    taps: tuple[int, ...] | None = None
    """Target layers whose inputs the drafter reads, ascending. Default: L/2, 3L/4 and L-1."""
    hidden_size: int | None = Field(None, ge=2)
    """A width below the target's. The drafter then has an embedding and a head of its own."""
    decoder_type: Literal["llama", "mla"] = "llama"
    """mla is the latent attention of Kimi-K2, DeepSeek and Mistral Large 3."""
    q_lora_rank: int | None = Field(None, ge=0)
    """For mla; 0 projects the queries directly. Default: 12 heads' worth, at most the width."""
    kv_lora_rank: int | None = Field(None, ge=1)
    """For mla. Default: 4 heads' worth."""
    eh_proj_before_attn: bool = False
    """Join embedding and state with a matrix, before plain layers. Only TensorRT-LLM reads it."""
    sliding_window: int | None = Field(None, ge=2)
    """How many positions back it sees. Of the engines, only vLLM honours it."""
    fc_norm: bool = True
    """Norm each tap before mixing them (EAGLE-3.1)."""
    norm_output: bool = False
    """Feed back the state after the final norm (EAGLE-3.1)."""
    norm_before_fc: bool = False
    """One norm across all taps. Needs --no-fc-norm."""
    norm_before_residual: bool = False
    """Carry the normed state along the residual path. SGLang and TensorRT-LLM ignore this."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.fc_norm and self.norm_before_fc:
            raise ValueError("--norm-before-fc replaces the norm of each tap; add --no-fc-norm")
        if self.eh_proj_before_attn and self.norm_before_residual:
            raise ValueError("--eh-proj-before-attn has no --norm-before-residual; drop one")
        if self.decoder_type == "mla" and self.num_key_value_heads:
            raise ValueError("mla has a key for each head; drop --num-key-value-heads")
        if self.decoder_type == "mla" and self.sliding_window:
            raise ValueError("mla has no --sliding-window; drop one")
        if self.decoder_type != "mla" and (self.q_lora_rank, self.kv_lora_rank) != (None, None):
            raise ValueError("--q-lora-rank and --kv-lora-rank need --decoder-type mla; add it")
        return self

    def default_aux_layers(self, source: TargetSource) -> tuple[int, ...]:
        return self._aux_layers(source.spec)

    def for_unnamed_aux_layers(self, source: TargetSource) -> Self:
        usual = _or_ends(engine_aux_layers(source.spec.layers), source.spec.layers)
        return self.model_copy(update={"taps": self.taps or usual})

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        self.check_vocabulary(source.spec)
        config = self._config(source.spec, draft_vocabulary=1)
        if not config.latent:
            warn_if_engines_reject(config.shape)
        return config.taps

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableEagle3:
        ids = self.vocabulary(target.spec, token_counts)
        config = self._config(target.spec, len(ids))
        if self._copies_target_attention and not config.latent:  # `prepare` saw another shape
            warn_if_engines_reject(config.shape)
        return TrainableEagle3(Eagle3(config), ids, target, self).start_anew()

    def _config(self, spec: TargetSpec, draft_vocabulary: int) -> Eagle3Config:
        widest = spec.end_widths[0]
        if (self.hidden_size or 0) > widest:
            raise ForedraftError(f"--hidden-size exceeds the target's; give at most {widest}")
        shape, rope = self.layer(spec, width=self.hidden_size or widest)
        latent = None
        if self.decoder_type == "mla":  # DeepSeek-V3's proportions
            dim, usual = shape.head_dim, min(12 * shape.head_dim, shape.width)
            q_rank = usual if self.q_lora_rank is None else self.q_lora_rank or None
            latent = Latent(q_rank, self.kv_lora_rank or 4 * dim, dim, max(2, dim // 4 * 2), dim)
            shape = replace(shape, head_dim=latent.dim, kv_heads=shape.heads)
            rope = rope if self.rope_parameters else Rope(rope_theta=rope.rope_theta)
        return Eagle3Config(
            shape=shape,
            rope=rope,
            layers=self.layers,
            taps=self._aux_layers(spec),
            target_width=spec.shape.width,
            vocabulary=spec.vocabulary,
            draft_vocabulary=draft_vocabulary,
            own_embedding=shape.width != widest,
            latent=latent,
            windows=(self.sliding_window,) * self.layers,
            eh_proj_before_attn=self.eh_proj_before_attn,
            fc_norm=self.fc_norm,
            norm_before_fc=self.norm_before_fc,
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
        )

    def _aux_layers(self, spec: TargetSpec) -> tuple[int, ...]:
        if self.taps is not None:
            return check_given_aux_layers(self.taps, spec)
        return _or_ends(late_aux_layers(spec.layers), spec.layers)


def _or_ends(aux_layers: tuple[int, ...], layers: int) -> tuple[int, ...]:
    """A target too shallow for `taps` gives its first, middle and last states."""
    return (
        aux_layers
        if aux_layers_fit(aux_layers, layers)
        else tuple(sorted({0, layers // 2, layers}))
    )
