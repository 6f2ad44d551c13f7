"""Silent faults to plant in a copy of an EAGLE-3 that has three aux layers, fc_norm and a d2t.

Each helper returns a function that edits the drafter in the folder that it is given.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tiny
import torch

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


class Fault(NamedTuple):
    setting: str  # the one that `doctor` should report
    plant: Callable[[Path], None]


def config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def tensors(change):
    """`change` takes the drafter's tensors, and returns those to replace or add."""
    return lambda folder: tiny.edit_tensors(folder, lambda held: held.update(change(held)))


def shift_aux_layers(by):
    def plant(folder):
        raw = json.loads((folder / "config.json").read_text())
        aux_layers = [layer + by for layer in raw[AUX_LAYERS]]
        nested = raw["eagle_config"] | {AUX_LAYERS: [layer - 1 for layer in aux_layers]}
        config(drop=["foredraft"], eagle_config=nested, **{AUX_LAYERS: aux_layers})(folder)

    return plant


def rope(**fields):
    def plant(folder):
        changed = json.loads((folder / "config.json").read_text())["rope_parameters"] | fields
        config(rope_parameters=changed, rope_theta=changed["rope_theta"])(folder)

    return plant


def _reversed_aux_layers(held):
    norms = {f"fc_norm.{index}.weight": held[f"fc_norm.{2 - index}.weight"] for index in range(3)}
    return norms | {"fc.weight": torch.cat(held["fc.weight"].chunk(3, 1)[::-1], 1)}


def _d2t_as_ids(held):
    return {"d2t": held["d2t"] + torch.arange(len(held["d2t"]))}


FAULTS = {
    "aux layers one too low": Fault("taps", shift_aux_layers(-1)),
    "aux layers one too high": Fault("taps", shift_aux_layers(1)),
    "aux layers reversed": Fault("tap_order", tensors(_reversed_aux_layers)),
    "fc_norm lost": Fault("fc_norm", config(fc_norm=False)),
    "norm_before_fc added": Fault("norm_before_fc", config(norm_before_fc=True)),
    "norm_before_residual added": Fault("norm_before_residual", config(norm_before_residual=True)),
    "norm_output added": Fault("norm_output", config(norm_output=True)),
    "RoPE base 100": Fault("rope", rope(rope_theta=100.0)),
    "YaRN added": Fault(
        "rope", rope(rope_type="yarn", factor=32.0, original_max_position_embeddings=64)
    ),
    "d2t as ids": Fault("d2t", tensors(_d2t_as_ids)),
}
