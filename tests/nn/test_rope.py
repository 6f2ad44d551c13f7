"""Our RoPE against transformers': its scalings, and the kinds that only drafters use."""

import families
import pytest
import tiny
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_attention import split_heads
from foredraft.nn.rope import Rope
from foredraft.targets.source import DeviceConfig, TargetSource


@pytest.mark.parametrize(("name", "kind"), [("phi", ()), ("gemma4", ("full_attention",))])
def test_a_drafters_rope_turns_as_its_targets_does(name, kind, tmp_path):
    folder = families.make(name, tmp_path)
    spec, positions = TargetSource(folder, DeviceConfig()).spec, torch.arange(0, 250, 10)
    dim, rope = spec.shape.head_dim, Rope.from_config(spec.rope.to_config())
    qkv = torch.randn(len(positions), 3 * dim)
    ours = split_heads(Heads(0, 1, 1, dim), qkv, rope.table(dim, positions))[0][:, 0]

    cos, sin = (x[0] for x in tiny.reference(folder).model.rotary_emb(qkv, positions[None], *kind))
    turned, rest = qkv[:, :dim].tensor_split([cos.shape[1]], dim=1)
    first, second = turned.chunk(2, dim=1)
    expected = torch.cat([turned * cos + torch.cat([-second, first], dim=1) * sin, rest], dim=1)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert (ours == qkv[:, :dim]).all(0).sum() >= dim // 2  # that much of a head does not turn


STRETCHED = {"factor": 32.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED},
        {"rope_type": "yarn", **STRETCHED},
        {"rope_type": "yarn", "truncate": False, "beta_fast": 16.0, **STRETCHED},
        {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **STRETCHED},
        {"rope_type": "yarn", "partial_rotary_factor": 0.5, **STRETCHED},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    ],
)
def test_each_scaling_is_that_of_transformers(scaling):
    fields = scaling | {"rope_theta": 5e5}
    config = LlamaConfig(head_dim=64, max_position_embeddings=131072, rope_parameters=dict(fields))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu")
    expected = amplitude * torch.cat([frequencies.cos(), frequencies.sin()])
    (at_position_1,) = Rope(**fields).table(64, torch.tensor([1]))
    torch.testing.assert_close(at_position_1, expected, atol=0, rtol=1e-6)
