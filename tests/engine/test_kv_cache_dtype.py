"""Which models get a 16-bit KV cache, and that drafting stays identical with one."""

import pytest
import tiny
import tiny_gguf
import torch

from foredraft import Engine, ForedraftError
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup


def cache_dtype(target, **options):
    runner = Runner(Setup(target, None, EngineConfig(device="cpu", **options)))
    return runner.target.caches[0].pages([]).keys.dtype


def test_only_quantised_weights_get_16_bits_unless_asked(target_folder, tmp_path):
    quantised = tiny_gguf.make_gguf(tmp_path)
    assert cache_dtype(target_folder) == torch.float32
    assert cache_dtype(target_folder, kv_cache_dtype="float16") == torch.float16
    assert cache_dtype(target_folder, kv_cache_dtype="float16", tier="hooked") == torch.float16
    assert cache_dtype(target_folder, quantize="all") == torch.float16
    assert cache_dtype(quantised) == torch.float16
    assert cache_dtype(quantised, kv_cache_dtype="float32") == torch.float32
    assert cache_dtype(quantised, kernels="torch") == torch.float32
    with pytest.raises(ForedraftError, match="drop --kv-cache-dtype"):
        cache_dtype(target_folder, kernels="torch", kv_cache_dtype="float16")


def test_drafting_is_identical_with_16_bits(target_folder, drafter_folder):
    engine = Engine.load(target_folder, drafter_folder, device="cpu", kv_cache_dtype="float16")
    for prompt in tiny.PROMPTS[:3]:
        plain = engine.generate(prompt, max_new_tokens=40, nodes=0)
        drafted = engine.generate(prompt, max_new_tokens=40, depth=3, width=3, nodes=8)
        assert drafted.token_ids == plain.token_ids
        assert drafted.target_passes < plain.target_passes
