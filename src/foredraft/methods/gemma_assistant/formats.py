"""Gemma 4's assistant on disk, in transformers' layout, which the engines read too."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.gemma_assistant.config import AssistantConfig, Reading
from foredraft.methods.gemma_assistant.model import Assistant
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope
from foredraft.nn.weights import MISMATCH, Stored
from foredraft.targets.source import TargetSource

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_SLIDING = "sliding_attention"
# Tensors by their names in the files, less "model.", and in our model.
_EMBEDDING = "embed_tokens.weight"  # nothing looks tokens up in it. It is there to be the head
_HEAD = "lm_head.weight"
_CENTROIDS = "masked_embedding.centroids.weight"
_OUR_CENTROIDS = "lm_head.centroids.weight"
_ORDERING = "masked_embedding.token_ordering"


class _TextConfig(fields.Fields):
    """The keys of `text_config`. Head sizes and KV heads can only be the target's."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    layer_types: list[Literal["full_attention", "sliding_attention"]] = Field(min_length=1)
    rope_parameters: dict[str, dict[str, Any]]  # by layer type
    sliding_window: PositiveInt = 512
    rms_norm_eps: PositiveFloat = 1e-6
    # Variants that are not implemented.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False


class _ConfigJson(fields.Fields):
    """The keys of config.json, with transformers' defaults."""

    text_config: _TextConfig
    backbone_hidden_size: PositiveInt = 1536
    use_ordered_embeddings: bool = False
    num_centroids: PositiveInt = 2048
    centroid_intermediate_top_k: PositiveInt = 32


def recognizes(files: DrafterFiles) -> bool:
    return files.raw.get("model_type") in _MODEL_TYPES


def read(
    files: DrafterFiles, source: TargetSource
) -> tuple[AssistantConfig, dict[str, Stored], Tensor | None]:
    """The config, the tensors by our names, and each cluster's token ids if it has clusters."""
    spec = source.spec
    if not source.config.text.model_type.startswith("gemma4"):
        raise ForedraftError(
            f"drafter {files.name} is Gemma 4's assistant, and {spec.name} is of the type "
            f"{spec.family}; name its own target, or train a drafter for this one"
        )
    with fields.reading(files.name):
        parsed = _ConfigJson.read(files.config)
        fields.check_sizes(
            files.name,
            spec,
            width=(parsed.backbone_hidden_size, spec.shape.width),
            vocabulary=(parsed.text_config.vocab_size, spec.vocabulary),
        )
        config = _config_of(parsed, source)
    with torch.device("meta"):
        model = Assistant(config)
    stored = files.checked(model, _by_our_names(files), extra=[_ORDERING])
    return config, stored, _read_clusters(files, config)


def _config_of(parsed: _ConfigJson, source: TargetSource) -> AssistantConfig:
    text = parsed.text_config
    by_kind = {kind: _reading(kind, text, source) for kind in set(text.layer_types)}
    readings = sorted(by_kind.values(), key=lambda reading: reading.target_layer)
    shapes = [  # each checks that the query heads share the target's KV heads evenly
        LayerShape(
            width=text.hidden_size,
            mlp_width=text.intermediate_size,
            heads=text.num_attention_heads,
            kv_heads=reading.kv_heads,
            head_dim=reading.head_dim,
            eps=text.rms_norm_eps,
        )
        for reading in readings
    ]
    num_clusters = parsed.num_centroids if parsed.use_ordered_embeddings else None
    if num_clusters and text.vocab_size % num_clusters:
        raise ValueError(f"{num_clusters} centroids cannot share {text.vocab_size} tokens evenly")
    if num_clusters and parsed.centroid_intermediate_top_k > num_clusters:
        raise ValueError("centroid_intermediate_top_k exceeds num_centroids")
    return AssistantConfig(
        shape=shapes[-1],
        readings=tuple(readings),
        layers=tuple(readings.index(by_kind[kind]) for kind in text.layer_types),
        target_width=parsed.backbone_hidden_size,
        vocabulary=text.vocab_size,
        num_clusters=num_clusters,
        top_clusters=parsed.centroid_intermediate_top_k,
    )


def _reading(kind: str, text: _TextConfig, source: TargetSource) -> Reading:
    target_config = source.config.text
    # The target's own last layers may have no keys either, and read the same ones.
    num_with_keys = source.spec.layers - (getattr(target_config, "num_kv_shared_layers", 0) or 0)
    kinds = source.config.layer_kinds[:num_with_keys]
    if kind not in kinds or kind not in text.rope_parameters:
        raise ValueError(f"its {kind} layers have no RoPE, or no such layer of the target to read")
    layer = max(index for index, each in enumerate(kinds) if each == kind)
    layer_config = target_config.per_layer_config[layer]
    return Reading(
        target_layer=layer,
        kv_heads=layer_config.num_key_value_heads,
        head_dim=layer_config.head_dim,
        rope=Rope.from_config({"rope_parameters": text.rope_parameters[kind]}),
        # transformers' mask reaches this far back from the last key, so it sees one key more.
        window=text.sliding_window + 1 if kind == _SLIDING else None,
    )


def _by_our_names(files: DrafterFiles) -> dict[str, Stored]:
    stored = dict(files.stored)
    embedding = stored.pop(_EMBEDDING, None)
    if embedding and _is_tied(files.config):
        stored[_HEAD] = embedding
    if _CENTROIDS in stored:
        stored[_OUR_CENTROIDS] = stored.pop(_CENTROIDS)
    return stored


def _read_clusters(files: DrafterFiles, config: AssistantConfig) -> Tensor | None:
    if not config.num_clusters:
        return None
    ordering = all_tokens = torch.arange(config.vocabulary)
    if not files.config_only:
        stored = files.stored.get(_ORDERING)
        if stored is None or stored.shape != all_tokens.shape:
            raise ForedraftError(f"drafter {files.name} lacks the tensor {_ORDERING}; {MISMATCH}")
        ordering = stored.read().long().clone()
    if not ordering.sort().values.equal(all_tokens):
        raise ForedraftError(
            f"drafter {files.name} has a {_ORDERING} that does not list each token once; restore it"
        )
    return ordering.view(config.num_clusters, -1)


def _is_tied(config_json: Mapping[str, Any]) -> bool:
    return bool(config_json.get("tie_word_embeddings", True))


def write(
    config_json: Mapping[str, Any], tensors: dict[str, Tensor], clusters: Tensor | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors. `config_json` is the one that was read."""
    written = {
        f"model.{name}" if name.startswith(("layers.", "norm.")) else name: tensor
        for name, tensor in tensors.items()
    }
    head = written.pop(_HEAD) if _is_tied(config_json) else written[_HEAD].clone()
    written[f"model.{_EMBEDDING}"] = head
    if clusters is not None:
        written[_CENTROIDS] = written.pop(_OUR_CENTROIDS)
        written[_ORDERING] = clusters.flatten().cpu().clone()
    return {key: value for key, value in config_json.items() if key != "foredraft"}, written
