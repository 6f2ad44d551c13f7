"""DFlash and DSpark on disk, in the layout that the engines load.

`target_layer_ids` number the layers whose outputs are read, so each is one below our aux layer. A
setting may stand in `dflash_config` or at the top level, and each engine looks in only some places.
"""

from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from foredraft.methods.checkpoint import fields
from foredraft.methods.checkpoint.aux_layers import aux_layers_from_outputs, check_saved_aux_layers
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.methods.checkpoint.saved_rope import read_rope
from foredraft.methods.dflash.config import DFlashConfig, spread_aux_layers
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.training.vocabulary import VOCABULARY_MAPS, read_vocabulary, write_vocabulary
from foredraft.nn.weights import Stored
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

DFLASH = "DFlashDraftModel"
DSPARK = "Qwen3DSparkModel"
SPECULATORS_DSPARK = "DSparkDraftModel"
ARCHITECTURES = {"qwen3": (DFLASH, DSPARK, SPECULATORS_DSPARK)}
# Relatives of DFlash that are refused by name: the word that marks a config, and that name.
_UNSUPPORTED_VARIANTS = {
    "domino": "Domino",
    "dflash2beam": "Beam's variant of DFlash 2",
    "dspine": "DSpine",
    "xpress": "XPress",
    "lilicorr": "LiLiCorr",
}


class BackboneFields(fields.LlamaFields):
    """The keys of config.json that DFlash and DFlash 2 share, in every trainer's spelling."""

    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None  # speculators', in our numbering
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # vLLM's, in our numbering
    dspark_target_layer_ids: list[int] | None = None  # numbered as target_layer_ids
    layer_ids: list[int] | None = None  # in our numbering
    num_target_layers: PositiveInt | None = None
    input_embedding_scale: PositiveFloat | None = None
    final_logit_softcapping: float | None = None
    sliding_window_non_causal: bool | None = None
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sample_from_anchor: bool | None = None
    shift_label: bool | None = None
    markov_rank: NonNegativeInt = 0
    enable_confidence_head: bool = False
    # Other values of these select variants that are not implemented.
    markov_head_type: Literal["vanilla"] = "vanilla"
    confidence_head_with_markov: bool = True
    attention_sink_bias: Literal[False] = False
    rope_is_neox_style: Literal[True] = True
    use_gemma_norm: Literal[False] = False
    is_neox_style: Literal[True] = True
    attention_value_scale: Literal[1] = 1


class _ConfigJson(BackboneFields):
    """The keys of DFlash's and DSpark's config.json. These select variants that they are not."""

    projector_type: Literal["dspark"] | None = None
    output_multiplier: Literal[1] = 1
    conv_kernel_size: None = None


_Fields = TypeVar("_Fields", bound=BackboneFields)


def recognizes(files: DrafterFiles) -> bool:
    return _is_of_the_family(files) and not is_dflash2(files)


def is_dflash2(files: DrafterFiles) -> bool:
    """Whether the drafter has a selector, even if its architecture does not say so."""
    section = files.config.get("dflash_config")
    has_selector = isinstance(section, dict) and bool(section.get("selector_rank"))
    return names_dflash2(files) or (has_selector and _is_of_the_family(files))


def names_dflash2(files: DrafterFiles) -> bool:
    return "dflash2" in files.kind.lower()


def names_dspark(files: DrafterFiles) -> bool:
    """Whether the config calls the drafter a DSpark, which changes some defaults."""
    return "dspark" in files.kind.lower()


def _is_of_the_family(files: DrafterFiles) -> bool:
    return any(word in files.kind.lower() for word in ("dflash", "dspark", *_UNSUPPORTED_VARIANTS))


def read(files: DrafterFiles, spec: TargetSpec) -> tuple[DFlashConfig, dict[str, Stored], Tensor]:
    """The config, the tensors by our names, and the target's id [Vd] for each row of the head."""
    with fields.reading(files.name):
        config = read_config(files, parse(files, _ConfigJson), spec)
    with torch.device("meta"):
        model = DFlash(config)
    return config, *read_tensors(files, model, spec)


def parse(files: DrafterFiles, schema: type[_Fields]) -> _Fields:
    """Validate config.json, in which `dflash_config` wins over the top level."""
    merged = {**files.config, **(files.config.get("dflash_config") or {})}
    description = f"{files.kind} {merged.get('projector_type')}".lower()
    for word, variant in _UNSUPPORTED_VARIANTS.items():
        if word in description:
            raise files.refuse(variant)
    if files.has("mask_embedding.pt"):
        raise files.refuse("one with a mask embedding of its own (mask_embedding.pt)")
    return schema.read(merged)


