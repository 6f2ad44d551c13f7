"""A target's config, as the `TargetSpec` that every tier and method works from."""

import copy
import math
from pathlib import Path
from typing import Any

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.targets.end_tokens import read_end_tokens
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import TargetSpec, UnsupportedModel
from foredraft.targets.quiet import fix_for, quiet, summary

_UNBOUNDED_CONTEXT = 1 << 20  # recurrent and ALiBi models state none
# Fields of generation_config.json, each with the value that turns it off.
_PROCESSORS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "num_beams": 1}
_PROCESSORS |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), 0)


class ModelConfig:
    """transformers' reading of a folder's config.json, which fills in each family's defaults."""

    def __init__(self, name: str, folder: Path, trust_remote_code: bool) -> None:
        import transformers

        self.name, self.folder, self.trusted = name, folder, trust_remote_code
        stored = read_json(folder / "config.json")
        self.remote = _runs_remote_code(name, stored, trust_remote_code)
        try:
            with quiet():
                self.whole = transformers.AutoConfig.from_pretrained(
                    folder, trust_remote_code=trust_remote_code
                )
                self.text = self.whole.get_text_config(decoder=True)
        except Exception as error:  # its validators raise many types
            raise ForedraftError(
                f"transformers rejects the config of {name} ({summary(error)}); restore config.json"
            ) from None
        self.quantised = bool(stored.get("quantization_config"))
        self.auto_class, self.sees_images = self._choose_class(stored)

    def skeleton(self) -> Any:
        """The model on the meta device, where it takes no memory."""
        try:
            with quiet(), torch.device("meta"):
                return self.auto_class.from_config(
                    copy.deepcopy(self.whole), dtype=torch.float32, trust_remote_code=self.trusted
                ).eval()
        except Exception as error:  # a model's constructor may raise anything
            fix = fix_for(error, "check its config.json")
            raise ForedraftError(
                f"transformers cannot build {self.name} ({summary(error)}); {fix}"
            ) from None

    def spec(self) -> TargetSpec:
        try:
            parts = find_parts(self.skeleton())
        except UnsupportedModel as reason:
            raise self.refusal(str(reason)) from None
        if "lsh" in getattr(self.text, "attn_layers", ()):  # too far out for the check at load
            raise self.refusal("its attention hashes at random")
        layer, kind = self._last_attention_layer()
        vocabulary, final_width = parts.head.weight.shape
        shape = _shape(layer, _number(layer, "hidden_size") or final_width)
        limits = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
        return TargetSpec(
            name=self.name,
            family=self.whole.model_type,
            vocabulary=vocabulary,
            context=_number(layer, *limits) or _UNBOUNDED_CONTEXT,
            layers=len(parts.layers),
            shape=shape,
            rope=_plain_rope(layer, kind, shape.head_dim),
            end_widths=(parts.embedding.weight.shape[1], final_width),
            end_tokens=self._end_tokens(),
            sees_images=self.sees_images,
            embedding_scale=_embedding_scale(parts.embedding, self.text),
        )

    def refusal(self, reason: str) -> ForedraftError:
        return ForedraftError(
            f"target {self.name}, of type {self.whole.model_type}, cannot be decoded exactly, "
            f"since {reason}; use another model"
        )

    @property
    def layer_kinds(self) -> list[str]:
        return list(getattr(self.text, "layer_types", None) or ())

    @property
    def cross_attends(self) -> bool:
        return self.sees_images and bool(getattr(self.text, "cross_attention_layers", None))

    @property
    def placeholders(self) -> set[int | None]:
        """The tokens that stand for an image's or a video's features."""
        holders = (self.whole, getattr(self.whole, "vision_config", None))
        names = ("image_token_id", "image_token_index", "video_token_id")
        return {getattr(holder, name, None) for holder in holders for name in names}

    def ignored_settings(self) -> list[str]:
        """What would change even `generate`'s greedy text, and does not change ours."""
        stated = self._generation()
        return [
            name for name, off in _PROCESSORS.items() if stated.get(name) not in (None, [], off)
        ]

    @property
    def rope_switch(self) -> int | None:
        """LongRoPE turns every position by other angles once the text is longer than this."""
        layer, kind = self._last_attention_layer()
        rope = _rope_fields(layer, kind)
        if rope.get("rope_type") != "longrope":
            return None
        switch: int = rope["original_max_position_embeddings"]
        return switch if switch < layer.max_position_embeddings else None

    @property
    def last_attention_index(self) -> int:
        full = [index for index, kind in enumerate(self.layer_kinds) if kind == "full_attention"]
        return full[-1] if full else -1

    def _last_attention_layer(self) -> tuple[Any, str | None]:
        """That layer's config and type. Asking the whole for a field that varies would raise."""
        kinds, index = self.layer_kinds, self.last_attention_index
        varies = getattr(self.text, "is_heterogeneous", False)
        layer = self.text.per_layer_config[index] if varies else self.text
        return layer, kinds[index] if kinds else None

    def _choose_class(self, stored: dict[str, Any]) -> tuple[Any, bool]:
        import transformers
        from transformers.models.auto import modeling_auto as auto

        text, vision = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
        kind, named = self.whole.model_type, stored.get("architectures") or [None]
        if self.remote and vision.__name__ in stored["auto_map"]:
            return vision, True
        if self.remote:
            return text, False
        text_class = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
        vision_class = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
        if self.whole.is_encoder_decoder and named[0] != text_class:
            raise self.refusal("it is an encoder-decoder model")
        if vision_class and (named[0] != text_class or text_class == vision_class):
            return vision, True
        if not text_class:
            raise self.refusal("it is not a causal language model")
        return text, False

    def _generation(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    def _end_tokens(self) -> tuple[int, ...]:
        default = getattr(self.whole, "eos_token_id", None)
        if default is None:
            default = getattr(self.text, "eos_token_id", None)
        stored = read_json(self.folder / "config.json")
        return read_end_tokens(self.name, stored, self._generation(), default)


def _runs_remote_code(name: str, stored: dict[str, Any], trusted: bool) -> bool:
    import transformers

    kind, own_code = stored.get("model_type"), stored.get("auto_map") or {}
    if "draft_vocab_size" in stored:
        raise ForedraftError(f"{name} is a drafter; name its target, and pass it as --drafter")
    if trusted and any(key.startswith("AutoModel") for key in own_code):
        return True
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return False
    if own_code:
        raise ForedraftError(
            f"target {name} needs the Python code that comes with it; "
            "if you trust that code, pass --trust-remote-code"
        )
    raise ForedraftError(
        f"target {name} has model type {kind!r}, which transformers {transformers.__version__} "
        "does not know; upgrade transformers"
    )


def _number(config: Any, *names: str) -> int | None:
    """The first of these fields that is set. Of a list with one for each layer, the last."""
    for name in names:
        value = getattr(config, name, None)
        value = value[-1] if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return None


def _embedding_scale(embedding: Any, config: Any) -> float:
    """Gemma and BART scale in the embedding module, and Granite after it, by a config field."""
    scales = [getattr(embedding, name, None) for name in ("scalar_embed_scale", "embed_scale")]
    scales.append(getattr(config, "embedding_multiplier", None))
    return next((float(scale) for scale in scales if isinstance(scale, int | float)), 1.0)


def _shape(layer: Any, width: int) -> LayerShape:
    heads = _number(layer, "num_attention_heads") or max(1, width // 64)
    latent = _number(layer, "kv_lora_rank")  # MLA's head_dim is only the rotated part
    dim = _number(layer, "v_head_dim" if latent else "head_dim") or max(2, width // heads)
    kv_heads = _number(layer, "num_key_value_heads", "num_kv_heads") or heads
    # Where every layer is a mixture, the experts that one token uses stand in for its MLP.
    experts = _number(layer, "num_experts_per_tok") or 1
    active = experts * (_number(layer, "moe_intermediate_size") or 0)
    mlp_width = _number(layer, "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
    names = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps")
    eps = next(filter(None, (getattr(layer, name, None) for name in names)), 1e-6)
    return LayerShape(
        width=width,
        mlp_width=mlp_width or active or 4 * width,
        heads=heads,
        kv_heads=math.gcd(heads, kv_heads),
        head_dim=dim + dim % 2,
        eps=eps,
    )


def _rope_fields(layer: Any, kind: str | None) -> dict[str, Any]:
    fields = getattr(layer, "rope_parameters", None) or {}
    keyed = {key: value for key, value in fields.items() if isinstance(value, dict)}
    return (keyed.get(kind) or [*keyed.values()][-1]) if keyed else fields


def _plain_rope(layer: Any, kind: str | None, dim: int) -> Rope:
    """A drafter is trained on short texts, so it has no use for a stretched context."""
    fields = _rope_fields(layer, kind)
    share = fields.get("partial_rotary_factor") or 1
    partial = share < 1 and dim * share >= 2 and not _number(layer, "kv_lora_rank")
    return Rope(
        rope_type="proportional" if fields.get("rope_type") == "proportional" else "default",
        rope_theta=fields.get("rope_theta") or Rope().rope_theta,
        partial_rotary_factor=share if partial else None,
    )
