"""DFlash and DSpark on disk, in the layout that the engines load.

`target_layer_ids` name the layer that a tap leaves, which is one below our numbering. A setting may
stand in `dflash_config` or at the top level, and each engine looks in only some places.
"""

from dataclasses import replace
from typing import Any, Literal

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

DFLASH, DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"
ARCHITECTURES = {"qwen3": (DFLASH, DSPARK, "DSparkDraftModel")}
_VARIANTS = {"domino": "Domino", "dflash2": "DFlash 2", "dspine": "DSpine", "xpress": "XPress"}
_VARIANTS |= {"lilicorr": "LiLiCorr"}


class _File(fields.LlamaFields):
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
    # Variants that are not implemented.
    projector_type: Literal["dspark"] | None = None
    markov_head_type: Literal["vanilla"] = "vanilla"
    confidence_head_with_markov: bool = True
    attention_sink_bias: Literal[False] = False
    rope_is_neox_style: Literal[True] = True
    use_gemma_norm: Literal[False] = False
    output_multiplier: Literal[1] = 1
    is_neox_style: Literal[True] = True
    attention_value_scale: Literal[1] = 1
    conv_kernel_size: None = None


def recognizes(files: DrafterFiles) -> bool:
    return any(name in files.kind.lower() for name in ("dflash", "dspark", *_VARIANTS))


def read(files: DrafterFiles, spec: TargetSpec) -> tuple[DFlashConfig, dict[str, Stored], Tensor]:
    name, raw = files.name, files.config
    with fields.reading(name):
        merged = {**raw, **(raw.get("dflash_config") or {})}
        for key, variant in _VARIANTS.items():
            if key in f"{files.kind} {merged.get('projector_type')}".lower():
                raise files.refuse(variant)
        if files.has("mask_embedding.pt"):
            raise files.refuse("one with a mask embedding of its own (mask_embedding.pt)")
        file = _File.read(merged)
        windows, causal = _read_masks(file)
        if (
            file.enable_confidence_head
            and file.markov_rank
            and not file.confidence_head_with_markov
        ):
            raise ValueError("its confidence head ignores the Markov head")
        if file.mask_token_id >= file.vocab_size:
            raise ValueError("its mask token is outside the vocabulary")
        stated = file.shift_label if file.sample_from_anchor is None else file.sample_from_anchor
        from_anchor = "dspark" in files.kind.lower() if stated is None else stated
        if stated is None:
            guessed = "the next token" if from_anchor else "its own token"
            files.assume(f"each slot of a block is taken to guess {guessed}", notable=False)
        config = DFlashConfig(
            shape=replace(file.shape, qk_norm=True),
            rope=read_rope(files),
            windows=windows,
            taps=_read_aux_layers(files, file, spec),
            block=file.block_size,
            mask_token=file.mask_token_id,
            vocabulary=file.vocab_size,
            draft_vocabulary=file.draft_vocab_size or file.vocab_size,
            causal=causal,
            embedding_scale=_read_embedding_scale(files, file, spec),
            sample_from_anchor=from_anchor,
            markov_rank=file.markov_rank,
            confidence=file.enable_confidence_head,
        )
    fields.check_sizes(
        name,
        spec,
        width=(file.hidden_size, spec.shape.width),
        embedding_width=(file.hidden_size, spec.end_widths[0]),
        vocabulary=(file.vocab_size, spec.vocabulary),
        layer_count=(file.num_target_layers or spec.layers, spec.layers),
    )
    config = replace(
        config,
        own_embedding="embed_tokens.weight" in files.stored,
        own_head="lm_head.weight" in files.stored,
    )
    with torch.device("meta"):
        model = DFlash(config)
    for part, own in (("embedding", model.embed_tokens), ("head", model.lm_head)):
        if own is None:
            files.assume(f"it has no {part}, so it uses the target's", notable=False)
    stored = files.checked(model, files.stored, VOCABULARY_MAPS)
    return config, stored, read_vocabulary(files, config.draft_vocabulary, spec)


