from types import SimpleNamespace

import pytest
import torch

from foredraft.methods.training.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("width", "common", "size"),
    [(576, 10, 4096), (576, 5000, 5120), (576, 20_000, 8192), (4096, 20_000, 20_480)],
)
def test_the_default_size_follows_the_target_and_the_data(width, common, size):
    counts = torch.full((50_000,), 3)
    counts[-common:] = 4
    ids = Vocabulary().vocabulary(SimpleNamespace(shape=SimpleNamespace(width=width)), counts)
    assert len(ids) == size
    assert (counts[ids] == 4).sum() == min(common, size)
