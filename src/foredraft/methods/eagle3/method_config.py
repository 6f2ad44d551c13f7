"""EAGLE-3's training options, and the new drafter that they describe."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.base import MethodConfig
from foredraft.methods.checkpoint.aux_layers import (
    aux_layers_fit,
    check_given_aux_layers,
    late_aux_layers,
)
from foredraft.methods.checkpoint.engine_targets import Obstacle
from foredraft.methods.eagle3.config import Eagle3Config, engine_aux_layers
from foredraft.methods.eagle3.loss import Eagle3Objective, TrainableEagle3
from foredraft.methods.eagle3.model import Eagle3
from foredraft.methods.eagle3.obstacles import find_obstacle
from foredraft.methods.training.sizing import Sizing, warn_if_engines_reject
from foredraft.methods.training.vocabulary import Vocabulary
from foredraft.nn.attention.latent import Latent
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec
from foredraft.targets.source import TargetSource


class Eagle3MethodConfig(MethodConfig, Eagle3Objective, Vocabulary, Sizing):
    """A new EAGLE-3 drafter."""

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
    """Norm each aux hidden state before mixing them (EAGLE-3.1)."""
    norm_output: bool = False
    """Feed back the state after the final norm (EAGLE-3.1)."""
    norm_before_fc: bool = False
    """One norm across all aux hidden states. Needs --no-fc-norm."""
    norm_before_residual: bool = False
    """Carry the normed state along the residual path. SGLang and TensorRT-LLM ignore this."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.fc_norm and self.norm_before_fc:
            raise ValueError("--norm-before-fc replaces the norm of each tap; add --no-fc-norm")
        if self.eh_proj_before_attn and self.norm_before_residual:
            raise ValueError("--eh-proj-before-attn has no --norm-before-residual; drop one")
        if self.decoder_type == "mla" and self.num_key_value_heads:
            raise ValueError("mla has a key for each head; drop --num-key-value-heads")
        if self.decoder_type == "mla" and self.sliding_window:
            raise ValueError("mla has no --sliding-window; drop one")
        has_lora_rank = self.q_lora_rank is not None or self.kv_lora_rank is not None
        if self.decoder_type != "mla" and has_lora_rank:
            raise ValueError("--q-lora-rank and --kv-lora-rank need --decoder-type mla; add it")
        return self

    def default_aux_layers(self, source: TargetSource) -> tuple[int, ...]:
        return self._aux_layers(source.spec)

    def for_unnamed_aux_layers(self, source: TargetSource) -> Self:
        target_layers = source.spec.layers
        engine_default = _fit_to_depth(engine_aux_layers(target_layers), target_layers)
        return self.model_copy(update={"taps": self.taps or engine_default})

    def engine_method(self, source: TargetSource) -> str:
        return "eagle3"

    def defaults_for(self, engine: str, source: TargetSource) -> dict[str, Any]:
        if engine != "llamacpp":
            return {}
        defaults: dict[str, Any] = {"fc_norm": False}
        layers = source.spec.layers
        if layers >= 3 and layers in self._aux_layers(source.spec):  # a shallow target's default
            defaults["taps"] = (layers - 3, layers - 2, layers - 1)
        return defaults

    def obstacle(self, engine: str, source: TargetSource) -> Obstacle | None:
        return find_obstacle(engine, self._config(source.spec, draft_vocabulary=1), source.spec)

    def prepare(self, source: TargetSource) -> tuple[int, ...]:
        self.check_vocabulary(source.spec)
        config = self._config(source.spec, draft_vocabulary=1)  # no check depends on its size
        if not config.latent:
            warn_if_engines_reject(config.shape)
        return config.taps

    def trainable(
        self, source: TargetSource, target: EmbeddingAndHead, token_counts: Tensor
    ) -> TrainableEagle3:
        ids = self.vocabulary(target.spec, token_counts)
        config = self._config(target.spec, len(ids))
        # A resumed run may switch to the target's head count after `prepare` has checked its own.
        if self._copies_target_attention and not config.latent:
            warn_if_engines_reject(config.shape)
        return TrainableEagle3(Eagle3(config), ids, target, self).start_anew()

    def _config(self, spec: TargetSpec, draft_vocabulary: int) -> Eagle3Config:
        """The architecture that these options give for a target."""
        embedding_width, _ = spec.end_widths
        width = self.hidden_size or embedding_width
        if width > embedding_width:
            raise ForedraftError(
                f"--hidden-size exceeds the target's; give at most {embedding_width}"
            )
        shape, rope = self.layer(spec, width)
        latent = None
        if self.decoder_type == "mla":
            latent = self._latent(shape)
            shape = replace(shape, head_dim=latent.dim, kv_heads=shape.heads)
            if not self.rope_parameters:
                rope = Rope(rope_theta=rope.rope_theta)
        return Eagle3Config(
            shape=shape,
            rope=rope,
            layers=self.layers,
            taps=self._aux_layers(spec),
            target_width=spec.shape.width,
            vocabulary=spec.vocabulary,
            draft_vocabulary=draft_vocabulary,
            own_embedding=shape.width != embedding_width,
            latent=latent,
            windows=(self.sliding_window,) * self.layers,
            eh_proj_before_attn=self.eh_proj_before_attn,
            fc_norm=self.fc_norm,
            norm_before_fc=self.norm_before_fc,
            norm_before_residual=self.norm_before_residual,
            norm_output=self.norm_output,
        )

    def _latent(self, shape: LayerShape) -> Latent:
        """The sizes of MLA. By default they have DeepSeek-V3's proportions to a head."""
        head_dim = shape.head_dim
        q_lora_rank: int | None = self.q_lora_rank
        if q_lora_rank is None:
            q_lora_rank = min(12 * head_dim, shape.width)
        elif q_lora_rank == 0:
            q_lora_rank = None  # the queries are projected directly
        return Latent(
            q_lora_rank=q_lora_rank,
            kv_lora_rank=self.kv_lora_rank or 4 * head_dim,
            qk_nope_head_dim=head_dim,
            qk_rope_head_dim=max(2, head_dim // 4 * 2),  # half a head, rounded down to even
            v_head_dim=head_dim,
        )

    def _aux_layers(self, spec: TargetSpec) -> tuple[int, ...]:
        if self.taps is not None:
            return check_given_aux_layers(self.taps, spec)
        return _fit_to_depth(late_aux_layers(spec.layers), spec.layers)


def _fit_to_depth(aux_layers: tuple[int, ...], target_layers: int) -> tuple[int, ...]:
    """`aux_layers`, or if the target is too shallow for them, its first, middle and last states."""
    if aux_layers_fit(aux_layers, target_layers):
        return aux_layers
    return tuple(sorted({0, target_layers // 2, target_layers}))
