"""The RoPE in a drafter's config: as foredraft reads it, and as each engine does."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from foredraft.core.errors import first_line
from foredraft.core.options import describe
from foredraft.methods.checkpoint.files import DrafterFiles
from foredraft.nn.rope import Rope

_SECTIONS = ("rope_parameters", "rope_scaling")
# Trainers copy these from the target's section. A drafter's Llama or Qwen3 layer reads neither.
_TARGET_ONLY_KEYS = ("llama_4_scaling_beta", "max_position_embeddings")


def read_rope(files: DrafterFiles) -> Rope:
    """The drafter's RoPE.

    One that we cannot compute is an error, except for `doctor`, which gets an unscaled one.
    """
    try:
        sections = {key: _read_section(files, key) for key in _SECTIONS}
        rope = Rope.from_config(files.config | sections)
        top_level_base = float(files.config.get("rope_theta") or 0)
    except (ValueError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else first_line(error)
        files.complain("rope", f"has an unsupported RoPE ({cause})")
        unscaled = stated_bases(files)
        return unscaled[0] if unscaled else Rope()

    base = rope.rope_theta
    has_nested_base = any(section.get("rope_theta") for section in sections.values())
    if not top_level_base and not has_nested_base:
        files.assume(f"it names no RoPE base, so that is taken to be {base:.0f}")
    elif top_level_base and top_level_base != base:
        cause = f"has two RoPE bases, {base:.0f} (which is used) and {top_level_base:.0f}"
        files.complain("rope", cause, fatal=False)
    return rope


def stated_bases(files: DrafterFiles) -> list[Rope]:
    """An unscaled RoPE for each valid `rope_theta` in the config, the nested ones first."""
    sections = _mappings_among(files.config.get(key) for key in _SECTIONS)
    by_layer_type = _mappings_among(value for section in sections for value in section.values())
    ropes = []
    for section in (*sections, *by_layer_type, files.config):
        with suppress(KeyError, ValidationError):
            ropes.append(Rope(rope_theta=section["rope_theta"]))
    return ropes


def over_whole_head(rope: Rope) -> Rope:
    """What an engine that ignores `partial_rotary_factor` makes of `rope`."""
    if (rope.partial_rotary_factor or 1) == 1:
        return rope
    return rope.model_copy(update={"partial_rotary_factor": 1.0})


def _read_section(files: DrafterFiles, key: str) -> dict[str, Any]:
    """One of the config's RoPE sections, with only the fields that `Rope` has."""
    config = files.config
    section = _for_own_layers(dict(config.get(key) or {}), config)
    for name in _TARGET_ONLY_KEYS:
        if section.pop(name, None) is not None:
            files.assume(f"{key}.{name} is ignored, as the engines ignore it", notable=False)
    # vLLM and SGLang take `rope_dim` as the rotated part of a head, over any factor.
    # It becomes a factor here, provided that the factor rounds back to the same size.
    rotated = section.get("rope_dim")
    head_dim = config.get("head_dim")
    if rotated and head_dim and int(head_dim * (rotated / head_dim)) == rotated:
        section["partial_rotary_factor"] = section.pop("rope_dim") / head_dim
    return section


def _for_own_layers(section: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """If a section has a RoPE for each layer type, as Gemma's does, pick the drafter's."""
    by_type = {kind: fields for kind, fields in section.items() if isinstance(fields, Mapping)}
    if not by_type:
        return section
    layer_types = config.get("layer_types") or ["full_attention"]
    used = [by_type.get(kind) for kind in layer_types]
    if used[0] is None or any(fields != used[0] for fields in used):
        raise ValueError("its layer types do not share one")
    return dict(used[0])


def _mappings_among(values: Iterable[Any]) -> list[Mapping[str, Any]]:
    return [value for value in values if isinstance(value, Mapping)]
