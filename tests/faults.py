"""Silent faults to plant in a copy of a three-tap EAGLE-3 that has fc_norm and a d2t."""

import json

import tiny
import torch

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def tensors(change):
    return lambda folder: tiny.edit_tensors(folder, lambda held: held.update(change(held)))


def shift_taps(by):
    def plant(folder):
        raw = json.loads((folder / "config.json").read_text())
        aux_layers = [tap + by for tap in raw[AUX_LAYERS]]
        nested = raw["eagle_config"] | {AUX_LAYERS: [tap - 1 for tap in aux_layers]}
        config(drop=["foredraft"], eagle_config=nested, **{AUX_LAYERS: aux_layers})(folder)

    return plant


def rope(**fields):
    def plant(folder):
        now = json.loads((folder / "config.json").read_text())["rope_parameters"] | fields
        config(rope_parameters=now, rope_theta=now["rope_theta"])(folder)

    return plant


def _reversed_taps(held):
    norms = {f"fc_norm.{n}.weight": held[f"fc_norm.{2 - n}.weight"] for n in range(3)}
    return norms | {"fc.weight": torch.cat(held["fc.weight"].chunk(3, 1)[::-1], 1)}


def _ids(held):
    return {"d2t": held["d2t"] + torch.arange(len(held["d2t"]))}


# By name: the setting that a doctor should find, and how to plant it.
FAULTS = {
    "taps one too low": ("taps", shift_taps(-1)),
    "taps one too high": ("taps", shift_taps(1)),
    "taps reversed": ("tap_order", tensors(_reversed_taps)),
    "fc_norm lost": ("fc_norm", config(fc_norm=False)),
    "norm_before_fc added": ("norm_before_fc", config(norm_before_fc=True)),
    "norm_before_residual added": ("norm_before_residual", config(norm_before_residual=True)),
    "norm_output added": ("norm_output", config(norm_output=True)),
    "RoPE base 100": ("rope", rope(rope_theta=100.0)),
    "YaRN added": (
        "rope",
        rope(rope_type="yarn", factor=32.0, original_max_position_embeddings=64),
    ),
    "d2t as ids": ("d2t", tensors(_ids)),
}
