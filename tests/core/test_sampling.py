import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from foredraft.core.sampling import Sampler, keyed_noise, noise_keys

IDS = torch.arange(200_000, dtype=torch.int32)


def gumbel_noise(seed, position, ids):
    return keyed_noise(*noise_keys(seed, position), ids)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 5, 1), (1.5, 0, 0.7), (0.8, 20, 0.3)]
)
def test_the_sample_is_the_noisy_best_of_what_transformers_keeps(temperature, top_k, top_p):
    torch.manual_seed(0)
    for position in range(100):
        logits = 2 * torch.randn(50)
        kept = TemperatureLogitsWarper(float(temperature))(None, logits[None])
        kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 50)(None, kept))[0]
        expected = (kept + gumbel_noise(7, position, IDS[:50])).argmax()
        assert Sampler(temperature, top_k, top_p, seed=7).sample(logits, position) == expected


def test_noise_is_gumbel_and_uncorrelated():
    noise = gumbel_noise(0, 0, IDS)
    uniform = (-(-noise).exp()).exp()
    distance = (uniform.sort().values - torch.linspace(0, 1, len(IDS))).abs().max()
    assert distance < 1.95 / len(IDS) ** 0.5  # Kolmogorov-Smirnov at 0.1%
    for other in (noise.roll(1), gumbel_noise(1, 0, IDS), gumbel_noise(0, 1, IDS)):
        assert torch.corrcoef(torch.stack([noise, other]))[0, 1].abs() < 0.01


def test_a_draft_vocabulary_gets_its_tokens_own_noise():
    some = torch.tensor([3, 77, 190_000], dtype=torch.int32)
    torch.testing.assert_close(gumbel_noise(5, 9, some), gumbel_noise(5, 9, IDS)[some])


def test_a_vanishing_temperature_is_greedy():
    assert Sampler(temperature=1e-300).sample(torch.tensor([1.0, 30.0, 29.0]), 0) == 1
