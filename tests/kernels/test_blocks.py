"""The kernels for GGUF's block types, against `gguf.dequantize`, and against themselves."""

import random
from types import SimpleNamespace

import gguf
import pytest
import torch
import torch.nn.functional as F

from foredraft.kernels.quantized import NATIVE_TYPES, Blocks, stack

# Where a block has its fp16 fields, which are the only bytes that cannot be arbitrary.
FP16_FIELDS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q4_1": (0, 2)}


def random_blocks(type_name, outputs, inputs):
    """Random bytes. Some rows are all extremes, for which a narrow sum would overflow."""
    size, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    data = torch.randint(256, (outputs, inputs // size, num_bytes), dtype=torch.uint8)
    data[1::5] = 255
    data[3::7] = 128
    for start in FP16_FIELDS.get(type_name, (0,)):
        scales = torch.randn(outputs, inputs // size, 1) / (2000 if size == 256 else 100)
        data[..., start : start + 2] = scales.half().view(torch.uint8)
    return Blocks(type_name, data.flatten(1), inputs)


def dequantized(weight):
    if isinstance(weight, torch.Tensor):
        return weight.float()
    ggml_type = gguf.GGMLQuantizationType[weight.type_name]
    return torch.from_numpy(gguf.dequantize(weight.data.numpy(), ggml_type))


def inputs_and_their_rounding(rows, inputs):
    """Activations that lie near whole levels of a scale for each 32, and those levels' values."""
    levels = torch.randint(-127, 128, (rows, inputs)).float()
    levels[:, ::32] = 127
    levels[1::3] = -127
    levels[2::5] = 0
    scales = torch.rand(rows, inputs // 32).repeat_interleave(32, 1) / 40
    nudge = 0.3 * levels.sign() * (levels.abs() < 127)
    return (levels - nudge) * scales, levels * scales


def reference(x, weight, bias, gated):
    out = F.linear(x.double(), weight.double(), bias.double())
    if gated:
        gate, up = out.chunk(2, dim=1)
        out = F.silu(gate) * up
    return out.float()


def assert_near(out, expected):
    tolerance = 2e-5 * expected.abs().max().item()
    torch.testing.assert_close(out, expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("type_name", NATIVE_TYPES)
def test_linear_multiplies_the_files_own_values_and_ignores_other_rows(native, type_name):
    rng = random.Random(0)
    for rows in [*range(1, 10), 13, 131]:
        inputs = rng.choice([256, 768] if type_name.endswith("K") else [32, 96, 576])
        outputs = rng.choice([1, 17, 32, 100, 550])
        gated = rng.random() < 0.5
        weight = random_blocks(type_name, outputs * (1 + gated), inputs)
        x, rounded = inputs_and_their_rounding(rows, inputs)
        bias, residual = torch.randn(len(weight)), torch.randn(rows, outputs)
        norm = SimpleNamespace(weight=1 + 0.2 * torch.randn(inputs), eps=1e-5)
        packed = native.pack(weight, bias, gated)

        torch.set_num_threads(rng.randint(1, 3))
        out = native.linear(x, packed, None, residual)
        assert_near(out, reference(rounded, dequantized(weight), bias, gated) + residual)
        normed = native.linear(x, packed, norm, None)
        assert torch.equal(normed, native.linear(native.norm([(x, norm)]), packed, None, None))
        torch.set_num_threads(1)
        alone = [native.linear(row[None], packed, None, None) for row in x]
        assert torch.equal(out, torch.cat(alone) + residual)


@pytest.mark.parametrize("type_name", NATIVE_TYPES)
def test_gather_returns_the_files_own_values_in_the_files_own_space(native, type_name):
    weight, ids = random_blocks(type_name, 96, 512), torch.randperm(96)
    packed = native.quantizing(4).pack(weight, None, False)
    assert torch.equal(native.gather(packed, ids), dequantized(weight)[ids])
    assert sum(tensor.nbytes for tensor in packed.parts[0].storage) == weight.data.nbytes


@pytest.mark.parametrize(
    ("types", "gated"), [(("Q4_K", "Q4_K", "Q6_K", None), False), (("Q5_K", "Q8_0"), True)]
)
def test_a_fused_matrix_may_mix_types(native, types, gated):
    parts = [random_blocks(name, 37, 256) if name else torch.randn(37, 256) for name in types]
    weight = stack(parts)
    _, x = inputs_and_their_rounding(14, 256)
    bias = torch.randn(len(weight))
    expected = reference(x, torch.cat([dequantized(part) for part in parts]), bias, gated)
    residual = expected.std() * torch.randn_like(expected)
    torch.set_num_threads(2)
    out = native.linear(x, native.pack(weight, bias, gated), None, residual)
    assert_near(out, expected + residual)


def test_a_type_with_no_kernel_is_widened_to_fp16(native):
    weight = random_blocks("Q4_1", 40, 64)
    rows = native.gather(native.pack(weight, None, False), torch.arange(40))
    assert torch.equal(rows, dequantized(weight).half().float())