def read_config(files: DrafterFiles, parsed: BackboneFields, spec: TargetSpec) -> DFlashConfig:
    """The architecture, checked against the target. Only the tensors tell what it borrows."""
    config = _stated_config(files, parsed, spec)
    fields.check_sizes(
        files.name,
        spec,
        width=(parsed.hidden_size, spec.shape.width),
        embedding_width=(parsed.hidden_size, spec.end_widths[0]),
        vocabulary=(parsed.vocab_size, spec.vocabulary),
        layer_count=(parsed.num_target_layers or spec.layers, spec.layers),
    )
    return replace(
        config,
        own_embedding="embed_tokens.weight" in files.stored,
        own_head="lm_head.weight" in files.stored,
    )


def read_tensors(
    files: DrafterFiles, model: DFlash, spec: TargetSpec
) -> tuple[dict[str, Stored], Tensor]:
    """The tensors of a meta-device model, and the target's id [Vd] for each row of its head."""
    if model.embed_tokens is None:
        files.assume("it has no embedding, so it uses the target's", notable=False)
    if model.lm_head is None:
        files.assume("it has no head, so it uses the target's", notable=False)
    stored = files.checked(model, files.stored, VOCABULARY_MAPS)
    return stored, read_vocabulary(files, model.config.draft_vocabulary, spec)


def _stated_config(files: DrafterFiles, parsed: BackboneFields, spec: TargetSpec) -> DFlashConfig:
    """All but `own_embedding` and `own_head`."""
    windows = _read_windows(parsed)
    has_both_heads = parsed.enable_confidence_head and parsed.markov_rank > 0
    if has_both_heads and not parsed.confidence_head_with_markov:
        raise ValueError("its confidence head ignores the Markov head")
    if parsed.mask_token_id >= parsed.vocab_size:
        raise ValueError("its mask token is outside the vocabulary")
    sample_from_anchor = _read_sample_from_anchor(files, parsed)
    return DFlashConfig(
        shape=replace(parsed.shape, qk_norm=True),
        rope=read_rope(files),
        windows=windows,
        taps=_read_aux_layers(files, parsed, spec),
        block=parsed.block_size,
        mask_token=parsed.mask_token_id,
        vocabulary=parsed.vocab_size,
        draft_vocabulary=parsed.draft_vocab_size or parsed.vocab_size,
        causal=_read_causal_layers(parsed),
        embedding_scale=_read_embedding_scale(files, parsed, spec),
        sample_from_anchor=sample_from_anchor,
        markov_rank=parsed.markov_rank,
        confidence=parsed.enable_confidence_head,
    )


def _read_sample_from_anchor(files: DrafterFiles, parsed: BackboneFields) -> bool:
    if parsed.sample_from_anchor is not None:
        return parsed.sample_from_anchor
    if parsed.shift_label is not None:
        return parsed.shift_label
    is_dspark = names_dspark(files)
    predicted = "the next token" if is_dspark else "its own token"
    files.assume(f"each position of a block is taken to predict {predicted}", notable=False)
    return is_dspark


def _read_aux_layers(
    files: DrafterFiles, parsed: BackboneFields, spec: TargetSpec
) -> tuple[int, ...]:
    """From the first key that lists them. `inputs` are numbered as ours, `outputs` one lower."""
    inputs = parsed.taps or parsed.aux_hidden_state_layer_ids
    if inputs:
        return check_saved_aux_layers(files, inputs, spec)

    outputs = parsed.target_layer_ids or parsed.dspark_target_layer_ids
    vllm_inputs = parsed.eagle_aux_hidden_state_layer_ids
    if not outputs:
        inputs = vllm_inputs or parsed.layer_ids
        if not inputs:
            inputs = list(spread_aux_layers(parsed.num_hidden_layers, spec.layers))
            files.assume(f"it does not list its taps, so they are taken to be {inputs}")
        return check_saved_aux_layers(files, inputs, spec)

    inputs = aux_layers_from_outputs(files, "its target_layer_ids", outputs, spec, notable=False)
    aux_layers = check_saved_aux_layers(files, inputs, spec)
    top_level = files.config.get("target_layer_ids")
    if top_level and top_level != outputs:
        cause = f"has two lists of target_layer_ids, {outputs} (which is used) and {top_level}"
        files.complain("taps", cause, fatal=False)
    if vllm_inputs and vllm_inputs != inputs:
        cause = f"has two lists of taps that disagree, {inputs} (which is used) and {vllm_inputs}"
        files.complain("taps", cause, fatal=False)
    return aux_layers