def _read_aux_layers(files: DrafterFiles, file: _File, spec: TargetSpec) -> tuple[int, ...]:
    outputs = file.target_layer_ids or file.dspark_target_layer_ids
    vllm_aux_layers = file.eagle_aux_hidden_state_layer_ids
    if inputs := file.taps or file.aux_hidden_state_layer_ids:
        return check_saved_aux_layers(files, inputs, spec)
    if not outputs:
        inputs = vllm_aux_layers or file.layer_ids
        if not inputs:
            inputs = list(spread_aux_layers(file.num_hidden_layers, spec.layers))
            files.assume(f"it does not list its taps, so they are taken to be {inputs}")
        return check_saved_aux_layers(files, inputs, spec)

    inputs = aux_layers_from_outputs(files, "its target_layer_ids", outputs, spec, notable=False)
    aux_layers = check_saved_aux_layers(files, inputs, spec)
    if (top := files.config.get("target_layer_ids") or outputs) != outputs:
        cause = f"has two lists of target_layer_ids, {outputs} (which is used) and {top}"
        files.complain("taps", cause, fatal=False)
    if vllm_aux_layers and vllm_aux_layers != inputs:
        cause = (
            f"has two lists of taps that disagree, {inputs} (which is used) and {vllm_aux_layers}"
        )
        files.complain("taps", cause, fatal=False)
    return aux_layers


def _read_embedding_scale(files: DrafterFiles, file: _File, spec: TargetSpec) -> float:
    """What the embedding's rows are multiplied by. Trainers differ if the target scales its own."""
    if file.input_embedding_scale is not None:
        return file.input_embedding_scale
    scale = spec.embedding_scale
    if scale == 1 or files.speculator:  # speculators always trains on the raw rows
        return 1.0
    # z-lab trains on the output of Gemma's embedding module, and copies Gemma's cap to the config.
    borrows = "embed_tokens.weight" not in files.stored
    if borrows and file.final_logit_softcapping and "gemma" in spec.family:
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


def _read_masks(file: _File) -> tuple[tuple[int | None, ...], tuple[int, ...]]:
    """Each layer's window, and the causal layers. One typed as sliding is causal unless told."""
    kinds = file.layer_types or ["full_attention"] * file.num_hidden_layers
    if len(kinds) != file.num_hidden_layers:
        raise ValueError("its layer_types are not one for each layer")
    typed = [kind == "sliding_attention" for kind in kinds]
    sliding = typed if any(typed) else [file.use_swa] * len(kinds)
    window = file.swa_window_size or file.sliding_window
    if any(sliding) and not window:
        raise ValueError("it has sliding layers but no window")
    stated = file.causal if file.is_causal is None else file.is_causal
    stated = False if stated is None and file.sliding_window_non_causal else stated
    causal = typed if stated is None else [stated] * len(kinds)
    windows = tuple(window if slides else None for slides in sliding)
    return windows, tuple(layer for layer, flag in enumerate(causal) if flag)


def write(
    config: DFlashConfig, tensors: dict[str, Tensor], ids: Tensor, target: EmbeddingAndHead
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    windows, dspark = config.windows, bool(config.markov_rank or config.confidence)
    both: dict[str, Any] = {
        "mask_token_id": config.mask_token,
        "target_layer_ids": [tap - 1 for tap in config.taps],
        "sample_from_anchor": config.sample_from_anchor,
        "input_embedding_scale": config.embedding_scale,  # or llama.cpp assumes Gemma's
    }
    nested = both | ({"use_swa": True, "swa_window_size": windows[0]} if all(windows) else {})
    # Left unsaid, the sliding layers alone are causal.
    if len(config.causal) in (0, len(windows)):
        both["is_causal"] = nested["causal"] = bool(config.causal)
    written = {
        "architectures": [DSPARK if dspark else DFLASH],
        "model_type": "qwen3",
        **fields.write_sizes(config.shape, config.rope, len(windows), target),
        "block_size": config.block,
        "num_target_layers": target.spec.layers,
        **fields.write_windows(windows),
        **both,
        "dflash_config": nested,
    }
    if config.draft_vocabulary < config.vocabulary:
        written["draft_vocab_size"] = config.draft_vocabulary
    if dspark:
        written |= {
            "markov_rank": config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": config.confidence,
            "confidence_head_with_markov": config.markov_rank > 0,
        }
    return written, tensors | write_vocabulary(ids, target.spec)
