"""The kinds of RoPE that only drafters use, against the families that define them."""

import families
import pytest
import tiny
import torch

from foredraft.kernels.operands import Heads
from foredraft.kernels.torch_ops import split_heads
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
