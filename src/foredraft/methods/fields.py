"""What the methods' files have in common: Llama's size fields, and the draft vocabulary."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError
from torch import Tensor

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.options import describe
from foredraft.methods.objective import ids_of
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import Ends, TargetSpec

VOCABULARY_MAPS = ("d2t", "t2d")  # t2d says nothing that d2t does not


class Fields(BaseModel):
    @classmethod
    def read(cls, raw: Mapping[str, Any]) -> Self:
        return cls.model_validate({key: value for key, value in raw.items() if value is not None})


class LlamaFields(Fields):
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
        )


def write_sizes(shape: LayerShape, rope: Rope, layers: int, target: Ends) -> dict[str, Any]:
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
    """Turns a complaint about a drafter's config into one line."""
    try:
        yield
    except (ValueError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else first_line(error)
        raise ForedraftError(
            f"drafter {name} has an unsupported config ({cause}); mend it or train another"
        ) from None


def check_sizes(name: str, spec: TargetSpec, **sizes: tuple[int, int]) -> None:
    """Each is (the drafter's, the target's)."""
    for what, (ours, theirs) in sizes.items():
        if ours != theirs:
            raise ForedraftError(
                f"drafter {name} was made for another target: its {what.replace('_', ' ')} is "
                f"{ours}, and that of {spec.name} is {theirs}; name its own target, or train a "
                "drafter for this one"
            )


def taps_fit(taps: tuple[int, ...], target_layers: int) -> bool:
    return bool(taps) and list(taps) == sorted(set(taps) & set(range(target_layers + 1)))


def check_given_taps(taps: tuple[int, ...], spec: TargetSpec) -> tuple[int, ...]:
    if not taps_fit(taps, spec.layers):
        raise ForedraftError(
            f"--taps {list(taps)} do not fit the {spec.layers} layers of {spec.name}; "
            f"give distinct, ascending numbers from 0 to {spec.layers}"
        )
    return taps


def check_saved_taps(name: str, taps: tuple[int, ...], spec: TargetSpec) -> tuple[int, ...]:
    if not taps_fit(taps, spec.layers):
        raise ForedraftError(
            f"drafter {name} taps layers {list(taps)}, which are not ascending within the "
            f"{spec.layers} of {spec.name}; name the target that it was made for"
        )
    return taps


def read_vocabulary(name: str, stored: Mapping[str, Stored], size: int, spec: TargetSpec) -> Tensor:
    """The target's id for each of the head's `size` rows."""
    owner = f"drafter {name}"
    if "d2t" not in stored:
        if size != spec.vocabulary:
            raise ForedraftError(
                f"{owner} lacks the tensor d2t, which maps its vocabulary; restore it"
            )
        return torch.arange(size)
    if stored["d2t"].shape != (size,):
        raise ForedraftError(f"{owner} has a d2t that is not {size} integers; restore it")
    return ids_of(owner, stored["d2t"].read(), spec)


def write_vocabulary(ids: Tensor, spec: TargetSpec) -> dict[str, Tensor]:
    ids = ids.cpu()
    if torch.equal(ids, torch.arange(spec.vocabulary)):
        return {}
    return {
        "d2t": ids - torch.arange(len(ids)),
        "t2d": torch.isin(torch.arange(spec.vocabulary), ids),
    }
