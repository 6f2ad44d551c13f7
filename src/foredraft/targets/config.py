"""A target's config, and the `TargetSpec` that every tier and method works from."""

import copy
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import read_json
from foredraft.targets.end_tokens import read_end_tokens
from foredraft.targets.gguf.config import read_config
from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.header import damaged
from foredraft.targets.hf.hub_kernels import hub_kernel_policy
from foredraft.targets.hf.parts import find_parts
from foredraft.targets.interface import TargetSpec, UnsupportedModel
from foredraft.targets.layer_config import (
    read_layer_shape,
    read_rope_parameters,
    read_size,
    read_unscaled_rope,
)
from foredraft.targets.quiet import fix_for, quiet, summary

_CONTEXT_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
_UNBOUNDED_CONTEXT = 1 << 20  # recurrent and ALiBi models state none
# The fields of generation_config.json that we do not apply, each with the value that turns it off.
_UNAPPLIED_SETTINGS = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "suppress_tokens": 0,
    "begin_suppress_tokens": 0,
    "bad_words_ids": 0,
}


class ModelConfig:
    """transformers' reading of a config.json or a GGUF file, with each family's defaults.

    Attributes:
        stored: What config.json holds, or the same for a GGUF file.
        gguf: The GGUF file, if the model is one.
        whole: The top-level transformers config.
        text: Its language model's part, which is `whole` itself for a text-only model.
        trusted: Whether the user allows the code that comes with the model to run.
        remote: Whether that code is what defines the model.
        hub_kernels: Whether the user allows transformers to download kernels from the Hub.
        quantised: Whether the checkpoint is pre-quantised, for one of transformers' quantisers.
        rounds_activations: Whether its matmuls may, as those of quantised weights do.
        auto_class: The `AutoModelFor...` class that loads it.
    """

    def __init__(
        self,
        name: str,
        folder: Path,
        trust_remote_code: bool,
        hub_kernels: bool = False,
        gguf: GgufFile | None = None,
    ) -> None:
        import transformers

        self.name = name
        self.folder = folder
        self.trusted = trust_remote_code
        self.hub_kernels = hub_kernels
        self.gguf = gguf
        stored = read_config(gguf) if gguf else read_json(folder / "config.json")
        self.stored = stored
        if "draft_vocab_size" in stored:
            raise ForedraftError(f"{name} is a drafter; name its target, and pass it as --drafter")
        self.remote = _runs_remote_code(name, stored, trust_remote_code)
        try:
            with quiet():
                if gguf:
                    self.whole = transformers.AutoConfig.for_model(**copy.deepcopy(stored))
                else:
                    self.whole = transformers.AutoConfig.from_pretrained(
                        folder, trust_remote_code=trust_remote_code
                    )
                self.text = self.whole.get_text_config(decoder=True)
        except Exception as error:  # its validators raise many types
            if gguf:
                raise damaged(name, f"transformers rejects its sizes: {summary(error)}") from None
            raise ForedraftError(
                f"transformers rejects the config of {name} ({summary(error)}); restore config.json"
            ) from None
        self.quantised = bool(stored.get("quantization_config"))
        self.rounds_activations = self.quantised or bool(gguf and gguf.is_quantised)
        self.sees_images = self._loads_as_vision_model(stored)
        if self.sees_images:
            self.auto_class = transformers.AutoModelForImageTextToText
        else:
            self.auto_class = transformers.AutoModelForCausalLM

    def hub_kernel_policy(self) -> AbstractContextManager[None]:
        """The context in which transformers may build, load or first run this model."""
        return hub_kernel_policy(self.name, allowed=self.hub_kernels)

    def cut_down(self, **sizes: int) -> Self:
        """The config of the same text-only model, with these fields lowered to at most these."""
        smaller = copy.copy(self)
        smaller.whole = smaller.text = copy.deepcopy(self.whole)
        for name, size in sizes.items():
            setattr(smaller.whole, name, min(size, getattr(self.whole, name)))
        if self.layer_kinds:
            smaller.whole.layer_types = self.layer_kinds[: smaller.whole.num_hidden_layers]
        return smaller

    def skeleton(self, **options: Any) -> Any:
        """The HF model on the meta device, where it takes no memory."""
        with self.hub_kernel_policy():  # some models' constructors download kernels
            try:
                with quiet(), torch.device("meta"):
                    model = self.auto_class.from_config(
                        copy.deepcopy(self.whole),
                        dtype=torch.float32,
                        trust_remote_code=self.trusted,
                        **options,
                    )
                    return model.eval()
            except Exception as error:  # a model's constructor may raise anything
                fix = fix_for(error, "restore it" if self.gguf else "check its config.json")
                raise ForedraftError(
                    f"transformers cannot build {self.name} ({summary(error)}); {fix}"
                ) from None

    def spec(self) -> TargetSpec:
        """The target's sizes, read from its skeleton and its last full-attention layer's config."""
        try:
            parts = find_parts(self.skeleton())
        except UnsupportedModel as reason:
            raise self.refusal(str(reason)) from None
        # Reformer's LSH attention shows only on texts that are longer than the probe's.
        if "lsh" in getattr(self.text, "attn_layers", ()):
            raise self.refusal("its attention hashes at random")
        layer_config, layer_type = self._last_attention_layer()
        vocabulary, final_width = parts.head.weight.shape
        embedding_width = parts.embedding.weight.shape[1]
        width = read_size(layer_config, "hidden_size") or final_width
        shape = read_layer_shape(layer_config, width)
        return TargetSpec(
            name=self.name,
            family=self.whole.model_type,
            vocabulary=vocabulary,
            context=read_size(layer_config, *_CONTEXT_FIELDS) or _UNBOUNDED_CONTEXT,
            layers=len(parts.layers),
            shape=shape,
            rope=read_unscaled_rope(layer_config, layer_type, shape.head_dim),
            end_widths=(embedding_width, final_width),
            end_tokens=self._end_tokens(),
            sees_images=self.sees_images,
            embedding_scale=_embedding_scale(parts.embedding, self.text),
        )

    def refusal(self, reason: str) -> ForedraftError:
        """The error for a model that no tier can run."""
        return ForedraftError(
            f"target {self.name}, of type {self.whole.model_type}, cannot be decoded exactly, "
            f"since {reason}; use another model"
        )

    @property
    def layer_kinds(self) -> list[str]:
        """The config's `layer_types`, such as "full_attention". Empty if it has none."""
        return list(getattr(self.text, "layer_types", None) or ())

    @property
    def has_mrope(self) -> bool:
        """Whether its positions have several axes, as for images."""
        return "mrope_section" in (getattr(self.text, "rope_parameters", None) or {})

    @property
    def cross_attends(self) -> bool:
        """Whether it reads images through cross-attention layers, as Mllama does."""
        return self.sees_images and bool(getattr(self.text, "cross_attention_layers", None))

    @property
    def placeholders(self) -> set[int | None]:
        """The ids of the tokens that stand for an image's or a video's embeddings."""
        configs = (self.whole, getattr(self.whole, "vision_config", None))
        names = ("image_token_id", "image_token_index", "video_token_id")
        return {getattr(config, name, None) for config in configs for name in names}

    def ignored_settings(self) -> list[str]:
        """The generation config's fields that change `generate`'s greedy text, and not ours."""
        stated = self._generation_config()
        return [
            name
            for name, off_value in _UNAPPLIED_SETTINGS.items()
            if stated.get(name) not in (None, [], off_value)
        ]

    @property
    def rope_switch(self) -> int | None:
        """The text length past which LongRoPE uses its long frequencies, at every position."""
        layer_config, layer_type = self._last_attention_layer()
        rope = read_rope_parameters(layer_config, layer_type)
        if rope.get("rope_type") != "longrope":
            return None
        length: int = rope["original_max_position_embeddings"]
        return length if length < layer_config.max_position_embeddings else None

    @property
    def last_attention_index(self) -> int:
        """The index of the last full-attention layer, or -1 if the config marks none."""
        full = [index for index, kind in enumerate(self.layer_kinds) if kind == "full_attention"]
        return full[-1] if full else -1

    def _last_attention_layer(self) -> tuple[Any, str | None]:
        """The config and the type of the last full-attention layer."""
        index = self.last_attention_index
        layer_type = self.layer_kinds[index] if self.layer_kinds else None
        # Where a field varies by layer, reading it from the model's config would raise.
        if getattr(self.text, "is_heterogeneous", False):
            return self.text.per_layer_config[index], layer_type
        return self.text, layer_type

    def _loads_as_vision_model(self, stored: dict[str, Any]) -> bool:
        """True for `AutoModelForImageTextToText`, and False for `AutoModelForCausalLM`.

        Raises if neither class can decode it.
        """
        from transformers.models.auto import modeling_auto

        if self.remote:
            return "AutoModelForImageTextToText" in stored["auto_map"]
        model_type = self.whole.model_type
        text_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        vision_class = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
        architectures = stored.get("architectures")
        saved_class = architectures[0] if architectures else None
        if self.whole.is_encoder_decoder and saved_class != text_class:
            raise self.refusal("it is an encoder-decoder model")
        if vision_class and (saved_class != text_class or text_class == vision_class):
            return True
        if not text_class:
            raise self.refusal("it is not a causal language model")
        return False

    def _generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() and not self.gguf else {}

    def _end_tokens(self) -> tuple[int, ...]:
        family_default = getattr(self.whole, "eos_token_id", None)
        if family_default is None:
            family_default = getattr(self.text, "eos_token_id", None)
        return read_end_tokens(self.name, self.stored, self._generation_config(), family_default)


def _runs_remote_code(name: str, stored: dict[str, Any], trusted: bool) -> bool:
    """Whether the model's own code defines it. Raises if neither that nor transformers may."""
    import transformers

    model_type = stored.get("model_type")
    auto_map = stored.get("auto_map") or {}
    if trusted and any(key.startswith("AutoModel") for key in auto_map):
        return True
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return False
    if auto_map:
        raise ForedraftError(
            f"target {name} needs the Python code that comes with it; "
            "if you trust that code, pass --trust-remote-code"
        )
    raise ForedraftError(
        f"target {name} has model type {model_type!r}, which transformers "
        f"{transformers.__version__} does not know; upgrade transformers"
    )


def _embedding_scale(embedding: Any, config: Any) -> float:
    """What the model multiplies its embeddings by.

    Gemma and BART scale in the embedding module, and Granite after it, by a config field.
    """
    candidates = (
        getattr(embedding, "scalar_embed_scale", None),
        getattr(embedding, "embed_scale", None),
        getattr(config, "embedding_multiplier", None),
    )
    for scale in candidates:
        if isinstance(scale, int | float):
            return float(scale)
    return 1.0
