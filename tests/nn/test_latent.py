import pytest
import tiny
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from foredraft.core.layout import causal_layout
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.attention.latent import Latent, LatentAttention, cache_latents
from foredraft.nn.attention.unrolled import UnrolledAttend
from foredraft.nn.layers import LayerShape
from foredraft.nn.rope import Rope

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "scaling", [{"rope_type": "default"}, YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}]
)
@pytest.mark.parametrize("sizes", [Latent(10, 12, 8, 6, 5), Latent(None, 12, 3, 4, 11)])
def test_both_forms_are_deepseeks_attention(sizes, scaling):
    torch.manual_seed(0)
    fields = scaling | {"rope_theta": 50.0}
    config = DeepseekV3Config(
        hidden_size=24,
        num_attention_heads=3,
        num_key_value_heads=3,
        rope_parameters=fields,
        **vars(sizes),
    )
    theirs, rope, x = (
        deepseek.DeepseekV3Attention(config, 0),
        Rope(**fields),
        3 * torch.randn(20, 24),
    )
    ours = LatentAttention(LayerShape(24, 1, 3, 3, sizes.dim, 1e-6), sizes, rope, 0, 24)
    ours.load_state_dict(theirs.state_dict())
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(20)[None])
    expected = theirs(x[None], angles, torch.full((20, 20), -1e9).triu(1))[0][0]
    attend = UnrolledAttend(tiny.unfeatured([20]), sizes.narrow(rope))
    torch.testing.assert_close(ours(x, attend, None, 0 * x), expected, atol=1e-5, rtol=1e-4)

    cache = cache_latents(ours, rope, Kernels(torch.device("cpu"), torch.float32))
    with torch.no_grad():
        decoded = [
            ours(part, cache.attend(causal_layout(0, start, len(part))), None, 0 * part)
            for start, part in ((0, x[:17]), (17, x[17:]))
        ]
    torch.testing.assert_close(torch.cat(decoded), expected, atol=1e-5, rtol=1e-4)
    assert cache.read(0, 20).shape[2:] == (1, 20, sizes.kv_lora_rank + sizes.qk_rope_head_dim)