def _read_embedding_scale(files: DrafterFiles, parsed: BackboneFields, spec: TargetSpec) -> float:
    """What the embedding's rows are multiplied by. Trainers differ if the target scales its own."""
    if parsed.input_embedding_scale is not None:
        return parsed.input_embedding_scale
    scale = spec.embedding_scale
    if scale == 1 or files.speculator:  # speculators always trains on the raw rows
        return 1.0
    # z-lab trains on the output of Gemma's embedding module, and copies Gemma's cap to the config.
    borrows_embedding = "embed_tokens.weight" not in files.stored
    if borrows_embedding and parsed.final_logit_softcapping and "gemma" in spec.family:
        files.assume(
            f"its embedding is taken to be scaled by {scale:.4g}, as in z-lab's drafters for "
            "Gemma; --set input_embedding_scale=1 reads the raw rows"
        )
        return scale
    files.assume(
        f"its embedding is taken to be raw, though the target's is scaled by {scale:.4g}; "
        "`foredraft doctor` can tell which input_embedding_scale is right"
    )
    return 1.0


def _read_windows(parsed: BackboneFields) -> tuple[int | None, ...]:
    """Each layer's sliding window. `use_swa` covers all layers, unless `layer_types` picks some."""
    layers = range(parsed.num_hidden_layers)
    if parsed.layer_types and len(parsed.layer_types) != len(layers):
        raise ValueError("its layer_types are not one for each layer")
    sliding = _layers_typed_as_sliding(parsed)
    if not sliding and parsed.use_swa:
        sliding = tuple(layers)
    window = parsed.swa_window_size or parsed.sliding_window
    if sliding and not window:
        raise ValueError("it has sliding layers but no window")
    return tuple(window if layer in sliding else None for layer in layers)


def _read_causal_layers(parsed: BackboneFields) -> tuple[int, ...]:
    """A flag covers all layers. With no flag, those that are typed as sliding are causal."""
    is_causal = parsed.causal if parsed.is_causal is None else parsed.is_causal
    if is_causal is not None:
        return tuple(range(parsed.num_hidden_layers)) if is_causal else ()
    if parsed.sliding_window_non_causal:
        return ()
    return _layers_typed_as_sliding(parsed)


def _layers_typed_as_sliding(parsed: BackboneFields) -> tuple[int, ...]:
    layer_types = parsed.layer_types or []
    return tuple(layer for layer, kind in enumerate(layer_types) if kind == "sliding_attention")


def write(
    config: DFlashConfig, tensors: dict[str, Tensor], vocabulary: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of config.json and model.safetensors."""
    windows = config.windows
    # These go in both places, since the engines differ in where they look.
    top_level: dict[str, Any] = {
        "mask_token_id": config.mask_token,
        "target_layer_ids": [layer - 1 for layer in config.taps],
        "sample_from_anchor": config.sample_from_anchor,
        "input_embedding_scale": config.embedding_scale,  # or llama.cpp assumes Gemma's
    }
    section = dict(top_level)
    if all(windows):
        section["use_swa"] = True
        section["swa_window_size"] = windows[0]
    # A flag means all layers or none. Without one, readers take the sliding layers to be causal.
    if len(config.causal) in (0, len(windows)):
        top_level["is_causal"] = bool(config.causal)
        section["causal"] = bool(config.causal)

    config_json = {
        "architectures": [DSPARK if config.is_dspark else DFLASH],
        "model_type": "qwen3",
        **fields.write_sizes(config.shape, config.rope, len(windows), target),
        "block_size": config.block,
        "num_target_layers": target.spec.layers,
        **fields.write_windows(windows),
        **top_level,
        "dflash_config": section,
    }
    if config.draft_vocabulary < config.vocabulary:
        config_json["draft_vocab_size"] = config.draft_vocabulary
    if config.is_dspark:
        config_json |= {
            "markov_rank": config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": config.confidence,
            "confidence_head_with_markov": config.markov_rank > 0,
        }
    return config_json, tensors | write_vocabulary(vocabulary, target.spec)
