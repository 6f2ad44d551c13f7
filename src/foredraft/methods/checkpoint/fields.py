"""Reading and writing the fields of config.json that the methods share, most of them Llama's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import located
from foredraft.core.options import describe
from foredraft.nn.attention.latent import Latent
from foredraft.nn.attention.query_scaling import QueryScaling
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec
from foredraft.targets.source import TargetSource


class Fields(BaseModel):
    """The base of a schema for config.json. Keys that it does not name are ignored."""

    @classmethod
    def read(cls, raw: Mapping[str, Any]) -> Self:
        """Validate a config, in which a null counts as an absent key."""
        return cls.model_validate({key: value for key, value in raw.items() if value is not None})


class LlamaFields(Fields):
    """The sizes of a stack of Llama layers, under transformers' names."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    taps: list[int] | None = None  # the aux layers, in our numbering. Only --set gives this key

    @property
    def shape(self) -> LayerShape:
        heads = self.num_attention_heads
        return LayerShape(
            width=self.hidden_size,
            mlp_width=self.intermediate_size,
            heads=heads,
            kv_heads=self.num_key_value_heads or heads,
            head_dim=self.head_dim or self.hidden_size // heads,
            eps=self.rms_norm_eps,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )


class LatentFields(Fields):
    """The sizes of multi-head latent attention."""

    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: int = Field(gt=0, multiple_of=2)
    v_head_dim: PositiveInt

    @property
    def latent(self) -> Latent:
        return Latent(**self.model_dump(include=set(LatentFields.model_fields)))


class QueryScalingFields(Fields):
    """The `llama_4_scaling` section."""

    original_max_position_embeddings: PositiveInt
    beta: float = Field(allow_inf_nan=False)

    @property
    def scaling(self) -> QueryScaling:
        return QueryScaling(self.original_max_position_embeddings, self.beta)


# The keys that the speculators library keeps in `transformer_layer_config`.
_SPECULATORS_LAYER_KEYS = (LlamaFields.model_fields.keys() - {"draft_vocab_size"}) | {
    "max_position_embeddings",
    "model_type",
    "rope_parameters",
    "rope_theta",
    "tie_word_embeddings",
    "use_sliding_window",
}


def write_sizes(
    shape: LayerShape, rope: Rope, layers: int, target: EmbeddingAndHead
) -> dict[str, Any]:
    """The keys of config.json for a stack of Llama layers and their RoPE."""
    return {
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.eps,
        "max_position_embeddings": target.spec.context,
        "vocab_size": target.spec.vocabulary,
        "attention_bias": shape.qkv_bias,
        "tie_word_embeddings": False,  # true would make SGLang use the embedding as the head
        "torch_dtype": str(target.dtype).removeprefix("torch."),
        **rope.to_config(),
    }


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a validation error in the config of drafter `name` into a one-line `ForedraftError`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else first_line(error)
        raise ForedraftError(
            f"drafter {name} has an unsupported config ({cause}); "
            "correct it with --set KEY=VALUE, or train another"
        ) from None


def check_sizes(name: str, spec: TargetSpec, **sizes: tuple[int, int]) -> None:
    """Refuse a drafter whose sizes differ from the target's. Each is (drafter's, target's)."""
    for what, (ours, theirs) in sizes.items():
        if ours != theirs:
            raise ForedraftError(
                f"drafter {name} was made for another target: its {what.replace('_', ' ')} is "
                f"{ours}, and that of {spec.name} is {theirs}; name its own target, or train a "
                "drafter for this one"
            )


def write_windows(windows: Sequence[int | None]) -> dict[str, Any]:
    """The keys of config.json for each layer's sliding window, which is None for full attention."""
    return {
        "layer_types": ["sliding_attention" if size else "full_attention" for size in windows],
        "sliding_window": max(filter(None, windows), default=None),
        "use_sliding_window": any(windows),
    }


def as_speculator(
    written: Mapping[str, Any], kind: str, depth: int, source: TargetSource, **own: Any
) -> dict[str, Any]:
    """Convert a config that we have `written` to the layout of the speculators library.

    `kind` is that library's name for the method, and `own` are the method's top-level settings.
    """
    proposal = {"proposal_type": "greedy", "speculative_tokens": depth}
    verifier = {
        "name_or_path": located(source.spec.name),
        "architectures": source.config.whole.architectures or [],
    }
    return {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": verifier,
        },
        "transformer_layer_config": {
            key: value for key, value in written.items() if key in _SPECULATORS_LAYER_KEYS
        },
        "draft_vocab_size": written.get("draft_vocab_size", written["vocab_size"]),
        "dtype": written["torch_dtype"],
        **own,
    }
