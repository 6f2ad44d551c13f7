"""DFlash and DSpark on disk, in the layout that the engines load.

`target_layer_ids` name the layer that a tap leaves, which is one below our numbering. A setting may
stand in `dflash_config` or at the top level, and each engine looks in only some places.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from foredraft.methods import fields
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.methods.dflash.model import DFlash
from foredraft.nn import weights
from foredraft.nn.rope import Rope
from foredraft.nn.weights import Stored
from foredraft.targets.interface import Ends, TargetSpec

_DFLASH, _DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"


class _File(fields.LlamaFields):
    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    target_layer_ids: list[int]
    num_target_layers: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sample_from_anchor: bool | None = None
    shift_label: bool | None = None
    markov_rank: NonNegativeInt = 0
    enable_confidence_head: bool = False
    # Variants that are not implemented.
    attention_bias: Literal[False] = False
    projector_type: Literal["dspark"] | None = None
    markov_head_type: Literal["vanilla"] = "vanilla"
    confidence_head_with_markov: bool = True
    attention_sink_bias: Literal[False] = False
    input_embedding_scale: Literal[1] = 1
    output_multiplier: Literal[1] = 1
    is_neox_style: Literal[True] = True
    attention_value_scale: Literal[1] = 1
    conv_kernel_size: None = None


def recognizes(name: str, config: Mapping[str, Any]) -> bool:
    return config.get("architectures") in ([_DFLASH], [_DSPARK], ["DSparkDraftModel"])


def read(
    name: str, raw: Mapping[str, Any], spec: TargetSpec
) -> tuple[DFlashConfig, dict[str, Stored], Tensor]:
    with fields.reading(name):
        file = _File.read({**raw, **(raw.get("dflash_config") or {})})
        windows, causal = _read_masks(file)
        if (
            file.enable_confidence_head
            and file.markov_rank
            and not file.confidence_head_with_markov
        ):
            raise ValueError("its confidence head ignores the Markov head")
        if file.mask_token_id >= file.vocab_size:
            raise ValueError("its mask token is outside the vocabulary")
        stated = file.sample_from_anchor, file.shift_label, raw["architectures"] != [_DFLASH]
        config = DFlashConfig(
            shape=replace(file.shape, qk_norm=True),
            rope=Rope.from_config(raw),
            windows=windows,
            taps=tuple(layer + 1 for layer in file.target_layer_ids),
            block=file.block_size,
            mask_token=file.mask_token_id,
            vocabulary=file.vocab_size,
            draft_vocabulary=file.draft_vocab_size or file.vocab_size,
            causal=causal,
            sample_from_anchor=next(each for each in stated if each is not None),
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
    fields.check_saved_taps(name, config.taps, spec)
    stored = weights.open_weights(name, "drafter")
    config = replace(
        config, own_embedding="embed_tokens.weight" in stored, own_head="lm_head.weight" in stored
    )
    with torch.device("meta"):
        weights.check(DFlash(config), stored, f"drafter {name}", extra=fields.VOCABULARY_MAPS)
    return config, stored, fields.read_vocabulary(name, stored, config.draft_vocabulary, spec)


def _read_masks(file: _File) -> tuple[tuple[int | None, ...], tuple[int, ...]]:
    """Each layer's window, and the causal layers. One typed as sliding is causal unless told."""
    kinds = file.layer_types or ["full_attention"] * file.num_hidden_layers
    typed = [kind == "sliding_attention" for kind in kinds]
    sliding = typed if any(typed) else [file.use_swa] * len(kinds)
    window = file.swa_window_size or file.sliding_window
    if any(sliding) and not window:
        raise ValueError("it has sliding layers but no window")
    stated = file.causal if file.is_causal is None else file.is_causal
    causal = typed if stated is None else [stated] * len(kinds)
    windows = tuple(window if slides else None for slides in sliding)
    return windows, tuple(layer for layer, flag in enumerate(causal) if flag)


def write(
    config: DFlashConfig, tensors: dict[str, Tensor], ids: Tensor, target: Ends
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    window, dspark = config.windows[0], bool(config.markov_rank or config.confidence)
    both = {
        "mask_token_id": config.mask_token,
        "target_layer_ids": [tap - 1 for tap in config.taps],
    }
    written = {
        "architectures": [_DSPARK if dspark else _DFLASH],
        "model_type": "qwen3",
        **fields.write_sizes(config.shape, config.rope, len(config.windows), target),
        "block_size": config.block,
        "num_target_layers": target.spec.layers,
        "layer_types": ["sliding_attention" if w else "full_attention" for w in config.windows],
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "is_causal": False,
        **both,
        "dflash_config": both
        | {"causal": False}
        | ({"use_swa": True, "swa_window_size": window} if window else {}),
    }
    if config.draft_vocabulary < config.vocabulary:
        written["draft_vocab_size"] = config.draft_vocabulary
    if dspark:
        written |= {
            "markov_rank": config.markov_rank,
            "markov_head_type": "vanilla",
            "sample_from_anchor": config.sample_from_anchor,
            "enable_confidence_head": config.confidence,
            "confidence_head_with_markov": config.markov_rank > 0,
        }
    return written, tensors | fields.write_vocabulary(ids, target.spec)
